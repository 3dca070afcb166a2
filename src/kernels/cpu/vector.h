/* A vector of floats as wide as the instruction set that this file is compiled for, with C's own operators.
 * <immintrin.h> and <sleef.h> are left out, because each costs more to compile than a kernel does. */
#pragma once

#include <math.h>
#include <string.h>

#include "base/common.h"

#if defined(__AVX512F__)
enum { LANES = 16 };
#define SLEEF_LOG "Sleef_logf16_u10avx512f"
#define SLEEF_LOG1P "Sleef_log1pf16_u10avx512f"
#define SLEEF_ERF "Sleef_erff16_u10avx512f"
#elif defined(__AVX2__)
enum { LANES = 8 };
#define SLEEF_LOG "Sleef_logf8_u10avx2"
#define SLEEF_LOG1P "Sleef_log1pf8_u10avx2"
#define SLEEF_ERF "Sleef_erff8_u10avx2"
#else
enum { LANES = 4 };
#define SLEEF_LOG "Sleef_logf4_u10"
#define SLEEF_LOG1P "Sleef_log1pf4_u10"
#define SLEEF_ERF "Sleef_erff4_u10"
#endif

/* Follows the declaration of a function that is compiled once for each instruction set, to keep the copies apart. */
#define PER_ISA(name) __asm__(#name "_" CPU_ISA)

/* For a body whose callers' constants must reach its loops. */
#define SPECIALISED static inline __attribute__((always_inline))

typedef float Vec __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t VecMask __attribute__((vector_size(sizeof(Vec)))); /* of a comparison: each lane is 0 or -1 */
typedef uint32_t VecBits __attribute__((vector_size(sizeof(Vec))));
typedef float UnalignedVec __attribute__((vector_size(sizeof(Vec)), aligned(sizeof(float))));
typedef float Quad __attribute__((vector_size(4 * sizeof(float))));

Vec vec_log(Vec x) __asm__(SLEEF_LOG);
Vec vec_log1p(Vec x) __asm__(SLEEF_LOG1P);
Vec vec_erf(Vec x) __asm__(SLEEF_ERF);

static inline int64_t whole_vectors(int64_t count) {
    return round_up(count, LANES);
}

static inline Vec vec_splat(float x) {
    return x - (Vec){0};
}

/* 0, 1, 2 ... */
static inline VecMask vec_lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    VecMask lanes;
    memcpy(&lanes, numbers, sizeof lanes);
    return lanes;
}

static inline VecMask vec_first_lanes(int64_t count) {
    return vec_lane_numbers() < (int32_t)count;
}

static inline Vec vec_load(const float *source) {
    return *(const UnalignedVec *)source;
}

static inline void vec_store(float *destination, Vec v) {
    *(UnalignedVec *)destination = v;
}

/* These touch at most `left` elements, so that a loop's tail runs the loop's own code. Missing lanes load as 0. */
static inline Vec vec_load_part(const float *source, int64_t left) {
    if (__builtin_expect(left >= LANES, 1)) return vec_load(source);
#if defined(__AVX512F__)
    return __builtin_ia32_loadups512_mask(source, (Vec){0}, (uint16_t)((1U << left) - 1));
#elif defined(__AVX2__)
    return __builtin_ia32_maskloadps256((const Vec *)source, vec_first_lanes(left));
#else
    return (Vec){source[0], left > 1 ? source[1] : 0, left > 2 ? source[2] : 0, 0};
#endif
}

static inline void vec_store_part(float *destination, Vec v, int64_t left) {
    if (__builtin_expect(left >= LANES, 1)) {
        vec_store(destination, v);
        return;
    }
#if defined(__AVX512F__)
    __builtin_ia32_storeups512_mask(destination, v, (uint16_t)((1U << left) - 1));
#elif defined(__AVX2__)
    __builtin_ia32_maskstoreps256((Vec *)destination, vec_first_lanes(left), v);
#else
    destination[0] = v[0];
    if (left > 1) destination[1] = v[1];
    if (left > 2) destination[2] = v[2];
#endif
}

static inline void vec_add_to(float *destination, Vec v) {
    vec_store(destination, vec_load(destination) + v);
}

static inline void vec_add_to_part(float *destination, Vec v, int64_t left) {
    vec_store_part(destination, vec_load_part(destination, left) + v, left);
}

static inline Vec vec_select(VecMask mask, Vec if_set, Vec otherwise) {
    return (Vec)((mask & (VecMask)if_set) | (~mask & (VecMask)otherwise));
}

/* x where the mask is set, else 0. */
static inline Vec vec_keep(VecMask mask, Vec x) {
    return (Vec)(mask & (VecMask)x);
}

/* Both pass on a NaN in `x`, as x86's instructions do for their second operand. */
#if defined(__AVX512F__) && !defined(__clang__)
enum { EVERY_LANE = 0xffff, CURRENT_ROUNDING = 4 };

static inline Vec vec_max(Vec x, Vec bound) {
    return __builtin_ia32_maxps512_mask(bound, x, x, EVERY_LANE, CURRENT_ROUNDING);
}

static inline Vec vec_min(Vec x, Vec bound) {
    return __builtin_ia32_minps512_mask(bound, x, x, EVERY_LANE, CURRENT_ROUNDING);
}
#elif defined(__AVX2__) && !defined(__clang__)
static inline Vec vec_max(Vec x, Vec bound) {
    return __builtin_ia32_maxps256(bound, x);
}

static inline Vec vec_min(Vec x, Vec bound) {
    return __builtin_ia32_minps256(bound, x);
}
#else /* clang finds those instructions by itself */
static inline Vec vec_max(Vec x, Vec bound) {
    return vec_select(x < bound, bound, x);
}

static inline Vec vec_min(Vec x, Vec bound) {
    return vec_select(x > bound, bound, x);
}
#endif

static inline Vec vec_clamp(Vec x, float low, float high) {
    return vec_min(vec_max(x, vec_splat(low)), vec_splat(high));
}

static inline Vec vec_sqrt(Vec x) {
#pragma omp simd
    for (int i = 0; i < LANES; i++) x[i] = sqrtf(x[i]);
    return x;
}

static inline float vec_sum(Vec v) {
    const union {
        Vec whole;
        Quad quads[LANES / 4];
    } parts = {v};
    Quad sum = parts.quads[0];
#pragma GCC unroll 4
    for (int i = 1; i < LANES / 4; i++) sum += parts.quads[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

static inline float vec_largest(Vec v) {
    float largest = v[0];
    for (int i = 1; i < LANES; i++) largest = v[i] > largest ? v[i] : largest;
    return largest;
}

/* To about one unit in the last place. It is 0 below -87.7 and stops growing at 88.3. Inline, because a call into
 * SLEEF would spill every vector register of the loop around it. */
static inline Vec vec_exp(Vec x) {
    const float rounder = 0x1.8p23F + 127; /* adding it leaves the biased exponent in the low bits */
    x = vec_clamp(x, -88.0F, 88.3F);
    const Vec rounded = x * (float)M_LOG2E + rounder;
    const Vec n = rounded - rounder;
    const Vec r = (x - n * 0.693359375F) + n * 2.12194440e-4F; /* x - n ln 2, with ln 2 in two parts */
    Vec series = r * 1.38146e-3F + 8.36871e-3F;                /* minimax for (e^r - 1 - r) / r^2 */
    series = series * r + 4.166839e-2F;
    series = series * r + 1.6666521e-1F;
    series = series * r + 4.9999994e-1F;
    return ((series * r + 1.0F) * r + 1.0F) * (Vec)((VecBits)rounded << 23);
}

static inline Vec vec_sigmoid(Vec x) {
    return 1.0F / (1.0F + vec_exp(-x));
}
