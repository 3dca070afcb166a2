#include "base/random.h"

uint64_t random_key(uint64_t seed, const char *name) {
    uint64_t key = random_bits(seed, 0);
    for (const char *c = name; *c; c++) key = random_bits(key, (unsigned char)*c);
    return key;
}
