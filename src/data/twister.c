#include "data/twister.h"

void twister_seed(Twister *twister, uint32_t seed) {
    uint32_t *state = twister->state;
    state[0] = seed;
    for (uint32_t i = 1; i < TWISTER_WORDS; i++) state[i] = 1812433253U * (state[i - 1] ^ (state[i - 1] >> 30)) + i;
    twister->next = TWISTER_WORDS;
}

static void twist(uint32_t *state) {
    enum { MIDDLE = 397 };
    for (int i = 0; i < TWISTER_WORDS; i++) {
        const uint32_t joined = (state[i] & 0x80000000U) | (state[(i + 1) % TWISTER_WORDS] & 0x7fffffffU);
        state[i] = state[(i + MIDDLE) % TWISTER_WORDS] ^ (joined >> 1) ^ ((joined & 1U) * 0x9908b0dfU);
    }
}

uint32_t twister_word(Twister *twister) {
    if (twister->next == TWISTER_WORDS) {
        twist(twister->state);
        twister->next = 0;
    }
    uint32_t word = twister->state[twister->next++];
    word ^= word >> 11;
    word ^= (word << 7) & 0x9d2c5680U;
    word ^= (word << 15) & 0xefc60000U;
    return word ^ (word >> 18);
}

/* Uniform on 0..limit, by rejection. `limit` is above 0. */
static uint32_t draw_up_to(Twister *twister, uint32_t limit) {
    const uint32_t mask = UINT32_MAX >> __builtin_clz(limit);
    for (;;) {
        const uint32_t value = twister_word(twister) & mask;
        if (value <= limit) return value;
    }
}

void twister_shuffle(Twister *twister, uint32_t *items, int64_t count) {
    for (int64_t i = count - 1; i > 0; i--) {
        const uint32_t other = draw_up_to(twister, (uint32_t)i), item = items[i];
        items[i] = items[other];
        items[other] = item;
    }
}
