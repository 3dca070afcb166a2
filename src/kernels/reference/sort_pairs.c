#include "kernels/reference/reference.h"

void reference_sort_pairs(Launch *launch, const SortPairs *s) {
    if (launch->measuring) return;
    for (int64_t i = 0; i < s->pairs; i++) s->pair_at[i] = s->place_of[i] = -1;
    int32_t place = 0;
    for (int e = 0; e < s->experts; e++) {
        s->starts[e] = place;
        for (int32_t pair = 0; pair < s->pairs; pair++) {
            if (s->chosen[pair] != e) continue;
            s->pair_at[place] = pair;
            s->place_of[pair] = place++;
        }
        if (s->load) s->load[e] += place - s->starts[e];
    }
    s->starts[s->experts] = place;
}
