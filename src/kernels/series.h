/* Where the items of a Series lie, and which of them a query sees: see operands/compressed.h. For every back end. */
#pragma once

#include "kernels/operands/compressed.h"

PORTABLE_INLINE Document document_at(const Borders *borders, int64_t token) {
    return borders->documents[borders->document_of[token]];
}

/* A token's place in its whole document. */
PORTABLE_INLINE int place_of(const Document *document, int64_t token) {
    return document->past + (int)(token - document->start);
}

/* No token of any batch sees more items than this. */
PORTABLE_INLINE int64_t series_most_items(const Series *series, const Borders *borders) {
    return series->rows.data ? max_i64(borders->longest / series->ratio, series->cached) : 0;
}

PORTABLE_INLINE void *series_cache_row(const Series *series, const Document *document, int item) {
    return matrix_row(series->cache, (int64_t)document->slot * series->cached + item % series->cached);
}

/* An item's vector, in the batch or in the cache. */
PORTABLE_INLINE const void *series_item(const Series *series, const Document *document, int item) {
    const int closing = (item + 1) * series->ratio - 1 - document->past;
    if (closing < 0) return series_cache_row(series, document, item);
    return matrix_row(series->rows, (document->start + closing) / series->spacing);
}

/* What a row of the batch holds. */
typedef struct SeriesRow {
    bool filled;
    Document document;
    int item;
    int token; /* of the batch, which closes the item */
} SeriesRow;

PORTABLE_INLINE SeriesRow series_row(const Series *series, const Borders *borders, int64_t row) {
    const int first = (int)row * series->spacing; /* it is one of the item's own tokens */
    SeriesRow found;
    found.document = document_at(borders, first);
    const int place = place_of(&found.document, first);
    found.item = place / series->ratio;
    found.token = first + series->ratio - 1 - place % series->ratio;
    found.filled = found.token < found.document.start + found.document.length && found.token / series->spacing == row;
    return found;
}

/* Whether the row's item is in the ring once the batch is stored. */
PORTABLE_INLINE bool series_row_stays(const Series *series, const SeriesRow *row) {
    const int closed = (row->document.past + row->document.length) / series->ratio;
    return row->filled && row->document.slot >= 0 && row->item >= closed - series->cached;
}

/* The tokens that an entry pools are at the places from this one up to its closing token's. */
PORTABLE_INLINE int pooled_first(const Compress *op, int entry) {
    return (int)max_i64(entry + 1 - op->windows, 0) * op->entries.ratio;
}

/* Where, among a token's values, those that it gives to an entry start. */
PORTABLE_INLINE int64_t pooled_column(const Compress *op, int entry, int place) {
    return place < entry * op->entries.ratio ? 0 : (op->windows - 1) * op->size;
}

/* The same for the bias. */
PORTABLE_INLINE int64_t pooled_bias_index(const Compress *op, int entry, int place) {
    return place % op->entries.ratio * (op->windows * op->size) + pooled_column(op, entry, place);
}

PORTABLE_INLINE int32_t entry_position(const Compress *op, const SeriesRow *row) {
    return row->filled ? (int32_t)max_i64(op->positions[row->token] + 1 - op->entries.ratio, 0) : 0;
}

/* A float's bits, changed so that they are ordered as the floats are. */
PORTABLE_INLINE uint32_t ordered_bits(uint32_t bits) {
    return bits >> 31 ? ~bits : bits | 0x80000000U;
}

/* A query's keys: `near` tokens from the place `first_place` on, and then entries. */
typedef struct QueryKeys {
    Document document;
    int first_place, near, count;
    const int32_t *chosen;
} QueryKeys;

PORTABLE_INLINE QueryKeys query_keys(const SparseAttention *op, int64_t token) {
    QueryKeys keys;
    keys.document = document_at(&op->borders, token);
    const int seen = place_of(&keys.document, token) + 1;
    const int entries = op->entries.rows.data ? seen / op->entries.ratio : 0;
    keys.near = (int)min_i64(seen, op->window);
    keys.first_place = seen - keys.near;
    keys.chosen = op->chosen ? op->chosen + token * op->chosen_count : NULL;
    keys.count = keys.near + (op->chosen ? (int)min_i64(entries, op->chosen_count) : entries);
    return keys;
}

typedef struct SparseKey {
    const void *vector;
    uint32_t dropout_column;
} SparseKey;

PORTABLE_INLINE SparseKey sparse_key(const SparseAttention *op, const Document *document, bool is_entry, int item) {
    const SparseKey key = {series_item(is_entry ? &op->entries : &op->tokens, document, item),
                           2 * (uint32_t)item + (is_entry ? 1 : 0)};
    return key;
}

PORTABLE_INLINE SparseKey query_key(const SparseAttention *op, const QueryKeys *keys, int index) {
    if (index < keys->near) return sparse_key(op, &keys->document, false, keys->first_place + index);
    const int listed = index - keys->near;
    return sparse_key(op, &keys->document, true, keys->chosen ? keys->chosen[listed] : listed);
}

/* What dropout multiplies a weight by. */
PORTABLE_INLINE float sparse_dropout(const SparseAttention *op, int64_t token, int head, SparseKey key) {
    const float rate = op->dropout.rate;
    if (rate == 0) return 1;
    return random_keep(dropout_row_key(&op->dropout, token, head), key.dropout_column, rate) ? 1 / (1 - rate) : 0;
}

/* The other way round: the queries that may see a row's item are the tokens from its closing one up to this. */
PORTABLE_INLINE int64_t readers_end(const SparseAttention *op, const SeriesRow *row, bool is_entry) {
    const int64_t end = row->filled ? row->document.start + row->document.length : 0;
    return is_entry ? end : min_i64(end, (int64_t)row->token + op->window);
}

/* Whether one of those queries has the item among its keys. */
PORTABLE_INLINE bool query_reads(const SparseAttention *op, int64_t token, bool is_entry, int item) {
    if (!is_entry || !op->chosen) return true;
    const QueryKeys keys = query_keys(op, token);
    int low = 0, high = keys.count - keys.near - 1;
    while (low < high) {
        const int middle = (low + high) / 2;
        if (keys.chosen[middle] < item) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return keys.chosen[low] == item;
}
