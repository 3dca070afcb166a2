/* The grammar of --hybrid-layer-pattern: a letter for each layer, "|" between pipeline stages, and after each "/" the
 * layers of one depth of multi-token prediction (MTP). */
#pragma once

#include "layers/settings.h"

enum { MAX_MTP_DEPTHS = 64, MAX_PREDICTIONS = MAX_MTP_DEPTHS + 1 };

typedef struct Mtp {
    const char *block; /* its symbols; NULL if the model has none */
    int block_length;
    int depths;
    int used_blocks;   /* sets of weights: the depths, or 1 if repeated */
    int stored_blocks; /* with those that are switched off and only carried along */
    bool repeated, detached;
    double loss_factor;
} Mtp;

/* The decoder's symbols, each that of a known kind; or NULL, with the settings failed. Without a pattern,
 * --num-layers N means N transformer blocks. */
const char *pattern_resolve(Settings *settings, Mtp *mtp);

/* Whether the decoder's `symbols`, or the MTP block, have one of the `wanted`. */
bool pattern_has_any(const char *symbols, const Mtp *mtp, const char *wanted);

/* Whether they are blocks of a mixer and then an MLP or experts. */
bool pattern_is_blocks(const char *symbols);
