/* Top-k and top-p without sorting, for every back end. A token is kept if its logit lies within some reach of the
 * largest, and the shortest reach that keeps enough is found by bisection. Probes start short, and a short reach lets
 * a kernel skip every segment of the row whose largest logit is beyond it. */
#pragma once

#include <math.h>

#include "base/common.h"

/* The tokens within a reach. */
typedef struct Kept {
    float reach;
    int32_t count;
    double weight;
} Kept;

/* The answer lies above too_few.reach, and at enough.reach or below. */
typedef struct ReachSearch {
    Kept too_few, enough;
} ReachSearch;

PORTABLE_INLINE ReachSearch reach_search(Kept enough) {
    const ReachSearch search = {{-1, 0, 0}, enough};
    return search;
}

/* The reach to try next, or a negative number once `enough` is the answer. */
PORTABLE_INLINE float reach_probe(const ReachSearch *search) {
    const float low = search->too_few.reach, high = search->enough.reach;
    if (search->enough.count - search->too_few.count <= 1) return -1;
    const float probe = low < 0 ? 0 : fminf(fmaxf(1, 2 * low), low + (high - low) / 2);
    return probe > low && probe < high ? probe : -1;
}

PORTABLE_INLINE void reach_narrow(ReachSearch *search, Kept kept, int32_t least_count, double least_weight) {
    if (kept.count >= least_count && kept.weight >= least_weight) {
        search->enough = kept;
    } else {
        search->too_few = kept;
    }
}
