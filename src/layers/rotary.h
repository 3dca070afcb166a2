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
Rotary rotary_configure(Settings *settings, int64_t head_dim, const char *base_option);

/* For a layer that has its own flags for these; it reads only those of the scaling. The pairs are halves. */
Rotary rotary_angles(Settings *settings, int64_t head_dim, double share, double base, bool yarn);

/* The same with a magnitude of 1, whatever YaRN's flags say. */
Rotary rotary_frequencies(Settings *settings, int64_t head_dim, double share, double base, bool yarn);

/* YaRN's correction for a context that is stretched by `factor`. */
double yarn_magnitude(double factor, double mscale);

/* The table of cosines and sines for the batch's positions, or NULL if nothing turns. Layers with equal angles share
 * one. `rotary` must live as long as the model. */
Tensor *rotary_turns(Scope *s, const Rotary *rotary, const Batch *batch);
