#include "data/samples.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/log.h"
#include "data/cache.h"
#include "data/twister.h"

/* Megatron keeps where each sample starts. Keeping where every MARK_SPACING-th document starts is far smaller. */
enum { MARK_SPACING = 32 };

/* A smaller index is built in a few hundredths of a second. */
enum { CACHED_BYTES = 4 << 20, INDEX_VERSION = 1 };

/* A cached index is this, then `marks`, `documents` and `order`. Numbers are little-endian. */
typedef struct IndexHeader {
    char magic[8];
    uint64_t version, checksum;
} IndexHeader;

struct Samples {
    Span span;
    int64_t seq_length;
    uint32_t seed;
    int64_t epochs;
    bool apart; /* the last epoch is shuffled on its own */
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

static int64_t samples_before_last_epoch(const Samples *samples) {
    return samples_in((samples->epochs - 1) * samples->span.tokens, samples->seq_length);
}

static void shuffle(Samples *samples) {
    const int64_t documents = samples->span.documents;
    Twister twister;
    twister_seed(&twister, samples->seed);
    fill_shuffled(&twister, samples->documents, samples->document_count, documents,
                  samples->apart ? (samples->epochs - 1) * documents : 0);
    fill_shuffled(&twister, samples->order, samples->count, samples->count,
                  samples->apart ? samples_before_last_epoch(samples) : 0);
}

static void place_marks(Samples *samples) {
    int64_t position = 0;
    for (int64_t i = 0; i < samples->document_count; i++) {
        if (i % MARK_SPACING == 0) samples->marks[i / MARK_SPACING] = position;
        position += span_length(&samples->span, samples->documents[i]);
    }
}

static size_t marks_bytes(const Samples *samples) {
    return (size_t)ceil_div(samples->document_count, MARK_SPACING) * sizeof(int64_t);
}

static size_t index_bytes(const Samples *samples) {
    return marks_bytes(samples) + (size_t)(samples->document_count + samples->count) * sizeof(uint32_t);
}

static void point_into(Samples *samples, char *index) {
    samples->marks = (int64_t *)index;
    samples->documents = (uint32_t *)(index + marks_bytes(samples));
    samples->order = samples->documents + samples->document_count;
}

static bool report_too_large(const Samples *samples, Error *err) {
    return user_error(err,
                      "%s: the run takes %s passes over its %s documents, whose order is too large to hold.\n"
                      "Train for fewer steps, or with a longer --seq-length.",
                      samples->span.corpus->name, human_count((double)samples->epochs).text,
                      human_count((double)samples->span.documents).text);
}

/* The size comes from the user's flags, so running out of memory is an error to report. */
static bool build_index(Arena *arena, Samples *samples, Error *err) {
    char *index = malloc(index_bytes(samples));
    if (!index) return report_too_large(samples, err);
    arena_defer(arena, free, index);
    point_into(samples, index);
    shuffle(samples);
    place_marks(samples);
    return true;
}

static IndexHeader header_for(const Samples *samples, const void *index) {
    return (IndexHeader){
        {'B', 'R', 'A', 'I', 'D', 'O', 'R', 'D'}, INDEX_VERSION, XXH3_64bits(index, index_bytes(samples))};
}

static bool write_index(void *context, FILE *file, const char *path, Error *err) {
    Samples *samples = context;
    Arena *arena = arena_new();
    const bool ok = build_index(arena, samples, err);
    if (ok) {
        const IndexHeader header = header_for(samples, samples->marks);
        fwrite(&header, sizeof header, 1, file);
        fwrite(samples->marks, 1, index_bytes(samples), file);
    }
    arena_free(arena);
    return ok;
}

static bool adopt_index(void *context, Bytes content) {
    Samples *samples = context;
    if (content.size != sizeof(IndexHeader) + index_bytes(samples)) return false;
    point_into(samples, (char *)content.data + sizeof(IndexHeader));
    const IndexHeader expected = header_for(samples, samples->marks);
    return memcmp(content.data, &expected, sizeof expected) == 0;
}

static bool find_index(Arena *arena, Samples *samples, const Options *options, Error *err) {
    const Span *span = &samples->span;
    const int64_t facts[] = {INDEX_VERSION,       span->first,   span->documents, span->skipped, span->tokens,
                             samples->seq_length, samples->seed, samples->epochs, samples->apart};
    const CacheEntry entry = {.directory = cache_directory(arena, options, index_bytes(samples) >= CACHED_BYTES),
                              .key = XXH3_64bits_withSeed(facts, sizeof facts, span->corpus->fingerprint),
                              .extension = "order",
                              .context = samples,
                              .write = write_index,
                              .adopt = adopt_index};
    const bool kept = entry.directory && !options_switch(options, "mock-data");
    const CacheOutcome outcome = kept ? cache_fetch(arena, &entry, err) : CACHE_UNWRITABLE;
    if (outcome == CACHE_FOUND)
        log_info("The order of %s comes from %s.", span->corpus->name, cache_path(arena, &entry));
    return outcome == CACHE_UNWRITABLE ? build_index(arena, samples, err) : outcome != CACHE_FAILED;
}

static bool plan(Samples *samples, int64_t wanted, Error *err) {
    const Span *span = &samples->span;
    const int64_t length = samples->seq_length, epochs = samples->epochs = ceil_div(wanted * length + 1, span->tokens);
    const double limit = UINT32_MAX, tokens = (double)epochs * (double)span->tokens;
    if ((double)epochs * (double)span->documents > limit || tokens / (double)length > limit)
        return report_too_large(samples, err);
    samples->document_count = epochs * span->documents;
    samples->count = samples_in(epochs * span->tokens, length);
    /* A last epoch of which the run takes less than 80% is shuffled apart, so that the earlier ones are seen whole. */
    const int64_t most = (int64_t)(0.8 * (double)samples_in(span->tokens, length));
    samples->apart = epochs > 1 && wanted - samples_before_last_epoch(samples) < most;
    return true;
}

Samples *samples_new(Arena *arena, const Span *span, const Options *options, int64_t wanted, Error *err) {
    REQUIRE(span->tokens > 0 && wanted <= UINT32_MAX);
    Samples *samples = ARENA_NEW(arena, Samples);
    *samples = (Samples){.span = *span,
                         .seq_length = options_int(options, "seq-length"),
                         .seed = (uint32_t)options_int(options, "seed")};
    samples->tokens = ARENA_ARRAY(arena, int32_t, samples->seq_length + 1);
    return plan(samples, wanted, err) && find_index(arena, samples, options, err) ? samples : NULL;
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
        if (offset < 0 || i >= samples->document_count || samples->documents[i] >= samples->span.documents) {
            return user_error(err, "the cached order of %s is damaged.\nEmpty the folder of --data-cache-path.",
                              samples->span.corpus->name);
        }
        const int64_t document = samples->documents[i], length = span_length(&samples->span, document);
        if (offset >= length) {
            offset -= length;
            continue;
        }
        if (filled == 0 || (by_document && filled < row->length)) row->starts[row->segments++] = (int32_t)filled;
        const Record part = {.ids = samples->tokens + filled,
                             .length = min_i64(length - offset, row->length + 1 - filled)};
        if (!span_read(&samples->span, document, offset, &part, err)) return false;
        span_note_source(&samples->span, document, row);
        filled += part.length;
        offset = 0;
    }
    row->real_tokens = row->starts[row->segments] = row->length;
    memcpy(row->input_ids, samples->tokens, (size_t)row->length * sizeof *row->input_ids);
    memcpy(row->labels, samples->tokens + 1, (size_t)row->length * sizeof *row->labels);
    memset(row->loss_mask, 1, (size_t)row->length);
    return true;
}
