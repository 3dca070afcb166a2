/* Each key meets all the heads of a query in turn, so products run along the channels and the softmax along the heads.
 * The backward pass visits every pair twice, once from the query and once from the key, so that each sum has one owner.
 */
#include "kernels/cpu/cpu.h"
#include "kernels/series.h"

enum { TOKENS_PER_TASK = 8 };

/* products[head] = scale * (that head of row t of m) . key, and zeros up to a whole vector. */
static void head_products(const SparseAttention *op, Matrix m, int64_t t, SparseKey key, float scale, float *products) {
    const float *heads = float_row(m, t);
    vec_store(products + whole_vectors(op->heads) - LANES, (Vec){0});
    for (int64_t head = 0; head < op->heads; head++) {
        products[head] = scale * row_dot(heads + head * op->head_dim, key.vector, op->head_dim);
    }
}

/* Turns `scores`, a row of heads for each key, into weights. */
static void softmax_of_heads(const SparseAttention *op, float *scores, int64_t keys, float *log_sum) {
    const int64_t stride = whole_vectors(op->heads);
    for (int64_t head = 0; head < op->heads; head += LANES) {
        float *column = scores + head;
        const Vec sink = vec_load_part(op->sinks + head, op->heads - head);
        Vec largest = sink;
        for (int64_t i = 0; i < keys; i++) largest = vec_max(vec_load(column + i * stride), largest);
        Vec total = vec_exp(sink - largest);
        for (int64_t i = 0; i < keys; i++) {
            const Vec weight = vec_exp(vec_load(column + i * stride) - largest);
            vec_store(column + i * stride, weight);
            total += weight;
        }
        for (int64_t i = 0; i < keys; i++) vec_store(column + i * stride, vec_load(column + i * stride) / total);
        vec_store_part(log_sum + head, largest + vec_log1p(total - 1.0F), op->heads - head);
    }
}

static void attend_tokens(const void *arguments, const Task *task) {
    const SparseAttention *op = arguments;
    const int64_t stride = whole_vectors(op->heads), size = op->head_dim;
    float *weights = task->workspace;
    for (int64_t t = task->first; t < task->end; t++) {
        const QueryKeys keys = query_keys(op, t);
        for (int i = 0; i < keys.count; i++) {
            head_products(op, op->q, t, query_key(op, &keys, i), op->scale, weights + i * stride);
        }
        softmax_of_heads(op, weights, keys.count, op->log_sum + t * op->heads);
        float *o = float_row(op->o, t);
        row_clear(o, op->o.cols);
        for (int i = 0; i < keys.count; i++) {
            const SparseKey key = query_key(op, &keys, i);
            for (int head = 0; head < op->heads; head++) {
                row_add(o + head * size, key.vector, weights[i * stride + head] * sparse_dropout(op, t, head, key),
                        size);
            }
        }
    }
}

void cpu_sparse_attention(Launch *launch, const SparseAttention *op) {
    const int64_t entries = op->chosen ? op->chosen_count : series_most_items(&op->entries, &op->borders);
    const int64_t keys = min_i64(op->window, series_most_items(&op->tokens, &op->borders)) + entries;
    run_tasks(launch, (Work){op->borders.tokens, TOKENS_PER_TASK, keys * whole_vectors(op->heads)}, attend_tokens, op);
}

typedef struct Backward {
    const SparseAttention *op;
    float *along; /* [tokens, heads]: d_o . o */
    bool of_entries;
} Backward;

/* For each head of one query and one key: the weight after dropout, and the gradient of q . key. */
typedef struct Pair {
    float *weights, *d_products;
} Pair;

static Pair pair_gradients(const Backward *b, int64_t t, SparseKey key, float *workspace) {
    const SparseAttention *op = b->op;
    const Pair pair = {workspace, workspace + whole_vectors(op->heads)};
    head_products(op, op->q, t, key, op->scale, pair.weights);
    head_products(op, op->d_o, t, key, 1, pair.d_products);
    for (int64_t head = 0; head < op->heads; head += LANES) {
        const Vec log_sum = vec_load_part(op->log_sum + t * op->heads + head, op->heads - head);
        vec_store(pair.weights + head, vec_exp(vec_load(pair.weights + head) - log_sum));
    }
    for (int head = 0; head < op->heads; head++) {
        const float dropout = sparse_dropout(op, t, head, key), along = b->along[t * op->heads + head];
        pair.d_products[head] = op->scale * pair.weights[head] * (dropout * pair.d_products[head] - along);
        pair.weights[head] *= dropout;
    }
    return pair;
}

static void query_gradients(const void *arguments, const Task *task) {
    const Backward *b = arguments;
    const SparseAttention *op = b->op;
    const int64_t size = op->head_dim;
    for (int64_t t = task->first; t < task->end; t++) {
        for (int64_t head = 0; head < op->heads; head++) {
            const float along = row_dot(float_row(op->d_o, t) + head * size, float_row(op->o, t) + head * size, size);
            b->along[t * op->heads + head] = along;
            task->sums[0][head] -= expf(op->sinks[head] - op->log_sum[t * op->heads + head]) * along;
        }
        float *dq = float_row(op->dq, t);
        row_clear(dq, op->dq.cols);
        const QueryKeys keys = query_keys(op, t);
        for (int i = 0; i < keys.count; i++) {
            const SparseKey key = query_key(op, &keys, i);
            const Pair pair = pair_gradients(b, t, key, task->workspace);
            for (int head = 0; head < op->heads; head++)
                row_add(dq + head * size, key.vector, pair.d_products[head], size);
        }
    }
}

static void key_gradient(const void *arguments, const Task *task) {
    const Backward *b = arguments;
    const SparseAttention *op = b->op;
    const int64_t size = op->head_dim;
    const SeriesRow row = series_row(b->of_entries ? &op->entries : &op->tokens, &op->borders, task->index);
    float *d_key = float_row(b->of_entries ? op->d_entries : op->d_tokens, task->index);
    row_clear(d_key, size);
    for (int64_t t = row.token; t < readers_end(op, &row, b->of_entries); t++) {
        if (!query_reads(op, t, b->of_entries, row.item)) continue;
        const SparseKey key = sparse_key(op, &row.document, b->of_entries, row.item);
        const Pair pair = pair_gradients(b, t, key, task->workspace);
        for (int64_t head = 0; head < op->heads; head++) {
            row_add(d_key, float_row(op->q, t) + head * size, pair.d_products[head], size);
            row_add(d_key, float_row(op->d_o, t) + head * size, pair.weights[head], size);
        }
    }
}

void cpu_sparse_attention_backward(Launch *launch, const SparseAttention *op) {
    const int64_t tokens = op->borders.tokens, workspace = 2 * whole_vectors(op->heads);
    Backward b = {op, scratch_floats(launch, tokens * op->heads)};
    run_tasks(launch, (Work){tokens, TOKENS_PER_TASK, workspace, {{op->d_sinks, op->heads}}}, query_gradients, &b);
    run_tasks(launch, (Work){.items = tokens, .workspace = workspace}, key_gradient, &b);
    if (!op->d_entries.data) return;
    b.of_entries = true;
    run_tasks(launch, (Work){.items = op->d_entries.rows, .workspace = workspace}, key_gradient, &b);
}
