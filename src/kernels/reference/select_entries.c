#include "kernels/reference/reference.h"
#include "kernels/series.h"

static double entry_score(const SelectEntries *op, int64_t t, const float *key) {
    const int64_t size = op->keys.rows.cols;
    double score = 0;
    for (int64_t head = 0; head < op->weights.cols; head++) {
        double product = 0;
        for (int64_t j = 0; j < size; j++) product += get(op->q, t, head * size + j) * key[j];
        score += get(op->weights, t, head) * fmax(product, 0);
    }
    return score;
}

void reference_select_entries(Launch *launch, const SelectEntries *op) {
    if (launch->measuring) return;
    memset(op->chosen, 0, (size_t)(op->borders.tokens * op->count) * sizeof(int32_t));
#pragma omp parallel for schedule(dynamic) num_threads(launch->device->threads)
    for (int64_t t = 0; t < op->borders.tokens; t++) {
        const Document document = document_at(&op->borders, t);
        const int visible = (place_of(&document, t) + 1) / op->keys.ratio;
        double *scores = new_doubles(visible);
        for (int w = 0; w < visible; w++) scores[w] = entry_score(op, t, series_item(&op->keys, &document, w));
        int32_t *next = op->chosen + t * op->count;
        for (int w = 0; w < visible; w++) {
            int better = 0;
            for (int v = 0; v < visible; v++) better += scores[v] > scores[w] || (scores[v] == scores[w] && v < w);
            if (better < op->count) *next++ = w;
        }
        free(scores);
    }
}
