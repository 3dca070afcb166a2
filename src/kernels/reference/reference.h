/* The reference back end: each kernel as the plain float64 loop that defines it, over fp32 operands on the host.
 * A backward pass is the adjoint of that loop. Clarity is all that counts here, so these kernels may allocate. */
#pragma once

#include <math.h>
#include <stdlib.h>

#include "kernels/kernels.h"

/* An absent operand reads as zeros. */
static inline double get(Matrix m, int64_t row, int64_t col) {
    return m.data ? ((const float *)m.data)[row * m.stride + col] : 0.0;
}

static inline void put(Matrix m, int64_t row, int64_t col, double value) {
    ((float *)m.data)[row * m.stride + col] = (float)value;
}

static inline void get_run(double *values, Matrix m, int64_t row, int64_t first, int64_t count) {
    for (int64_t j = 0; j < count; j++) values[j] = get(m, row, first + j);
}

static inline void put_run(Matrix m, int64_t row, int64_t first, int64_t count, const double *values) {
    for (int64_t j = 0; j < count; j++) put(m, row, first + j, values[j]);
}

/* Zeroed; the caller frees it. */
static inline double *new_doubles(int64_t count) {
    double *values = calloc((size_t)max_i64(count, 1), sizeof *values);
    REQUIRE(values);
    return values;
}

/* `gradient` is NULL if its parameter is frozen. */
static inline void add_to_gradient(float *gradient, int64_t index, double value) {
    if (gradient) gradient[index] = (float)(gradient[index] + value);
}

static inline double dot(const double *a, const double *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

static inline double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

double reference_activation(Activation function, double x);
double reference_activation_slope(Activation function, double x);

/* What dropout multiplies an element by: 0 or 1 / (1 - rate). */
double reference_dropout_factor(const DropoutSite *site, int64_t token, int64_t head, int64_t column);

/* Replaces x by gain * rms(x), where x[j] has gain number first_gain + j. */
void reference_rms(const Gain *gain, int64_t first_gain, double *x, int64_t count);

/* Replaces `gradient`, that of reference_rms's result, by that of x, and adds to d_gain[first_gain + j]. */
void reference_rms_backward(const Gain *gain, int64_t first_gain, const double *x, double *gradient, double *d_gain,
                            int64_t count);

/* One head of one query, and the `count` keys that it sees: rows [first, first + count) of k and v. */
typedef struct Query {
    int64_t token;
    int head;
    int64_t first, count;
    int64_t first_place; /* of the first of them in its document */
} Query;

/* The query of `token`, which stands at `place` in a document whose first key is row `origin`. */
Query reference_query(const Attention *a, int64_t token, int head, int64_t place, int64_t origin);

typedef struct Softmax {
    double log_sum, max_logit;
} Softmax;

/* Writes the query's head of `o`. */
Softmax reference_attend(const Attention *a, const Query *query);

void reference_matmul(Launch *launch, const Matmul *m);
void reference_column_sum(Launch *launch, const ColumnSum *c);
void reference_combine(Launch *launch, const Combine *c);
void reference_embed(Launch *launch, const Embed *e);
void reference_embed_backward(Launch *launch, const Embed *e);
void reference_activate(Launch *launch, const Activate *a);
void reference_activate_backward(Launch *launch, const Activate *a);
void reference_dropout(Launch *launch, const Dropout *d);
void reference_token_loss(Launch *launch, const TokenLoss *l);
void reference_shard_summary(Launch *launch, const ShardLoss *op);
void reference_shard_loss(Launch *launch, const ShardLoss *op);
void reference_norm(Launch *launch, const Norm *n);
void reference_norm_backward(Launch *launch, const Norm *n);
void reference_gated_norm(Launch *launch, const GatedNorm *n);
void reference_gated_norm_backward(Launch *launch, const GatedNorm *n);
void reference_stream_weights(Launch *launch, const StreamWeights *op);
void reference_stream_weights_backward(Launch *launch, const StreamWeights *op);
void reference_mix_streams(Launch *launch, const MixStreams *op);
void reference_mix_streams_backward(Launch *launch, const MixStreams *op);
void reference_series_store(Launch *launch, const SeriesStore *op);
void reference_compress(Launch *launch, const Compress *op);
void reference_compress_backward(Launch *launch, const Compress *op);
void reference_select_entries(Launch *launch, const SelectEntries *op);
void reference_sparse_attention(Launch *launch, const SparseAttention *op);
void reference_sparse_attention_backward(Launch *launch, const SparseAttention *op);
void reference_short_conv(Launch *launch, const ShortConv *c);
void reference_short_conv_backward(Launch *launch, const ShortConv *c);
void reference_scan_gates(Launch *launch, const ScanGates *g);
void reference_scan_gates_backward(Launch *launch, const ScanGates *g);
size_t reference_scan_kept_bytes(const Scan *s);
void reference_scan(Launch *launch, const Scan *s);
void reference_scan_tally(Launch *launch, const ScanTally *s);
void reference_scan_backward(Launch *launch, const Scan *s);
void reference_rope(Launch *launch, const Rope *r);
void reference_rope_backward(Launch *launch, const Rope *r);
void reference_join_heads(Launch *launch, const JoinHeads *j);
void reference_join_heads_backward(Launch *launch, const JoinHeads *j);
void reference_attention(Launch *launch, const Attention *a);
void reference_attention_backward(Launch *launch, const Attention *a);
void reference_cache_store(Launch *launch, const Attention *a);
void reference_cache_attention(Launch *launch, const Attention *a);
void reference_route(Launch *launch, const Route *r);
void reference_route_backward(Launch *launch, const Route *r);
void reference_router_tally(Launch *launch, const RouterTally *r);
void reference_balance(Launch *launch, const Balance *b);
void reference_sort_pairs(Launch *launch, const SortPairs *s);
void reference_experts(Launch *launch, const Experts *x);
void reference_experts_backward(Launch *launch, const Experts *x);
void reference_draw_tokens(Launch *launch, const DrawTokens *op);
void reference_copy_slots(Launch *launch, const CopySlots *op);

void reference_grouped_linear(Launch *launch, const GroupedLinear *op);
void reference_grouped_linear_backward(Launch *launch, const GroupedLinear *op);
void reference_sum_pairs(Launch *launch, const SumPairs *op);
void reference_sum_pairs_backward(Launch *launch, const SumPairs *op);
void reference_sum_squares(Launch *launch, const SumSquares *s);
void reference_adamw(Launch *launch, const AdamW *a);
void reference_muon_start(Launch *launch, const Muon *m);
void reference_muon_finish(Launch *launch, const Muon *m);
void reference_cast_weights(Launch *launch, const CastWeights *c);
void reference_draw_weights(Launch *launch, const DrawWeights *d);
