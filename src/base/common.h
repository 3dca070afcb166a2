/* The few macros and integer helpers that every file uses. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define C_LINKAGE_BEGIN extern "C" {
#define C_LINKAGE_END }
#else
#define C_LINKAGE_BEGIN
#define C_LINKAGE_END
#endif

/* Marks a header's function as callable from GPU kernels too. */
#ifdef __CUDACC__
#define PORTABLE_INLINE static inline __host__ __device__
#else
#define PORTABLE_INLINE static inline
#endif

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* For braid's own bugs only. What a user can cause goes through Error. */
#define REQUIRE(condition) ((condition) ? (void)0 : requirement_failed(#condition, __FILE__, __LINE__))

C_LINKAGE_BEGIN
__attribute__((noreturn)) void requirement_failed(const char *condition, const char *file, int line);

/* Seconds on a clock that never runs backwards. */
double seconds_now(void);
C_LINKAGE_END

PORTABLE_INLINE int64_t min_i64(int64_t a, int64_t b) {
    return a < b ? a : b;
}
PORTABLE_INLINE int64_t max_i64(int64_t a, int64_t b) {
    return a > b ? a : b;
}
PORTABLE_INLINE int64_t ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}
PORTABLE_INLINE int64_t round_up(int64_t a, int64_t multiple) {
    return ceil_div(a, multiple) * multiple;
}
