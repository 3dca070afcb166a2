/* A token's scores exist only in its thread's workspace. The lowest score that is chosen is found bit by bit. */
#include "kernels/cpu/cpu.h"
#include "kernels/series.h"

static uint32_t entry_rank(const SelectEntries *op, int64_t t, const float *key) {
    const float *q = float_row(op->q, t), *weights = float_row(op->weights, t);
    const int64_t size = op->keys.rows.cols;
    float score = 0;
    for (int64_t head = 0; head < op->weights.cols; head++) {
        const float product = row_dot(q + head * size, key, size);
        score += weights[head] * (product > 0 ? product : 0);
    }
    uint32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return ordered_bits(bits);
}

static int count_above(const uint32_t *ranks, int count, uint32_t bound) {
    int above = 0;
#pragma omp simd reduction(+ : above)
    for (int w = 0; w < count; w++) above += ranks[w] > bound;
    return above;
}

static void select_for_token(const void *arguments, const Task *task) {
    const SelectEntries *op = arguments;
    const int64_t t = task->index;
    const Document document = document_at(&op->borders, t);
    const int visible = (place_of(&document, t) + 1) / op->keys.ratio;
    int32_t *chosen = op->chosen + t * op->count;
    if (visible <= op->count) {
        for (int i = 0; i < op->count; i++) chosen[i] = i < visible ? i : 0;
        return;
    }
    uint32_t *ranks = (uint32_t *)task->workspace, lowest = 0;
    for (int w = 0; w < visible; w++) ranks[w] = entry_rank(op, t, series_item(&op->keys, &document, w));
    for (uint32_t bit = 1U << 31; bit > 0; bit >>= 1) {
        if (count_above(ranks, visible, lowest + bit - 1) >= op->count) lowest += bit;
    }
    int ties = op->count - count_above(ranks, visible, lowest);
    for (int w = 0; w < visible; w++) {
        if (ranks[w] > lowest || (ranks[w] == lowest && ties-- > 0)) *chosen++ = w;
    }
}

void cpu_select_entries(Launch *launch, const SelectEntries *op) {
    const Work work = {.items = op->borders.tokens, .workspace = series_most_items(&op->keys, &op->borders)};
    run_tasks(launch, work, select_for_token, op);
}
