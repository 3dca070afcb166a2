#include "data/blend.h"

#include <string.h>

/* The counts are kept at every SNAPSHOT_ROWS-th row, and a lookup replays the choices from there. */
enum { SNAPSHOT_ROWS = 1024, LANES = 8, PAIRWISE_BLOCK = 128 };

struct Blend {
    const double *weights;
    int64_t sources;
    int64_t *snapshots; /* [rows / SNAPSHOT_ROWS + 1][sources] */
    int64_t *taken;     /* [sources], after all rows */
    int64_t row, *used; /* [sources], before `row`: where the last lookup ended */
};

/* numpy.sum's order of additions. */
static double pairwise_sum(const double *values, int64_t count) {
    if (count > PAIRWISE_BLOCK) {
        const int64_t half = count / 2 / LANES * LANES;
        return pairwise_sum(values, half) + pairwise_sum(values + half, count - half);
    }
    const int64_t whole = count / LANES * LANES;
    double r[LANES] = {0};
    for (int64_t i = 0; i < whole; i++) r[i % LANES] += values[i];
    double sum = ((r[0] + r[1]) + (r[2] + r[3])) + ((r[4] + r[5]) + (r[6] + r[7]));
    for (int64_t i = whole; i < count; i++) sum += values[i];
    return sum;
}

void weights_normalise(double *weights, int64_t count) {
    const double sum = pairwise_sum(weights, count);
    for (int64_t i = 0; i < count; i++) weights[i] /= sum;
}

/* Gives out the next row, and returns its source. */
static int64_t advance(Blend *blend) {
    const double rows = (double)max_i64(blend->row++, 1);
    int64_t chosen = 0;
    double largest = blend->weights[0] * rows - (double)blend->used[0];
    for (int64_t s = 1; s < blend->sources; s++) {
        const double lag = blend->weights[s] * rows - (double)blend->used[s];
        if (lag > largest) {
            largest = lag;
            chosen = s;
        }
    }
    blend->used[chosen]++;
    return chosen;
}

static int64_t *snapshot_before(const Blend *blend, int64_t row) {
    return blend->snapshots + row / SNAPSHOT_ROWS * blend->sources;
}

Blend *blend_new(Arena *arena, const double *weights, int64_t sources, int64_t rows) {
    Blend *blend = ARENA_NEW(arena, Blend);
    const size_t bytes = (size_t)sources * sizeof(int64_t);
    *blend = (Blend){.weights = weights, .sources = sources, .used = arena_alloc(arena, bytes)};
    blend->snapshots = arena_alloc(arena, (size_t)(rows / SNAPSHOT_ROWS + 1) * bytes);
    while (blend->row < rows) {
        if (blend->row % SNAPSHOT_ROWS == 0) memcpy(snapshot_before(blend, blend->row), blend->used, bytes);
        advance(blend);
    }
    blend->taken = arena_copy(arena, blend->used, bytes);
    return blend;
}

int64_t blend_taken(const Blend *blend, int64_t source) {
    return blend->taken[source];
}

int64_t blend_find(Blend *blend, int64_t row, int64_t *source_row) {
    if (row < blend->row || row - blend->row > SNAPSHOT_ROWS) {
        memcpy(blend->used, snapshot_before(blend, row), (size_t)blend->sources * sizeof *blend->used);
        blend->row = row - row % SNAPSHOT_ROWS;
    }
    while (blend->row < row) advance(blend);
    const int64_t source = advance(blend);
    *source_row = blend->used[source] - 1;
    return source;
}
