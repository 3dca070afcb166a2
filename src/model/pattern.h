/* The grammar of --hybrid-layer-pattern: a letter for each layer, "|" between pipeline stages, and after each "/" the
 * layers of one depth of multi-token prediction (MTP). */
#pragma once

#include "layers/settings.h"

/* The parameters of MTP block N are named this, then "N.". */
#define MTP_PREFIX "mtp.layers."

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
