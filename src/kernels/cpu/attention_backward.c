/* Attention, backward. With p = exp(s - log_sum) and delta_t = o_t . do_t:
 *     ds_tj = p_tj (do_t . v_j - delta_t)      dq_t = scale sum of ds_tj k_j
 *     dk_j = scale sum of ds_tj q_t            dv_j = sum of p_tj do_t
 * A task takes one query head of one document, and sums dk and dv into a part of its own; the parts of a KV head are
 * then added in order. Where that makes too few tasks, a document's chunks are dealt out into several hands. */
#include "kernels/cpu/attention_block.h"

enum { ENOUGH_TASKS = 16, MOST_HANDS = 4 };

typedef struct Backward {
    const Attention *op;
    int64_t hands;
    int64_t keys, values; /* key_dim and value_dim in whole vectors */
    float *parts;         /* [heads, hands, tokens, keys + values]: dk, then dv */
} Backward;

typedef struct QueryGradients {
    QueryBlock block;
    Tile d_o, d_o_transposed; /* [queries, value_dim] and its transpose */
    Tile dq, dq_transposed;
    Tile d_scores;          /* [keys, queries] */
    float *log_sum, *delta; /* [queries] */
} QueryGradients;

static QueryGradients query_gradients_take(TileSupply *supply, const Attention *op) {
    QueryGradients g = {query_block_take(supply, op)};
    g.d_o = tile_take(supply, CHUNK_TOKENS, op->value_dim);
    g.d_o_transposed = tile_take(supply, whole_vectors(op->value_dim), CHUNK_TOKENS);
    g.dq = tile_take(supply, CHUNK_TOKENS, op->key_dim);
    g.dq_transposed = tile_take(supply, whole_vectors(op->key_dim), CHUNK_TOKENS);
    g.d_scores = tile_take(supply, KEY_BLOCK, CHUNK_TOKENS);
    g.log_sum = tile_take(supply, 1, CHUNK_TOKENS).data;
    g.delta = tile_take(supply, 1, CHUNK_TOKENS).data;
    return g;
}

static Tile part_at(const Backward *backward, int64_t part, int64_t token) {
    const int64_t width = backward->keys + backward->values;
    return (Tile){backward->parts + (part * backward->op->borders.tokens + token) * width, width};
}

static float delta_of(const Attention *op, int64_t t, int64_t head) {
    const int64_t column = head * op->value_dim;
    return row_dot(float_row(op->o, t) + column, float_row(op->d_o, t) + column, op->value_dim);
}

static void load_output_gradient(const QueryGradients *g) {
    const QueryBlock *block = &g->block;
    const Attention *op = block->op;
    const int64_t start = block->place.start, length = block->place.length;
    tile_load(g->d_o, matrix_tile(op->d_o, start, block->head * op->value_dim), length, op->value_dim, block->queries);
    tile_transpose(g->d_o_transposed, g->d_o, block->queries, whole_vectors(op->value_dim));
    for (int64_t t = 0; t < block->queries; t++) {
        g->log_sum[t] = t < length ? op->log_sum[block->head * op->borders.tokens + start + t] : 0;
        g->delta[t] = t < length ? delta_of(op, start + t, block->head) : 0;
    }
}

/* Turns the scores into the weights, and the weights' gradient into the scores'. */
static void through_softmax(const QueryGradients *g, int64_t keys) {
    const Tile scores = g->block.scores, kept = g->block.kept, d_scores = g->d_scores;
    const bool drops = g->block.drops;
    for (int64_t t = 0; t < g->block.queries; t += LANES) {
        const Vec log_sum = vec_load(g->log_sum + t), delta = vec_load(g->delta + t);
        for (int64_t j = 0; j < keys; j++) {
            const Vec p = vec_exp(vec_load(tile_row(scores, j) + t) - log_sum);
            const Vec boost = drops ? vec_load(tile_row(kept, j) + t) : vec_splat(1);
            vec_store(tile_row(scores, j) + t, p * boost);
            vec_store(tile_row(d_scores, j) + t, p * (boost * vec_load(tile_row(d_scores, j) + t) - delta));
        }
    }
}

/* `part` starts at the document. */
static void chunk_backward(const Backward *backward, const QueryGradients *g, Tile part) {
    const Attention *op = backward->op;
    const QueryBlock *block = &g->block;
    const int64_t length = block->place.length, queries = block->queries;
    load_output_gradient(g);
    tile_clear(g->dq_transposed, backward->keys, queries);
    for (int64_t first = block->first_key; first < block->end_key; first += KEY_BLOCK) {
        const int64_t keys = query_block_score(block, first);
        const Tile dk = tile_at(part, first, 0), dv = tile_at(part, first, backward->keys);
        tile_multiply(&(TileProduct){g->d_scores, block->v, g->d_o_transposed, keys, queries, op->value_dim});
        through_softmax(g, keys);
        const Triangle triangle = first == block->first_query ? UPPER_A : NO_TRIANGLE;
        tile_multiply(&(TileProduct){dv, block->scores, g->d_o, keys, backward->values, length, .accumulate = true,
                                     .triangle = triangle});
        tile_multiply(&(TileProduct){dk, g->d_scores, block->q, keys, backward->keys, length, .accumulate = true,
                                     .triangle = triangle});
        tile_multiply(&(TileProduct){g->dq_transposed, block->k, g->d_scores, op->key_dim, queries, keys,
                                     .transpose_a = true, .accumulate = true});
    }
    tile_transpose(g->dq, g->dq_transposed, backward->keys, queries);
    const Tile dq = matrix_tile(op->dq, block->place.start, block->head * op->key_dim);
    for (int64_t t = 0; t < length; t++) row_scale(tile_row(dq, t), tile_row(g->dq, t), op->scale, op->key_dim);
}

static void hand_backward(const void *arguments, const Task *task) {
    const Backward *backward = arguments;
    const Attention *op = backward->op;
    const int64_t parts = op->heads * backward->hands, index = task->index % parts;
    const Document *document = &op->borders.documents[task->index / parts];
    const Tile part = part_at(backward, index, document->start);
    row_clear(part.data, document->length * part.stride);
    QueryGradients g = query_gradients_take(&(TileSupply){task->workspace}, op);
    for (int64_t i = index % backward->hands; i < ceil_div(document->length, CHUNK_TOKENS); i += backward->hands) {
        query_block_load(&g.block, op->borders.chunks[document->first_chunk + i], index / backward->hands, false);
        chunk_backward(backward, &g, part);
    }
}

static void add_up_token(const Backward *backward, int64_t t) {
    const Attention *op = backward->op;
    const int64_t sharers = op->heads / op->kv_heads * backward->hands;
    for (int64_t kv_head = 0; kv_head < op->kv_heads; kv_head++) {
        const Tile sum = part_at(backward, kv_head * sharers, t);
        for (int64_t i = 1; i < sharers; i++)
            row_add(sum.data, part_at(backward, kv_head * sharers + i, t).data, 1, sum.stride);
        tile_store(matrix_tile(op->dk, t, kv_head * op->key_dim), sum, 1, op->key_dim);
        tile_store(matrix_tile(op->dv, t, kv_head * op->value_dim), tile_at(sum, 0, backward->keys), 1, op->value_dim);
    }
}

/* d sink = -(the sink's share of the weights) delta */
static void add_up_rows(const void *arguments, const Task *task) {
    const Backward *backward = arguments;
    const Attention *op = backward->op;
    for (int64_t t = task->first; t < task->end; t++) {
        add_up_token(backward, t);
        for (int64_t head = 0; op->sinks && op->d_sinks && head < op->heads; head++) {
            const float share = expf(op->sinks[head] - op->log_sum[head * op->borders.tokens + t]);
            task->sums[0][head] -= share * delta_of(op, t, head);
        }
    }
}

/* Enough that no task has much more than its share of the batch. */
static int64_t hands_for(const Attention *op, int64_t longest) {
    const int64_t wanted = ceil_div(ENOUGH_TASKS * longest, max_i64(1, op->borders.tokens * op->heads));
    return max_i64(1, min_i64(wanted, MOST_HANDS));
}

void cpu_attention_backward(Launch *launch, const Attention *op) {
    const int64_t tokens = op->borders.tokens, documents = launch->measuring ? 0 : op->borders.counts->documents;
    int64_t longest = 0;
    for (int64_t d = 0; d < documents; d++) longest = max_i64(longest, op->borders.documents[d].length);
    Backward backward = {op, hands_for(op, longest), whole_vectors(op->key_dim), whole_vectors(op->value_dim)};
    const int64_t most_parts = op->heads * hands_for(op, min_i64(tokens, op->borders.longest));
    backward.parts = scratch_floats(launch, most_parts * tokens * (backward.keys + backward.values));

    TileSupply measure = {0};
    query_gradients_take(&measure, op);
    const Work hands = {.items = documents * op->heads * backward.hands, .workspace = measure.used};
    run_tasks(launch, hands, hand_backward, &backward);

    Work rows = work_on_rows(tokens, op->heads * (backward.keys + backward.values));
    rows.sums[0] = (WorkSum){op->d_sinks, op->heads};
    run_tasks(launch, rows, add_up_rows, &backward);
}
