#include "kernels/cpu/attention_block.h"

QueryBlock query_block_take(TileSupply *supply, const Attention *op) {
    QueryBlock block = {op};
    block.q = tile_take(supply, CHUNK_TOKENS, op->key_dim);
    block.q_transposed = tile_take(supply, whole_vectors(op->key_dim), CHUNK_TOKENS);
    block.k = tile_take(supply, KEY_BLOCK, op->key_dim);
    block.v = tile_take(supply, KEY_BLOCK, op->value_dim);
    block.scores = tile_take(supply, KEY_BLOCK, CHUNK_TOKENS);
    block.kept = tile_take(supply, KEY_BLOCK, CHUNK_TOKENS);
    return block;
}

void query_block_load(QueryBlock *block, Chunk place, int64_t head, bool cached) {
    const Attention *op = block->op;
    block->place = place;
    block->head = head;
    block->source = attention_keys(op, &op->borders.documents[place.document], head, cached);
    block->queries = whole_vectors(place.length);
    block->first_query = block->source.past + place.offset;
    block->first_key = attention_first_visible(op, block->first_query) / KEY_BLOCK * KEY_BLOCK;
    block->end_key = block->first_query + place.length;
    block->drops = !cached && op->dropout.rate > 0;

    tile_load(block->q, matrix_tile(op->q, place.start, head * op->key_dim), place.length, op->key_dim, block->queries);
    for (int64_t t = 0; t < place.length; t++)
        row_scale(tile_row(block->q, t), tile_row(block->q, t), op->scale, op->key_dim);
    tile_transpose(block->q_transposed, block->q, block->queries, whole_vectors(op->key_dim));
}

static void hide_scores(const QueryBlock *block, int64_t first, int64_t keys) {
    const int32_t window = block->op->window > 0 ? block->op->window : INT32_MAX;
    const bool all_earlier = first + keys <= block->first_query + 1, all_near = block->end_key - first <= window;
    if (all_earlier && all_near) return;
    const Tile scores = block->scores;
    for (int64_t t = 0; t < block->queries; t += LANES) {
        VecMask distance = vec_lane_numbers() + (int32_t)(block->first_query + t - first);
        for (int64_t j = 0; j < keys; j++, distance -= 1) {
            float *score = tile_row(scores, j) + t;
            vec_store(score, vec_select((distance >= 0) & (distance < window), vec_load(score), vec_splat(-INFINITY)));
        }
    }
}

static void draw_dropout(const QueryBlock *block, int64_t first, int64_t keys) {
    const DropoutSite *site = &block->op->dropout;
    const float rate = site->rate, boost = 1 / (1 - rate);
    const int64_t queries = block->queries;
    uint64_t row_keys[CHUNK_TOKENS];
    for (int64_t t = 0; t < queries; t++) row_keys[t] = dropout_row_key(site, block->place.start + t, block->head);
    for (int64_t j = 0; j < keys; j++) {
        float *kept = tile_row(block->kept, j);
#pragma omp simd
        for (int64_t t = 0; t < queries; t++)
            kept[t] = random_keep(row_keys[t], (uint32_t)(first + j), rate) ? boost : 0;
    }
}

int64_t query_block_score(const QueryBlock *block, int64_t first) {
    const Attention *op = block->op;
    const int64_t keys = min_i64(KEY_BLOCK, block->end_key - first);
    tile_load(block->k, tile_at(block->source.k, first, 0), keys, op->key_dim, keys);
    tile_load(block->v, tile_at(block->source.v, first, 0), keys, op->value_dim, keys);
    tile_multiply(&(TileProduct){block->scores, block->k, block->q_transposed, keys, block->queries, op->key_dim});
    hide_scores(block, first, keys);
    if (block->drops) draw_dropout(block, first, keys);
    return keys;
}
