/* What a graph with caches ends in. */
#pragma once

#include "graph/ops/batch.h"

typedef struct Drawn {
    Tensor *tokens, *logprobs; /* [1, count] */
} Drawn;

/* `draws` holds a Draw in each of its rows. */
Drawn draw_tokens(Scope *s, Tensor *logits, Tensor *draws);

/* Copies slots in every cache that the graph has so far: see CopySlots. `sources` is [1, slots]. */
void copy_slots(Scope *s, Tensor *sources);
