#include "data/samples.h"

#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "data/twister.h"

/* Megatron keeps where each sample starts. Keeping where every MARK_SPACING-th document starts is far smaller. */
enum { MARK_SPACING = 32 };

struct Samples {
    Span span;
    int64_t seq_length;
    int64_t document_count, count;
    uint32_t *documents; /* in the order of the stream */
    int64_t *marks;
    uint32_t *order; /* the sample of each row */
    int32_t *tokens; /* [seq_length + 1], of the row being read */
};

static int64_t samples_in(int64_t tokens, int64_t seq_length) {
    return max_i64(0, tokens - 1) / seq_length;
}

int64_t samples_in_epoch(const Span *span, int32_t seq_length) {
    return samples_in(span->tokens, seq_length);
}

/* Shuffles 0, 1, ... period - 1, 0, 1, ... in two parts: the first `early` of them, then the rest. */
static void fill_shuffled(Twister *twister, uint32_t *items, int64_t count, int64_t period, int64_t early) {
    for (int64_t i = 0; i < count; i++) items[i] = (uint32_t)(i % period);
    twister_shuffle(twister, items, early);
    twister_shuffle(twister, items + early, count - early);
}

static void shuffle(Samples *samples, int64_t epochs, int64_t wanted, uint32_t seed) {
    const Span *span = &samples->span;
    /* A last epoch of which the run takes less than 80% is shuffled apart, so that the earlier ones are seen whole. */
    const int64_t earlier = samples_in((epochs - 1) * span->tokens, samples->seq_length);
    const int64_t most = (int64_t)(0.8 * (double)samples_in(span->tokens, samples->seq_length));
    const bool apart = epochs > 1 && wanted - earlier < most;
    Twister twister;
    twister_seed(&twister, seed);
    fill_shuffled(&twister, samples->documents, samples->document_count, span->documents,
                  apart ? (epochs - 1) * span->documents : 0);
    fill_shuffled(&twister, samples->order, samples->count, samples->count, apart ? earlier : 0);
}

static void place_marks(Samples *samples) {
    int64_t position = 0;
    for (int64_t i = 0; i < samples->document_count; i++) {
        if (i % MARK_SPACING == 0) samples->marks[i / MARK_SPACING] = position;
        position += span_length(&samples->span, samples->documents[i]);
    }
}

/* The size comes from the user's flags, so running out of memory is an error to report. */
static bool allocate(Arena *arena, Samples *samples, int64_t epochs) {
    const double limit = UINT32_MAX, tokens = (double)epochs * (double)samples->span.tokens;
    if ((double)epochs * (double)samples->span.documents > limit || tokens / (double)samples->seq_length > limit)
        return false;
    samples->document_count = epochs * samples->span.documents;
    samples->count = samples_in(epochs * samples->span.tokens, samples->seq_length);
    const int64_t marks = ceil_div(samples->document_count, MARK_SPACING);
    samples->marks = malloc(marks * sizeof(int64_t) + (samples->document_count + samples->count) * sizeof(uint32_t));
    if (!samples->marks) return false;
    arena_defer(arena, free, samples->marks);
    samples->documents = (uint32_t *)(samples->marks + marks);
    samples->order = samples->documents + samples->document_count;
    samples->tokens = ARENA_ARRAY(arena, int32_t, samples->seq_length + 1);
    return true;
}

Samples *samples_new(Arena *arena, const Span *span, int32_t seq_length, int64_t wanted, uint32_t seed, Error *err) {
    Samples *samples = ARENA_NEW(arena, Samples);
    samples->span = *span;
    samples->seq_length = seq_length;
    REQUIRE(span->tokens > 0 && wanted <= UINT32_MAX);
    const int64_t epochs = ceil_div(wanted * seq_length + 1, span->tokens);
    if (!allocate(arena, samples, epochs)) {
        error_set(err, ERROR_USER,
                  "%s: %s rows take %s passes over its %s documents, whose order is too large to hold.\n"
                  "Train for fewer steps, or with a longer --seq-length.",
                  span->corpus->name, human_count((double)wanted).text, human_count((double)epochs).text,
                  human_count((double)span->documents).text);
        return NULL;
    }
    shuffle(samples, epochs, wanted, seed);
    place_marks(samples);
    return samples;
}

int64_t samples_count(const Samples *samples) {
    return samples->count;
}

/* The last mark at or before a position in the stream. */
static int64_t find_mark(const Samples *samples, int64_t position) {
    int64_t low = 0, high = ceil_div(samples->document_count, MARK_SPACING);
    while (high - low > 1) {
        const int64_t middle = (low + high) / 2;
        if (samples->marks[middle] <= position) {
            low = middle;
        } else {
            high = middle;
        }
    }
    return low;
}

bool samples_row(Samples *samples, int64_t index, bool by_document, Row *row, Error *err) {
    REQUIRE(index < samples->count && row->length == samples->seq_length);
    const int64_t position = samples->order[index] * samples->seq_length, mark = find_mark(samples, position);
    int64_t offset = position - samples->marks[mark];
    row->segments = 0;
    for (int64_t i = mark * MARK_SPACING, filled = 0; filled <= row->length; i++) {
        const int64_t document = samples->documents[i], length = span_length(&samples->span, document);
        if (offset >= length) {
            offset -= length;
            continue;
        }
        if (filled == 0 || (by_document && filled < row->length)) row->starts[row->segments++] = (int32_t)filled;
        const Record part = {.ids = samples->tokens + filled,
                             .length = min_i64(length - offset, row->length + 1 - filled)};
        if (!span_read(&samples->span, document, offset, &part, err)) return false;
        filled += part.length;
        offset = 0;
    }
    row->real_tokens = row->starts[row->segments] = row->length;
    memcpy(row->input_ids, samples->tokens, (size_t)row->length * sizeof *row->input_ids);
    memcpy(row->labels, samples->tokens + 1, (size_t)row->length * sizeof *row->labels);
    memset(row->loss_mask, 1, (size_t)row->length);
    return true;
}
