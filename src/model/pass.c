#include "model/pass.h"

#include "graph/adjoint.h"
#include "graph/ops/collective.h"
#include "graph/ops/head.h"
#include "graph/ops/linear.h"
#include "graph/ops/sampling.h"

static Tensor *input_by_token(Scope *s, const Pass *pass, DType dtype) {
    return pinned(new_array(s, 1, pass->batch->whole->shape.tokens, dtype));
}

static Tensor *result_by_token(Scope *s, const Pass *pass, Tensor *own) {
    return pinned(gather_over(s, pass->batch->context, own));
}

static void add_drawing(Scope *s, const BatchShape *shape, Stack stack, Drawing *drawing) {
    const bool prefill = shape->caching == CACHE_PREFILL;
    const int64_t rows = min_i64(shape->tokens, shape->slots);
    drawing->last_tokens = pinned(new_array(s, 1, rows, DTYPE_I32));
    drawing->draws = pinned(new_array(s, prefill ? shape->slots : rows, sizeof(Draw), DTYPE_U8));
    Tensor *logits = linear_logits(s, embed(s, stack.hidden, drawing->last_tokens), stack.head, NULL);
    logits = sum_everywhere(s, among_columns(s, logits, stack.head->param->spec.shape[0]));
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
    Tensor *labels = batch_columns(s, pass->batch, p->labels);
    Tensor *d_logprob = p->d_logprob ? batch_columns(s, pass->batch, p->d_logprob) : NULL;
    if (kind == PASS_CROSS_ENTROPY) {
        p->logprob = result_by_token(s, pass, cross_entropy(s, stack.hidden, stack.head, labels, d_logprob));
        return;
    }
    const bool tempered = p == pass->predictions && pass->spec.temperature > 0;
    const TokenScores scores =
        token_scores(s, stack.hidden, stack.head, labels, tempered ? 1 / pass->spec.temperature : 1);
    p->logprob = result_by_token(s, pass, scores.logprob);
    p->entropy = result_by_token(s, pass, scores.entropy);
    if (kind == PASS_GRADIENT) {
        p->d_entropy = input_by_token(s, pass, DTYPE_F32);
        add_gradient(s, scores.logprob, d_logprob);
        add_gradient(s, scores.entropy, batch_columns(s, pass->batch, p->d_entropy));
    }
}

static Segment segment_of(const Model *model, const Group *stages, Pass *pass) {
    const Segments *all = &model->segments;
    if (stages->size == 1) return (Segment){0, model->config->layer_count, true, true};
    const int i = pass->spec.chunk * stages->size + stages->rank;
    return (Segment){all->starts[i], all->starts[i + 1], i == 0, i == all->count - 1, &pass->border};
}

static void build_pass(Scope *s, const Model *model, Pass *pass) {
    const Group *stages = mesh_group(s->graph->params->mesh, AXIS_PIPELINE);
    const Segment segment = segment_of(model, stages, pass);
    const bool one_at_a_time = stages->size == 1 || (segment.finishes && model->segments.count == stages->size);
    s->graph->has_slots = s->graph->differentiable && !one_at_a_time;
    Stack stack = stack_build(s, model->config, &model->recompute, pass->batch, segment);
    if (!segment.finishes) {
        pass->predictions[pass->prediction_count++].ids = pass->batch->whole->ids;
        return;
    }
    add_prediction(s, pass, pass->spec.kind, stack, pass->batch->whole->ids);
    for (int depth = 1; depth <= model->config->mtp.depths && pass->spec.mtp != MTP_UNUSED; depth++) {
        Tensor *ids = input_by_token(s, pass, DTYPE_I32);
        stack = stack_build_depth(s, model->config, &model->recompute, pass->batch, depth, stack,
                                  batch_columns(s, pass->batch, ids));
        add_prediction(s, pass, pass->spec.mtp == MTP_TRAINED ? PASS_CROSS_ENTROPY : PASS_SCORE, stack, ids);
    }
}

static bool same_spec(const PassSpec *a, const PassSpec *b) {
    const BatchShape *x = &a->shape, *y = &b->shape;
    return a->kind == b->kind && a->chunk == b->chunk && a->mtp == b->mtp && a->temperature == b->temperature &&
           x->tokens == y->tokens && x->longest == y->longest && x->caching == y->caching &&
           x->max_positions == y->max_positions && x->slots == y->slots && x->training == y->training &&
           x->layer_statistics == y->layer_statistics && x->max_logits == y->max_logits &&
           x->without_dropout == y->without_dropout && a->without_adapters == b->without_adapters;
}

static const Batch *routed_batch(Scope *s, const BatchShape *shape, RouteShape routes, bool replays) {
    Batch *batch = batch_for_rank(s, shape);
    batch->chosen = ARENA_ARRAY(s->graph->arena, Tensor *, routes.layers);
    if (replays) batch->replayed = pinned(new_array(s, batch->shape.tokens, route_width(routes), DTYPE_I32));
    return batch;
}

static bool is_differentiable(PassKind kind) {
    return kind == PASS_CROSS_ENTROPY || kind == PASS_GRADIENT;
}

Flops model_flops(const Model *model, const PassSpec *spec) {
    Arena *arena = arena_new();
    ParamStore *params = params_new(arena, model->device, model->params->precision);
    Scope *s = scope_root(graph_new(arena, params, buffers_new(arena, model->device), is_differentiable(spec->kind)));
    Pass pass = {.spec = *spec, .batch = routed_batch(s, &spec->shape, model->config->routes, false)};
    build_pass(s, model, &pass);
    s->graph->forward_nodes = s->graph->nodes.count;
    const Flops flops = graph_flops(s->graph);
    arena_free(arena);
    return flops;
}

Pass *model_pass(Model *model, const PassSpec *spec) {
    const bool replays = model->replays_routes && spec->shape.caching == CACHE_NONE;
    for (int64_t i = 0; i < model->passes.count; i++) {
        Pass *known = model->passes.items[i];
        if (same_spec(&known->spec, spec) && (known->batch->replayed != NULL) == replays) return known;
    }
    Arena *arena = model->arena;
    Scope *s = scope_root(graph_new(arena, model->params, model->buffers, is_differentiable(spec->kind)));
    s->graph->rows_apart = spec->kind == PASS_SAMPLE;
    s->graph->without_adapters = spec->without_adapters;
    Pass *pass = ARENA_NEW(arena, Pass);
    *pass = (Pass){.spec = *spec, .batch = routed_batch(s, &spec->shape, model->config->routes, replays)};
    build_pass(s, model, pass);
    pass->program = program_compile(s->graph);
    pass->flops = model->mesh->connected ? model_flops(model, spec) : graph_flops(s->graph);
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
