/* Counter-based random numbers: a value is a function of a key and an index, so no result depends on the order of
 * the draws, the number of threads or the device, and there is no state to save. */
#pragma once

#include <math.h>

#include "base/common.h"

/* SplitMix64's output function (Steele et al., 2014). */
PORTABLE_INLINE uint64_t random_mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
    return x ^ (x >> 31);
}

/* 64 random bits, which also serve as the key of a further stream. */
PORTABLE_INLINE uint64_t random_bits(uint64_t key, uint64_t index) {
    return random_mix(random_mix(key) + (index + 1) * 0x9e3779b97f4a7c15ULL);
}

/* Uniform in the open interval (0, 1). */
PORTABLE_INLINE double random_uniform(uint64_t key, uint64_t index) {
    return ((double)(random_bits(key, index) >> 12) + 0.5) / 4503599627370496.0;
}

/* Standard normal, by Box and Muller's method. Its last bit may differ between a CPU and a GPU. */
PORTABLE_INLINE float random_normal(uint64_t key, uint64_t index) {
    const uint64_t bits = random_bits(key, index);
    const float radius_draw = ((float)(bits >> 32) + 0.5F) * 0x1p-32F;
    const float angle_draw = (float)(bits & 0xffffff) * 0x1p-24F;
    return sqrtf(-2.0F * logf(radius_draw)) * cosf(2.0F * (float)M_PI * angle_draw);
}

/* Whether dropout at `rate` keeps a column of the row that has `row_key`. 32-bit arithmetic, for the GPU's sake. */
PORTABLE_INLINE bool random_keep(uint64_t row_key, uint32_t column, float rate) {
    uint32_t x = (uint32_t)row_key + column * 0x9e3779b9U;
    x = (x ^ (x >> 16)) * 0x85ebca6bU + (uint32_t)(row_key >> 32);
    x = (x ^ (x >> 13)) * 0xc2b2ae35U;
    return (float)((x ^ (x >> 16)) >> 8) >= rate * 16777216.0F;
}

C_LINKAGE_BEGIN
/* The key of the stream called `name` under `seed`. */
uint64_t random_key(uint64_t seed, const char *name);
C_LINKAGE_END
