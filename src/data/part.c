#include "data/part.h"

#include <math.h>

#include "base/log.h"

enum { MOST_ROWS = INT32_MAX };

bool part_add(Arena *arena, Part *part, const Span *span, double weight, Error *err) {
    const RowShape *shape = part->shape;
    PartSource source = {.span = *span, .weight = weight, .epoch_rows = samples_in_epoch(span, shape->seq_length)};
    int64_t tokens = span->tokens;
    if (shape->sft) {
        source.packing = packing_new(arena, span, shape->seq_length, shape->long_documents, shape->seed, err);
        if (!source.packing) return false;
        source.epoch_rows = packing_rows(source.packing);
        tokens = packing_tokens(source.packing);
    }
    if (part->stretches && !shape->sft && source.epoch_rows == 0 && tokens > 0) {
        log_warning("%s has %lld tokens to train on, so every row of --seq-length %d repeats them.", span->corpus->name,
                    (long long)tokens, shape->seq_length);
        source.epoch_rows = 1;
    }
    /* A weighted source that is shorter than a row is repeated to fill one. */
    if (tokens == 0 || (source.epoch_rows == 0 && !part->weighted)) return true;
    if (!part->weighted) source.weight = (double)source.epoch_rows;
    part->epoch_rows += source.epoch_rows;
    part->epoch_tokens += tokens;
    LIST_PUSH(arena, part->sources, source);
    return true;
}

int64_t part_row_limit(const Part *part) {
    const bool repeats = part->weighted || part->shape->sft || part->sources.count == 1;
    return repeats ? MOST_ROWS : min_i64(part->epoch_rows, MOST_ROWS);
}

/* How many samples Megatron asks of a source. That fixes its number of epochs, and so its order. */
static int64_t samples_wanted(const Part *part, int64_t asked, double weight) {
    if (!part->weighted) return part->sources.count == 1 ? asked : 0;
    return (int64_t)ceil(ceil((double)asked * weight) * (1 + part->shape->surplus));
}

static bool check_supply(const Part *part, Error *err) {
    for (int64_t s = 0; s < part->sources.count; s++) {
        const PartSource *source = &part->sources.items[s];
        const int64_t taken = part->blend ? blend_taken(part->blend, s) : part->rows;
        if (!source->samples || taken <= samples_count(source->samples)) continue;
        return user_error(err,
                          "the blend takes %lld rows from %s, which has prepared %lld.\n"
                          "Raise --mid-level-dataset-surplus above %g.",
                          (long long)taken, source->span.corpus->name, (long long)samples_count(source->samples),
                          part->shape->surplus);
    }
    return true;
}

bool part_order(Arena *arena, Part *part, int64_t asked, int64_t rows, Error *err) {
    const RowShape *shape = part->shape;
    const int64_t count = part->sources.count;
    REQUIRE(count > 0 && rows <= part_row_limit(part));
    part->rows = rows;
    double *weights = ARENA_ARRAY(arena, double, count);
    for (int64_t s = 0; s < count; s++) weights[s] = part->sources.items[s].weight;
    weights_normalise(weights, count);
    for (int64_t s = 0; s < count && !shape->sft; s++) {
        PartSource *source = &part->sources.items[s];
        const int64_t wanted = samples_wanted(part, asked, weights[s]);
        source->samples = samples_new(arena, &source->span, shape->options, wanted, err);
        if (!source->samples) return false;
    }
    if (part->weighted) weights_normalise(weights, count); /* Megatron does so twice, which can move the last bit */
    if (count > 1) part->blend = blend_new(arena, weights, count, rows);
    /* The last step of a growing batch may pass the count that was asked for, and then Megatron's rows can run out. */
    Error ignored;
    if (asked < rows && !check_supply(part, &ignored)) return part_order(arena, part, rows, rows, err);
    return check_supply(part, err);
}

bool part_row(Part *part, int64_t index, Row *row, Error *err) {
    REQUIRE(index >= 0 && index < part->rows);
    const PartSource *source = &part->sources.items[part->blend ? blend_find(part->blend, index, &index) : 0];
    if (source->packing) return packing_row(source->packing, index, row, err);
    return samples_row(source->samples, index, part->shape->by_document, row, err);
}
