/* One chunk of queries of one head, against blocks of keys: what attention's passes share.
 * Scores are held transposed, [keys, queries], so that the softmax runs down the lanes and keys are never transposed.
 * Blocks of keys start at multiples of KEY_BLOCK in their document. */
#pragma once

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/tile.h"

enum { KEY_BLOCK = 64 };

/* A document's keys and values for one head, by their place in it. */
typedef struct KeySource {
    Tile k, v;
    int64_t past; /* the place of the batch's first token of the document */
} KeySource;

typedef struct QueryBlock {
    const Attention *op;
    Tile q, q_transposed; /* scaled: [queries, key_dim], [key_dim, queries] */
    Tile k, v;            /* [keys, key_dim], [keys, value_dim] */
    Tile scores;          /* [keys, queries]; minus infinity where hidden */
    Tile kept;            /* under dropout, [keys, queries]: 0 or 1 / (1 - rate) */

    Chunk place;
    int64_t head;
    KeySource source;
    int64_t queries;     /* in whole vectors */
    int64_t first_query; /* its place in the document */
    int64_t first_key, end_key;
    bool drops;
} QueryBlock;

QueryBlock query_block_take(TileSupply *supply, const Attention *op) PER_ISA(query_block_take);

/* Keys come from the caches if `cached`. */
void query_block_load(QueryBlock *block, Chunk place, int64_t head, bool cached) PER_ISA(query_block_load);

/* Fills k, v, scores and kept for the block of keys that starts at `first`. Returns how many keys it has. */
int64_t query_block_score(const QueryBlock *block, int64_t first) PER_ISA(query_block_score);

/* The forward pass, with keys from the batch or from the caches. */
void attend_in_blocks(Launch *launch, const Attention *op, bool cached) PER_ISA(attend_in_blocks);

static inline KeySource attention_keys(const Attention *op, const Document *document, int64_t head, bool cached) {
    const int64_t kv_head = head / (op->heads / op->kv_heads);
    const int64_t row = cached ? document->slot * op->cache_capacity : document->start;
    return (KeySource){matrix_tile(cached ? op->key_cache : op->k, row, kv_head * op->key_dim),
                       matrix_tile(cached ? op->value_cache : op->v, row, kv_head * op->value_dim),
                       cached ? document->past : 0};
}

static inline int64_t attention_first_visible(const Attention *op, int64_t query) {
    return op->window > 0 ? max_i64(0, query - op->window + 1) : 0;
}
