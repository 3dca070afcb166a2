/* A counting sort on one thread: it touches each pair twice, where the experts spend thousands of operations on it. */
#include "kernels/cpu/cpu.h"

void cpu_sort_pairs(Launch *launch, const SortPairs *op) {
    int32_t *next = scratch_take(launch, (size_t)op->experts * sizeof(int32_t));
    if (launch->measuring) return;
    memset(next, 0, (size_t)op->experts * sizeof(int32_t));
    for (int64_t pair = 0; pair < op->pairs; pair++) {
        if (op->chosen[pair] != NO_EXPERT) next[op->chosen[pair]]++;
    }
    op->starts[0] = 0;
    for (int e = 0; e < op->experts; e++) {
        if (op->load) op->load[e] += next[e];
        op->starts[e + 1] = op->starts[e] + next[e];
        next[e] = op->starts[e];
    }
    for (int64_t place = op->starts[op->experts]; place < op->pairs; place++) op->pair_at[place] = -1;
    for (int32_t pair = 0; pair < op->pairs; pair++) {
        const int32_t place = op->chosen[pair] == NO_EXPERT ? -1 : next[op->chosen[pair]]++;
        op->place_of[pair] = place;
        if (place >= 0) op->pair_at[place] = pair;
    }
}
