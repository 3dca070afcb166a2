/* The angles of the rotary embedding: plain, interpolated, Llama 3's and YaRN. */
#pragma once

#include "layers/layer.h"

typedef struct Rotary {
    int64_t channels;          /* that turn; 0: none */
    bool interleaved;          /* pairs are neighbours, not halves */
    const double *frequencies; /* [channels / 2], radians a position */
    double magnitude;          /* multiplies cosines and sines */
} Rotary;

/* For heads of `head_dim` channels, as --position-embedding-type and the --rotary flags say. */
Rotary rotary_configure(Settings *settings, int64_t head_dim);

/* The table of cosines and sines for the batch's positions, or NULL if nothing turns. Layers with equal angles share
 * one. `rotary` must live as long as the model. */
Tensor *rotary_turns(Scope *s, const Rotary *rotary, const Batch *batch);
