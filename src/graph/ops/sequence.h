/* For an operation of several kernels. They run one after another, so they take turns in the same scratch. */
#pragma once

#include "kernels/kernels.h"

typedef struct Sequence {
    Launch start;  /* each kernel's scratch follows what this has taken */
    Launch *whole; /* learns the most that any of them takes */
} Sequence;

static inline void note_scratch(const Sequence *sequence, const Launch *done) {
    if (done->scratch_used > sequence->whole->scratch_used) sequence->whole->scratch_used = done->scratch_used;
}

/* Does nothing if the result is absent. */
static inline void multiply(const Sequence *sequence, const Matmul *product) {
    Launch launch = sequence->start;
    if (product->c.data) launch.device->kernels->matmul(&launch, product);
    note_scratch(sequence, &launch);
}
