/* MT19937 (Matsumoto and Nishimura, 1998) as NumPy's legacy RandomState draws from it. Megatron's order of rows is
 * defined by these draws. */
#pragma once

#include "base/common.h"

enum { TWISTER_WORDS = 624 };

typedef struct Twister {
    uint32_t state[TWISTER_WORDS];
    int next;
} Twister;

void twister_seed(Twister *twister, uint32_t seed);
uint32_t twister_word(Twister *twister);

/* `count` is at most 2^32. */
void twister_shuffle(Twister *twister, uint32_t *items, int64_t count);
