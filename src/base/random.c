#include "base/random.h"

#include <math.h>

uint64_t random_key(uint64_t seed, const char *name) {
    uint64_t key = random_bits(seed, 0);
    for (const char *c = name; *c; c++) key = random_bits(key, (unsigned char)*c);
    return key;
}

float random_normal(uint64_t key, uint64_t index) {
    const uint64_t bits = random_bits(key, index);
    const float radius_draw = ((float)(bits >> 32) + 0.5F) * 0x1p-32F;
    const float angle_draw = (float)(bits & 0xffffff) * 0x1p-24F;
    return sqrtf(-2.0F * logf(radius_draw)) * cosf(2.0F * (float)M_PI * angle_draw); /* Box-Muller */
}
