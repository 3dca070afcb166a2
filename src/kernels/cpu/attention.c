/* Attention, forward, with an online softmax. A task takes one chunk of queries of one head. */
#include <float.h>

#include "kernels/cpu/attention_block.h"

typedef struct Forward {
    const Attention *op;
    bool cached;
    float *largest; /* [heads, tokens], for max_logit */
} Forward;

typedef struct Running {
    QueryBlock block;
    Tile o_transposed, o; /* [value_dim, queries], not yet divided by the sum; [queries, value_dim] */
    float *largest, *sum; /* [queries]: the largest score so far, and the sum of exp(score - largest) */
} Running;

static Running running_take(TileSupply *supply, const Attention *op) {
    Running running = {query_block_take(supply, op)};
    running.o_transposed = tile_take(supply, whole_vectors(op->value_dim), CHUNK_TOKENS);
    running.o = tile_take(supply, CHUNK_TOKENS, op->value_dim);
    running.largest = tile_take(supply, 1, CHUNK_TOKENS).data;
    running.sum = tile_take(supply, 1, CHUNK_TOKENS).data;
    return running;
}

/* Turns the scores of the queries from t on, a vector of them, into weights, and rescales what came before. */
static void weigh_scores(const Running *running, int64_t keys, int64_t t) {
    const Tile scores = tile_at(running->block.scores, 0, t), kept = tile_at(running->block.kept, 0, t);
    const Tile o = tile_at(running->o_transposed, 0, t);
    const int64_t value_dim = running->block.op->value_dim;
    const bool drops = running->block.drops;
    const Vec previous = vec_load(running->largest + t);
    Vec from_top = previous, from_bottom = previous, sum = {0}; /* two chains hide the comparison's latency */
    for (int64_t j = 0; 2 * j < keys; j++) {
        from_top = vec_max(vec_load(tile_row(scores, j)), from_top);
        from_bottom = vec_max(vec_load(tile_row(scores, keys - 1 - j)), from_bottom);
    }
    const Vec largest = vec_max(from_top, from_bottom);
    for (int64_t j = 0; j < keys; j++) {
        const Vec weight = vec_exp(vec_load(tile_row(scores, j)) - largest);
        sum += weight;
        vec_store(tile_row(scores, j), drops ? weight * vec_load(tile_row(kept, j)) : weight);
    }
    const Vec shrink = vec_exp(previous - largest);
    vec_store(running->largest + t, largest);
    vec_store(running->sum + t, vec_load(running->sum + t) * shrink + sum);
    for (int64_t c = 0; c < value_dim; c++) vec_store(tile_row(o, c), shrink * vec_load(tile_row(o, c)));
}

static void write_outputs(const Forward *forward, const Running *running) {
    const Attention *op = forward->op;
    const QueryBlock *block = &running->block;
    const int64_t length = block->place.length, at = block->head * op->borders.tokens + block->place.start;
    const Vec sink = vec_splat(op->sinks ? op->sinks[block->head] : -INFINITY);
    float factors[CHUNK_TOKENS];
    for (int64_t t = 0; t < length; t += LANES) {
        const Vec largest = vec_load(running->largest + t), shift = vec_max(largest, sink);
        const Vec shrink = vec_exp(largest - shift), sum = vec_load(running->sum + t) * shrink + vec_exp(sink - shift);
        vec_store(factors + t, shrink / sum);
        if (op->log_sum && !forward->cached)
            vec_store_part(op->log_sum + at + t, shift + vec_log1p(sum - 1.0F), length - t);
        if (forward->largest) vec_store_part(forward->largest + at + t, largest, length - t);
    }
    tile_transpose(running->o, running->o_transposed, whole_vectors(op->value_dim), block->queries);
    const Tile o = matrix_tile(op->o, block->place.start, block->head * op->value_dim);
    for (int64_t t = 0; t < length; t++) row_scale(tile_row(o, t), tile_row(running->o, t), factors[t], op->value_dim);
}

static void attend_chunk(const void *arguments, const Task *task) {
    const Forward *forward = arguments;
    const Attention *op = forward->op;
    /* Late chunks see the most keys, so they go first. */
    const Chunk place = op->borders.chunks[op->borders.counts->chunks - 1 - task->index / op->heads];
    const int64_t head = task->index % op->heads;
    if (forward->cached && op->borders.documents[place.document].slot < 0) {
        const Tile o = matrix_tile(op->o, place.start, head * op->value_dim);
        for (int64_t t = 0; t < place.length; t++) row_clear(tile_row(o, t), op->value_dim);
        return;
    }
    Running running = running_take(&(TileSupply){task->workspace}, op);
    QueryBlock *block = &running.block;
    query_block_load(block, place, head, forward->cached);
    tile_clear(running.o_transposed, whole_vectors(op->value_dim), block->queries);
    row_clear(running.sum, block->queries);
    for (int64_t t = 0; t < block->queries; t++) running.largest[t] = -FLT_MAX; /* finite: a block may be all hidden */

    for (int64_t first = block->first_key; first < block->end_key; first += KEY_BLOCK) {
        const int64_t keys = query_block_score(block, first);
        for (int64_t t = 0; t < block->queries; t += LANES) weigh_scores(&running, keys, t);
        tile_multiply(&(TileProduct){running.o_transposed, block->v, block->scores, op->value_dim, block->queries, keys,
                                     .transpose_a = true, .accumulate = true});
    }
    write_outputs(forward, &running);
}

static void raise_max_logit(const Attention *op, const float *largest) {
    for (int64_t head = 0; head < op->heads; head++) {
        for (int64_t t = 0; t < op->borders.tokens; t++) {
            const float logit = largest[head * op->borders.tokens + t];
            if ((!op->is_real || op->is_real[t]) && logit > op->max_logit[head]) op->max_logit[head] = logit;
        }
    }
}

void attend_in_blocks(Launch *launch, const Attention *op, bool cached) {
    Forward forward = {op, cached};
    if (op->max_logit && !cached) forward.largest = scratch_floats(launch, op->heads * op->borders.tokens);
    TileSupply measure = {0};
    running_take(&measure, op);
    const int64_t chunks = launch->measuring ? 0 : op->borders.counts->chunks;
    run_tasks(launch, (Work){.items = chunks * op->heads, .workspace = measure.used}, attend_chunk, &forward);
    if (forward.largest && !launch->measuring) raise_max_logit(op, forward.largest);
}

void cpu_attention(Launch *launch, const Attention *op) {
    attend_in_blocks(launch, op, false);
}
