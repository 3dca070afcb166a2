#include "data/packing.h"

#include <string.h>

#include "base/log.h"
#include "base/random.h"
#include "data/twister.h"

/* A slot is a place for one document. Slots are numbered in order of length, so those of one length are a range. */
struct Packing {
    Span span;
    int32_t seq_length;
    uint64_t key;
    int64_t slots, rows, tokens;
    int64_t *first_slot; /* [seq_length + 2], by length */
    uint32_t *plan;      /* [slots], row after row */
    uint32_t *row_start; /* [rows + 1], in `plan` */

    int64_t pass;          /* for which the next two are shuffled */
    uint32_t *document_of; /* [slots] */
    uint32_t *row_order;   /* [rows] */

    LongDocuments policy;
    uint32_t *row_slots; /* [seq_length], and `record`: of the row being read */
    Record record;
};

/* The places that a document takes; 0 if it is left out. */
static int32_t packed_length(const Packing *packing, int64_t document) {
    const int64_t length = span_length(&packing->span, document);
    if (length <= packing->seq_length) return (int32_t)length;
    return packing->policy == LONG_CUT ? packing->seq_length : 0;
}

static bool report_long_documents(const Packing *packing, Arena *arena, Error *err) {
    const Span *span = &packing->span;
    int64_t count = 0, first = 0, longest = 0, lost = 0;
    for (int64_t d = 0; d < span->documents; d++) {
        const int64_t length = span_length(span, d);
        if (length <= packing->seq_length) continue;
        if (count++ == 0) first = d;
        longest = max_i64(longest, length);
        lost += length - packed_length(packing, d);
    }
    if (count == 0) return true;
    if (packing->policy != LONG_ERROR) {
        log_warning("%s: %s %lld of %lld documents for being longer than %d tokens, which loses %lld tokens.",
                    span->corpus->name, packing->policy == LONG_CUT ? "cut" : "dropped", (long long)count,
                    (long long)span->documents, packing->seq_length, (long long)lost);
        return true;
    }
    return user_error(err,
                      "%s: this document has %lld tokens, but --seq-length is %d (too long in all: %lld of %lld).\n"
                      "Pass --seq-length %lld or more, or --long-documents cut, or --long-documents drop.",
                      span->corpus->place(span->corpus, arena, span->first + first),
                      (long long)span_length(span, first), packing->seq_length, (long long)count,
                      (long long)span->documents, (long long)longest);
}

static void count_slots(Packing *packing) {
    int64_t *first = packing->first_slot;
    for (int64_t d = 0; d < packing->span.documents; d++) {
        const int32_t length = packed_length(packing, d);
        if (length > 0) first[length + 1]++;
        packing->tokens += length;
    }
    for (int64_t length = 1; length <= packing->seq_length; length++) first[length + 1] += first[length];
    packing->slots = first[packing->seq_length + 1];
}

/* The slots that no row has taken yet. */
typedef struct Pool {
    int64_t *end;     /* by length: they run from first_slot to here */
    int32_t *shorter; /* by length: itself while it has slots, else a shorter length to try; 0 ends the chain */
} Pool;

/* The greatest length of at most `room` that has a slot left, or 0. */
static int32_t longest_within(const Pool *pool, int32_t room) {
    int32_t *shorter = pool->shorter;
    while (shorter[room] != room) room = shorter[room] = shorter[shorter[room]];
    return room;
}

static uint32_t take_slot(const Packing *packing, const Pool *pool, int32_t length) {
    if (--pool->end[length] == packing->first_slot[length]) pool->shorter[length] = length - 1;
    return (uint32_t)pool->end[length];
}

/* A row starts with the longest document left, since those are the hardest to place. It goes on with lengths in random
 * order, so that it is a fair sample of the data, and when the next does not fit, with the longest that do. */
static void plan_rows(Packing *packing, Arena *scratch) {
    const int32_t size = packing->seq_length;
    const Pool pool = {ARENA_ARRAY(scratch, int64_t, size + 1LL), ARENA_ARRAY(scratch, int32_t, size + 1LL)};
    uint32_t *queue = packing->document_of; /* free until the first pass */
    for (int32_t length = 1; length <= size; length++) {
        pool.end[length] = packing->first_slot[length + 1];
        pool.shorter[length] = pool.end[length] > packing->first_slot[length] ? length : length - 1;
        for (int64_t s = packing->first_slot[length]; s < pool.end[length]; s++) queue[s] = (uint32_t)length;
    }
    Twister twister;
    twister_seed(&twister, (uint32_t)packing->key);
    twister_shuffle(&twister, queue, packing->slots);

    int64_t next = 0;
    for (int64_t placed = 0; placed < packing->slots; packing->row_start[++packing->rows] = (uint32_t)placed) {
        int32_t room = size;
        for (int32_t length = longest_within(&pool, room); length > 0;) {
            packing->plan[placed++] = take_slot(packing, &pool, length);
            room -= length;
            while (next < packing->slots && pool.shorter[queue[next]] != (int32_t)queue[next]) next++;
            const bool fits = next < packing->slots && (int32_t)queue[next] <= room;
            length = fits ? (int32_t)queue[next++] : longest_within(&pool, room);
        }
    }
}

Packing *packing_new(Arena *arena, const Span *span, int32_t seq_length, LongDocuments policy, uint64_t seed,
                     Error *err) {
    if (span->documents > UINT32_MAX) {
        error_set(err, ERROR_USER, "%s has over %u documents to pack.\nSplit it.", span->corpus->name, UINT32_MAX);
        return NULL;
    }
    Packing *packing = ARENA_NEW(arena, Packing);
    *packing = (Packing){.span = *span, .seq_length = seq_length, .policy = policy, .pass = -1};
    packing->key = random_key(seed, "packing");
    if (!report_long_documents(packing, arena, err)) return NULL;
    packing->first_slot = ARENA_ARRAY(arena, int64_t, seq_length + 2LL);
    count_slots(packing);
    packing->plan = ARENA_ARRAY(arena, uint32_t, packing->slots);
    packing->row_start = ARENA_ARRAY(arena, uint32_t, packing->slots + 1);
    packing->document_of = ARENA_ARRAY(arena, uint32_t, packing->slots);
    Arena *scratch = arena_new();
    plan_rows(packing, scratch);
    arena_free(scratch);

    packing->row_order = ARENA_ARRAY(arena, uint32_t, packing->rows);
    packing->row_slots = ARENA_ARRAY(arena, uint32_t, seq_length);
    packing->record.ids = ARENA_ARRAY(arena, int32_t, seq_length);
    packing->record.loss_mask = ARENA_ARRAY(arena, uint8_t, seq_length);
    const int64_t width = span->corpus->route_width;
    if (width > 0) packing->record.routes = ARENA_ARRAY(arena, int32_t, seq_length * width);
    return packing;
}

int64_t packing_rows(const Packing *packing) {
    return packing->rows;
}

int64_t packing_tokens(const Packing *packing) {
    return packing->tokens;
}

static void start_pass(Packing *packing, int64_t pass) {
    const int64_t *first = packing->first_slot;
    Arena *scratch = arena_new();
    int64_t *next = arena_copy(scratch, first, (packing->seq_length + 1ULL) * sizeof *first);
    for (int64_t d = 0; d < packing->span.documents; d++) {
        const int32_t length = packed_length(packing, d);
        if (length > 0) packing->document_of[next[length]++] = (uint32_t)d;
    }
    arena_free(scratch);

    Twister twister;
    twister_seed(&twister, (uint32_t)random_bits(packing->key, (uint64_t)pass));
    for (int64_t length = 1; length <= packing->seq_length; length++) {
        twister_shuffle(&twister, packing->document_of + first[length], first[length + 1] - first[length]);
    }
    for (int64_t r = 0; r < packing->rows; r++) packing->row_order[r] = (uint32_t)r;
    twister_shuffle(&twister, packing->row_order, packing->rows);
    packing->pass = pass;
}

bool packing_row(Packing *packing, int64_t index, Row *row, Error *err) {
    if (index / packing->rows != packing->pass) start_pass(packing, index / packing->rows);
    const uint32_t planned = packing->row_order[index % packing->rows], start = packing->row_start[planned];
    const uint32_t count = packing->row_start[planned + 1] - start;
    memcpy(packing->row_slots, packing->plan + start, count * sizeof *packing->plan);
    Twister twister;
    twister_seed(&twister, (uint32_t)random_bits(~packing->key, (uint64_t)index));
    twister_shuffle(&twister, packing->row_slots, count);

    row_clear(row);
    for (uint32_t i = 0; i < count; i++) {
        const int64_t document = packing->document_of[packing->row_slots[i]];
        packing->record.length = packed_length(packing, document);
        if (!span_read(&packing->span, document, 0, &packing->record, err)) return false;
        span_note_source(&packing->span, document, row);
        row_add(row, &packing->record);
    }
    row_pad(row);
    return true;
}
