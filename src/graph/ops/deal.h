/* Context parallelism by heads: an all-to-all from (a rank's tokens, all heads) to (all tokens, a rank's heads), and
 * back. In between, a kernel works on the whole batch as it would in one process. */
#pragma once

#include "graph/ops/batch.h"

/* Heads are dealt in runs as even as can be. They come in equal groups, each of which shares a key head. */
typedef struct HeadDeal {
    Group *ranks;
    int64_t heads, groups;
    Extent own;         /* of the heads */
    int64_t own_groups; /* where a run cuts a group, the rank has smaller groups, with copies of the key head */
    bool is_spare;      /* there are more ranks than heads: this one repeats a head, and its result is dropped */
} HeadDeal;

HeadDeal deal_heads(const Batch *batch, int64_t heads, int64_t groups);

/* [own tokens, heads or groups * size] -> [all tokens, own heads or groups * size] */
Tensor *spread_heads(Scope *s, const HeadDeal *deal, Tensor *x);
Tensor *spread_groups(Scope *s, const HeadDeal *deal, Tensor *x);

/* The reverse of spread_heads. */
Tensor *collect_heads(Scope *s, const HeadDeal *deal, Tensor *x);

/* A view of the rank's own heads. Takes NULL. */
Tensor *own_heads(Scope *s, const HeadDeal *deal, Tensor *x);
