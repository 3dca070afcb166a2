#include "graph/ops/head.h"

#include "comm/exchange.h"
#include "graph/adjoint.h"
#include "graph/ops/adapted.h"
#include "graph/ops/collective.h"
#include "graph/ops/linear.h"

typedef struct Head {
    Matrix x, weight;
    Group *group;     /* that divides the vocabulary */
    int64_t first_id; /* of the weight's first row */
    float scale;
    const int32_t *labels;
    float *logprob, *entropy;
    const float *d_logprob, *d_entropy; /* with d_logprob, the gradients below are computed too */
    Matrix dx, d_weight;                /* each optional */
    bool overwrite;                     /* d_weight */
    LowRank adapter;
} Head;

/* Rounding to 16 bits would be most of a score's error. A gradient is an operand of products, and must be rounded. */
static DType logit_dtype(const Head *h) {
    return h->d_logprob ? h->x.dtype : DTYPE_F32;
}

/* Every block adds to the whole of d_weight, so a GPU wants tall blocks, within reason. */
static int64_t block_rows(const Device *device, const Head *h) {
    enum { HOST_ROWS = 512, GPU_ROWS = 4096, WIDE = 2048 };
    if (device->is_host) return min_i64(h->x.rows, HOST_ROWS);
    if (!h->d_logprob) return min_i64(h->x.rows, GPU_ROWS / 2);
    /* Beside the training state of a wide head, even the doubled block is small. */
    return min_i64(h->x.rows, h->d_weight.data && h->x.cols >= WIDE ? 2 * GPU_ROWS : GPU_ROWS);
}

static void score_shard(Launch *launch, const Head *h, const TokenLoss *loss) {
    const int64_t floats = loss->logits.rows * (int64_t)(sizeof(LogitSummary) / sizeof(float));
    float *summaries = scratch_take(launch, (size_t)(h->group->size * floats) * sizeof(float));
    const ShardLoss shard = {*loss, h->first_id, h->group->rank, h->group->size, (LogitSummary *)summaries};
    launch->device->kernels->shard_summary(launch, &shard);
    if (!launch->measuring) all_gather(h->group, summaries, summaries + h->group->rank * floats, floats, DTYPE_F32);
    launch->device->kernels->shard_loss(launch, &shard);
}

static void score_block(const Sequence *sequence, const Head *h, Matrix logits, int64_t first) {
    const TokenLoss loss = {
        .logits = logits,
        .scale = h->scale,
        .labels = h->labels + first,
        .logprob = h->logprob + first,
        .entropy = h->entropy ? h->entropy + first : NULL,
        .d_logprob = h->d_logprob ? h->d_logprob + first : NULL,
        .d_entropy = h->d_entropy ? h->d_entropy + first : NULL,
    };
    Launch launch = sequence->start;
    if (h->group->size > 1) {
        score_shard(&launch, h, &loss);
    } else {
        launch.device->kernels->token_loss(&launch, &loss);
    }
    note_scratch(sequence, &launch);
}

static bool run_fused_block(const Sequence *sequence, const LinearLoss *block) {
    Launch launch = sequence->start;
    const Kernels *kernels = launch.device->kernels;
    const bool taken = kernels->linear_loss && kernels->linear_loss(&launch, block);
    note_scratch(sequence, &launch);
    return taken;
}

static void head_run(Launch *launch, const void *operands) {
    enum { ROW_ALIGNMENT = 64 };
    const Head *h = operands;
    const int64_t block = block_rows(launch->device, h), stride = round_up(h->weight.rows, ROW_ALIGNMENT);
    void *memory = scratch_take(launch, (size_t)(block * stride) * dtype_size(logit_dtype(h)));
    const Sequence sequence = sequence_start(launch);

    for (int64_t first = 0; first < h->x.rows; first += block) {
        const int64_t rows = min_i64(block, h->x.rows - first);
        const Matrix x = matrix_rows(h->x, first, rows), dx = matrix_rows(h->dx, first, rows);
        const Matrix logits = {memory, rows, h->weight.rows, stride, logit_dtype(h)};
        const bool overwrite = h->overwrite && first == 0;
        if (h->d_logprob && !h->d_entropy && h->scale == 1 && h->group->size == 1 && !h->adapter.a.data &&
            run_fused_block(&sequence, &(LinearLoss){x, h->weight, h->labels + first, h->logprob + first,
                                                     h->d_logprob + first, logits, dx, h->d_weight, overwrite})) {
            continue;
        }
        multiply(&sequence, &(Matmul){.a = x, .b = h->weight, .c = logits, .transpose_b = true});
        low_rank_forward(&sequence, &h->adapter, x, logits);
        score_block(&sequence, h, logits, first); /* leaves their gradient in the logits */
        if (dx.data) multiply(&sequence, &(Matmul){.a = logits, .b = h->weight, .c = dx});
        if (h->d_logprob) low_rank_backward(&sequence, &h->adapter, x, logits, dx);
        if (h->d_weight.data) {
            multiply(&sequence,
                     &(Matmul){.a = logits, .b = x, .c = h->d_weight, .transpose_a = true, .accumulate = !overwrite});
        }
    }
}

static void head_set_overwrite(void *operands, bool overwrite) {
    ((Head *)operands)->overwrite = overwrite;
}

static Node *head_node(Scope *s, const Op *op, Tensor *x, Tensor *weight, Tensor *labels) {
    REQUIRE(width(x) == width(weight) && x->rows == width(labels));
    Node *node = NODE_NEW(s, op, Head, .group = tensor_group(s), .first_id = first_row_held(weight), .scale = 1);
    Head *h = node->operands;
    reads(node, h->x, x);
    reads(node, h->weight, weight);
    reads_adapters(node, &h->adapter, 1, weight, op->adjoint == NULL);
    reads(node, h->labels, labels);
    writes(node, h->logprob, new_array(s, 1, x->rows, DTYPE_F32));
    node->flops.per_token = 2.0 * (double)(weight->rows * weight->cols);
    return node;
}

static void add_with_gradients(Node *node, Tensor *x, Tensor *weight, Tensor *d_logprob) {
    Head *h = node->operands;
    reads(node, h->d_logprob, d_logprob);
    if (needs_gradient(x)) writes(node, h->dx, gradient_share(node->scope, x));
    updates(node, h->d_weight, gradient_share(node->scope, weight));
    node->flops.per_token *= 1 + needs_gradient(x) + needs_gradient(weight);
    node_add(node);
}

static const Op op_scores_backward = {
    .name = "token_scores_backward", .run = head_run, .set_overwrite = head_set_overwrite};

static void scores_adjoint(Scope *s, const Node *forward) {
    const Head *f = forward->operands;
    Tensor *x = node_tensor(forward, &f->x), *weight = node_tensor(forward, &f->weight);
    Node *node = head_node(s, &op_scores_backward, kept(s, x), weight, node_tensor(forward, &f->labels));
    Head *h = node->operands;
    h->scale = f->scale;
    reads(node, h->d_entropy, gradient_of(s, node_tensor(forward, &f->entropy), true));
    add_with_gradients(node, x, weight, gradient_of(s, node_tensor(forward, &f->logprob), false));
}

static const Op op_scores = {.name = "token_scores", .run = head_run, .adjoint = scores_adjoint};
static const Op op_cross_entropy = {.name = "cross_entropy", .run = head_run, .set_overwrite = head_set_overwrite};

TokenScores token_scores(Scope *s, Tensor *x, Tensor *weight, Tensor *labels, float scale) {
    Node *node = head_node(s, &op_scores, x, weight, labels);
    Head *h = node->operands;
    h->scale = scale;
    Tensor *entropy = writes(node, h->entropy, new_array(s, 1, x->rows, DTYPE_F32));
    node_add(node);
    return (TokenScores){.logprob = node_tensor(node, &h->logprob), .entropy = entropy};
}

Tensor *cross_entropy(Scope *s, Tensor *x, Tensor *weight, Tensor *labels, Tensor *d_logprob) {
    Node *node = head_node(s, &op_cross_entropy, x, weight, labels);
    const Head *h = node->operands;
    const Flops forward_alone = node->flops;
    add_with_gradients(node, x, weight, d_logprob);
    graph_count_as(s->graph, s->graph->nodes.count - 1, forward_alone);
    return node_tensor(node, &h->logprob);
}
