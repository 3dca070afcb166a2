/* A task draws one token. It cuts the row into segments, each with its largest logit and its kept weight. */
#include "kernels/cpu/cpu.h"
#include "kernels/reach.h"

enum { SEGMENT = 256 };

typedef struct Logits {
    const float *values;
    int64_t words, segments;
    float largest;
    float *maxima, *weights; /* [segments] */
    float *token_weights;    /* [SEGMENT]: of the segment that was weighed last */
} Logits;

static int64_t segment_length(const Logits *row, int64_t segment) {
    return min_i64(SEGMENT, row->words - segment * SEGMENT);
}

/* A NaN is kept, so that it reaches the sum. */
static void weigh_segment(const Logits *row, int64_t segment, float scale, Kept *kept) {
    const int64_t length = segment_length(row, segment);
    Vec weight = {0}, count = {0};
    for (int64_t j = 0; j < length; j += LANES) {
        const Vec distance = row->largest - vec_load_part(row->values + segment * SEGMENT + j, length - j);
        const VecMask is_kept = ~(distance > kept->reach) & vec_first_lanes(length - j);
        const Vec weights = vec_keep(is_kept, vec_exp(distance * -scale));
        vec_store(row->token_weights + j, weights);
        weight += weights;
        count += vec_keep(is_kept, vec_splat(1));
    }
    row->weights[segment] = vec_sum(weight);
    kept->weight += row->weights[segment];
    kept->count += (int32_t)vec_sum(count);
}

static Kept weigh(const Logits *row, float reach, float scale) {
    Kept kept = {reach};
    for (int64_t segment = 0; segment < row->segments; segment++) {
        row->weights[segment] = 0;
        if (!(row->largest - row->maxima[segment] > reach)) weigh_segment(row, segment, scale, &kept);
    }
    return kept;
}

static Kept narrowed(const Logits *row, float scale, Kept kept, int32_t least_count, double least_weight) {
    ReachSearch search = reach_search(kept);
    for (float probe; (probe = reach_probe(&search)) >= 0;)
        reach_narrow(&search, weigh(row, probe, scale), least_count, least_weight);
    return weigh(row, search.enough.reach, scale);
}

/* The item on which `*place` falls, which is left counting from that item's start. Rounding may carry it past the
 * end; then the last item that has any weight. */
static int64_t item_at(const float *weights, int64_t count, double *place) {
    int64_t item = 0;
    double left = *place;
    for (int64_t i = 0; i < count && left >= 0; i++) {
        if (!(weights[i] > 0)) continue;
        item = i;
        *place = left;
        left -= weights[i];
    }
    return item;
}

/* `all` is the row as it was weighed last, for the log-probability. */
static int64_t draw_token(const Logits *row, const Draw *draw, Kept all) {
    const bool greedy = draw->scale == 0;
    const float scale = greedy ? 1 : draw->scale;
    Kept kept = !greedy && scale == draw->logprob_scale ? all : weigh(row, greedy ? 0 : INFINITY, scale);
    if (draw->top_k > 0 && draw->top_k < kept.count) kept = narrowed(row, scale, kept, draw->top_k, 0);
    if (draw->top_p < 1) kept = narrowed(row, scale, kept, 1, draw->top_p * kept.weight);

    double place = greedy ? 0 : draw->uniform * kept.weight;
    const int64_t segment = item_at(row->weights, row->segments, &place);
    weigh_segment(row, segment, scale, &kept);
    return segment * SEGMENT + item_at(row->token_weights, segment_length(row, segment), &place);
}

static void draw_one(const void *arguments, const Task *task) {
    const DrawTokens *op = arguments;
    const Draw *draw = &op->draws[task->index];
    op->tokens[task->index] = 0;
    op->logprobs[task->index] = 0;
    if (draw->row < 0) return;

    Logits row = {matrix_row(op->logits, draw->row), op->logits.cols, ceil_div(op->logits.cols, SEGMENT)};
    row.token_weights = task->workspace;
    row.maxima = row.token_weights + SEGMENT;
    row.weights = row.maxima + row.segments;
    for (int64_t segment = 0; segment < row.segments; segment++)
        row.maxima[segment] = row_largest(row.values + segment * SEGMENT, segment_length(&row, segment));
    row.largest = row_largest(row.maxima, row.segments);

    const Kept all = weigh(&row, INFINITY, draw->logprob_scale);
    const int64_t token = isfinite(all.weight) ? draw_token(&row, draw, all) : 0;
    op->tokens[task->index] = (int32_t)token;
    op->logprobs[task->index] =
        (float)(((double)row.values[token] - row.largest) * draw->logprob_scale - log(all.weight));
}

void cpu_draw_tokens(Launch *launch, const DrawTokens *op) {
    const Work work = {.items = op->count, .workspace = SEGMENT + 2 * ceil_div(op->logits.cols, SEGMENT)};
    run_tasks(launch, work, draw_one, op);
}

static void copy_slot(const void *arguments, const Task *task) {
    const CopySlots *op = arguments;
    const int64_t source = op->sources[task->index];
    char *cache = op->cache;
    if (source >= 0)
        memcpy(cache + task->index * op->slot_bytes, cache + source * op->slot_bytes, (size_t)op->slot_bytes);
}

void cpu_copy_slots(Launch *launch, const CopySlots *op) {
    run_tasks(launch, (Work){.items = op->slots}, copy_slot, op);
}
