#include "model/pass.h"

#include "graph/adjoint.h"
#include "graph/ops/head.h"
#include "graph/ops/linear.h"
#include "graph/ops/sampling.h"

static Tensor *input_by_token(Scope *s, const Pass *pass, DType dtype) {
    return pinned(new_array(s, 1, pass->spec.shape.tokens, dtype));
}

static void add_drawing(Scope *s, const BatchShape *shape, Stack stack, Drawing *drawing) {
    const bool prefill = shape->caching == CACHE_PREFILL;
    const int64_t rows = min_i64(shape->tokens, shape->slots);
    drawing->last_tokens = pinned(new_array(s, 1, rows, DTYPE_I32));
    drawing->draws = pinned(new_array(s, prefill ? shape->slots : rows, sizeof(Draw), DTYPE_U8));
    Tensor *logits = linear_logits(s, embed(s, stack.hidden, drawing->last_tokens), stack.head, NULL);
    const Drawn drawn = draw_tokens(s, logits, drawing->draws);
    drawing->tokens = pinned(drawn.tokens);
    drawing->logprobs = pinned(drawn.logprobs);
    if (!prefill) return;
    drawing->sources = pinned(new_array(s, 1, shape->slots, DTYPE_I32));
    copy_slots(s, drawing->sources);
}

static void add_prediction(Scope *s, Pass *pass, PassKind kind, Stack stack, Tensor *ids) {
    Prediction *p = &pass->predictions[pass->prediction_count++];
    p->ids = ids;
    if (kind == PASS_SAMPLE) {
        add_drawing(s, &pass->spec.shape, stack, &pass->drawing);
        return;
    }
    p->labels = input_by_token(s, pass, DTYPE_I32);
    if (kind != PASS_SCORE) p->d_logprob = input_by_token(s, pass, DTYPE_F32);
    if (kind == PASS_CROSS_ENTROPY) {
        p->logprob = pinned(cross_entropy(s, stack.hidden, stack.head, p->labels, p->d_logprob));
        return;
    }
    const bool tempered = p == pass->predictions && pass->spec.temperature > 0;
    const TokenScores scores =
        token_scores(s, stack.hidden, stack.head, p->labels, tempered ? 1 / pass->spec.temperature : 1);
    p->logprob = pinned(scores.logprob);
    p->entropy = pinned(scores.entropy);
    if (kind == PASS_GRADIENT) {
        p->d_entropy = input_by_token(s, pass, DTYPE_F32);
        add_gradient(s, p->logprob, p->d_logprob);
        add_gradient(s, p->entropy, p->d_entropy);
    }
}

static void build_pass(Scope *s, const Model *model, Pass *pass) {
    Stack stack = stack_build(s, model->config, &model->recompute, pass->batch);
    add_prediction(s, pass, pass->spec.kind, stack, pass->batch->ids);
    for (int depth = 1; depth <= model->config->mtp.depths && pass->spec.mtp != MTP_UNUSED; depth++) {
        Tensor *ids = input_by_token(s, pass, DTYPE_I32);
        stack = stack_build_depth(s, model->config, &model->recompute, pass->batch, depth, stack, ids);
        add_prediction(s, pass, pass->spec.mtp == MTP_TRAINED ? PASS_CROSS_ENTROPY : PASS_SCORE, stack, ids);
    }
}

static bool same_spec(const PassSpec *a, const PassSpec *b) {
    const BatchShape *x = &a->shape, *y = &b->shape;
    return a->kind == b->kind && a->mtp == b->mtp && a->temperature == b->temperature && x->tokens == y->tokens &&
           x->longest == y->longest && x->caching == y->caching && x->max_positions == y->max_positions &&
           x->slots == y->slots && x->training == y->training && x->layer_statistics == y->layer_statistics &&
           x->max_logits == y->max_logits && x->without_dropout == y->without_dropout;
}

static const Batch *routed_batch(Scope *s, const BatchShape *shape, RouteShape routes, bool replays) {
    Batch *batch = batch_new(s, shape);
    batch->chosen = ARENA_ARRAY(s->graph->arena, Tensor *, routes.layers);
    if (replays) batch->replayed = pinned(new_array(s, shape->tokens, route_width(routes), DTYPE_I32));
    return batch;
}

Pass *model_pass(Model *model, const PassSpec *spec) {
    const bool replays = model->replays_routes && spec->shape.caching == CACHE_NONE;
    for (int64_t i = 0; i < model->passes.count; i++) {
        Pass *known = model->passes.items[i];
        if (same_spec(&known->spec, spec) && (known->batch->replayed != NULL) == replays) return known;
    }
    Arena *arena = model->arena;
    const bool differentiable = spec->kind == PASS_CROSS_ENTROPY || spec->kind == PASS_GRADIENT;
    Scope *s = scope_root(graph_new(arena, model->params, model->buffers, differentiable));
    s->graph->rows_apart = spec->kind == PASS_SAMPLE;
    Pass *pass = ARENA_NEW(arena, Pass);
    *pass = (Pass){.spec = *spec, .batch = routed_batch(s, &spec->shape, model->config->routes, replays)};
    build_pass(s, model, pass);
    pass->program = program_compile(s->graph);
    LIST_PUSH(arena, model->passes, pass);
    return pass;
}

int64_t pass_capacity(int64_t tokens) {
    int64_t step = CHUNK_TOKENS;
    while (step * 8 < tokens) step *= 2;
    return round_up(max_i64(tokens, 1), step);
}

Pass *model_pass_for_tokens(Model *model, PassKind kind, MtpUse mtp, int64_t tokens) {
    const int64_t capacity = pass_capacity(tokens);
    return model_pass(model,
                      &(PassSpec){kind, {.tokens = capacity, .longest = capacity, .max_positions = capacity}, mtp});
}

static void append_row(Row *batch, int32_t start, const Row *row) {
    const size_t bytes = (size_t)row->length * sizeof(int32_t);
    memcpy(batch->input_ids + start, row->input_ids, bytes);
    memcpy(batch->labels + start, row->labels, bytes);
    memcpy(batch->positions + start, row->positions, bytes);
    memcpy(batch->loss_mask + start, row->loss_mask, (size_t)row->length);
    row_copy_routes(batch, start, row->routes, row->length);
    for (int32_t i = 0; i < row->segments; i++) batch->starts[batch->segments++] = start + row->starts[i];
}

/* Padding is cut into short documents, which cost attention little and keep within `longest`. */
static void pad_batch(Row *batch, int32_t start, int64_t longest) {
    const int32_t piece = (int32_t)min_i64(longest, CHUNK_TOKENS);
    for (int32_t t = start; t < batch->length; t++) {
        batch->input_ids[t] = batch->labels[t] = batch->positions[t] = 0;
        batch->loss_mask[t] = 0;
        if ((t - start) % piece == 0) batch->starts[batch->segments++] = t;
    }
    batch->starts[batch->segments] = batch->length;
}

static void join_rows(const Pass *pass, const Feed *feed) {
    Row *batch = pass->row;
    int32_t filled = 0;
    batch->segments = 0;
    for (int r = 0; r < feed->count; r++) {
        REQUIRE(filled + feed->rows[r]->length <= batch->length);
        append_row(batch, filled, feed->rows[r]);
        for (int32_t t = 0; t < feed->rows[r]->length; t++) pass->is_real[filled++] = t < feed->rows[r]->real_tokens;
    }
    REQUIRE(!feed->slots || filled == batch->length);
    for (int32_t t = filled; t < batch->length; t++) pass->is_real[t] = 0;
    pad_batch(batch, filled, pass->spec.shape.longest);
}

/* The scans leave a state only for a document with a slot. For statistics, one a row is enough. */
static const int32_t *slots_at_row_ends(const Pass *pass, const Feed *feed) {
    REQUIRE(feed->count <= pass->spec.shape.slots);
    for (int32_t d = 0; d < pass->row->segments; d++) pass->slots[d] = -1;
    int32_t first = 0;
    for (int r = 0; r < feed->count; r++) {
        const Row *row = feed->rows[r];
        int32_t last = row->segments - 1;
        while (last >= 0 && row->starts[last] >= row->real_tokens) last--;
        if (last >= 0) pass->slots[first + last] = r;
        first += row->segments;
    }
    return pass->slots;
}

/* Moves every segment's tokens and targets one place to the left, for the next depth. */
static void shift_row(Row *row) {
    for (int32_t segment = 0; segment < row->segments; segment++) {
        const int32_t end = row->starts[segment + 1];
        for (int32_t t = row->starts[segment]; t < end; t++) {
            const bool inside = t + 1 < end;
            row->input_ids[t] = inside ? row->input_ids[t + 1] : 0;
            row->labels[t] = inside ? row->labels[t + 1] : 0;
            row->loss_mask[t] = inside && row->loss_mask[t + 1];
        }
    }
}

static void feed_predictions(const Pass *pass, const Feed *feed) {
    Row *row = pass->row;
    const size_t bytes = (size_t)row->length * sizeof(int32_t);
    for (int depth = 0; depth < pass->prediction_count; depth++) {
        const Prediction *p = &pass->predictions[depth];
        if (depth > 0) shift_row(row);
        program_upload(pass->program, p->ids, row->input_ids, bytes);
        if (p->labels) program_upload(pass->program, p->labels, row->labels, bytes);
        if (!p->d_logprob) continue;
        for (int32_t t = 0; t < row->length; t++) pass->weights[t] = row->loss_mask[t] ? -feed->loss_scales[depth] : 0;
        program_upload(pass->program, p->d_logprob, pass->weights, (size_t)row->length * sizeof(float));
    }
}

bool pass_feed(Model *model, Pass *pass, const Feed *feed, Error *err) {
    const Program *program = pass->program;
    const int64_t tokens = pass->spec.shape.tokens;
    const Tensor *replayed = pass->batch->replayed;
    if (!program_load(pass->program, model->workspace, err)) return false;
    if (!pass->row) {
        pass->row = row_new(model->arena, (int32_t)tokens);
        if (replayed) row_keep_routes(model->arena, pass->row, width(replayed));
        pass->borders = arena_alloc(model->arena, borders_bytes(tokens));
        pass->is_real = ARENA_ARRAY(model->arena, int32_t, tokens);
        pass->slots = ARENA_ARRAY(model->arena, int32_t, tokens);
        pass->weights = ARENA_ARRAY(model->arena, float, tokens);
    }
    join_rows(pass, feed);
    const Row *row = pass->row;
    const int32_t *slots = pass->spec.shape.layer_statistics ? slots_at_row_ends(pass, feed) : feed->slots;
    borders_fill(pass->borders, tokens, row->starts, row->segments, feed->past, slots);

    const size_t bytes = (size_t)tokens * sizeof(int32_t);
    const DropoutClock clock = {.seed = model->seed, .first_token = (uint64_t)feed->first_token};
    program_upload(program, pass->batch->is_real, pass->is_real, bytes);
    program_upload(program, pass->batch->auxiliary_scale, &feed->auxiliary_scale, sizeof(float));
    program_upload(program, pass->batch->positions, row->positions, bytes);
    program_upload(program, pass->batch->borders, pass->borders, borders_bytes(tokens));
    program_upload(program, pass->batch->clock, &clock, sizeof clock);
    if (replayed) program_upload(program, replayed, row->routes, tensor_bytes(replayed));
    feed_predictions(pass, feed);
    return true;
}

bool pass_read_routes(const Model *model, const Pass *pass, int32_t *routes, int64_t tokens, Error *err) {
    const RouteShape shape = model->config->routes;
    const size_t choice_bytes = (size_t)shape.top_k * sizeof *routes;
    Arena *arena = arena_new();
    int32_t *by_layer = ARENA_ARRAY(arena, int32_t, tokens * route_width(shape));
    for (int64_t m = 0; m < shape.layers; m++) {
        program_download(pass->program, by_layer + m * tokens * shape.top_k, pass->batch->chosen[m],
                         (size_t)tokens * choice_bytes);
    }
    const bool ok = model->device->wait(model->device, err);
    for (int64_t t = 0; t < tokens; t++) {
        for (int64_t m = 0; m < shape.layers; m++) {
            memcpy(routes + (t * shape.layers + m) * shape.top_k, by_layer + (m * tokens + t) * shape.top_k,
                   choice_bytes);
        }
    }
    arena_free(arena);
    return ok;
}

void pass_download_logprobs(const Pass *pass, float *logprobs, int64_t tokens, int64_t stride) {
    for (int depth = 0; depth < pass->prediction_count; depth++) {
        program_download(pass->program, logprobs + depth * stride, pass->predictions[depth].logprob,
                         (size_t)tokens * sizeof(float));
    }
}
