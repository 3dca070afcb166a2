#include "graph/ops/batch.h"

#include <math.h>

#include "base/random.h"

static Batch *with_borders_and_clock(Scope *s, const BatchShape *shape) {
    Batch *batch = ARENA_NEW(s->graph->arena, Batch);
    batch->shape = *shape;
    batch->borders = pinned(new_array(s, 1, (int64_t)borders_bytes(shape->tokens), DTYPE_U8));
    batch->clock = pinned(new_array(s, 1, sizeof(DropoutClock), DTYPE_U8));
    return batch;
}

/* Training rows are `longest` tokens each; a batch of any other form is one row. */
static int64_t row_tokens(const BatchShape *shape) {
    return shape->tokens % shape->longest == 0 ? shape->longest : shape->tokens;
}

Batch *batch_new(Scope *s, const BatchShape *shape) {
    Batch *batch = with_borders_and_clock(s, shape);
    batch->whole = batch;
    batch->row_tokens = row_tokens(shape);
    batch->ids = pinned(new_array(s, 1, shape->tokens, DTYPE_I32));
    batch->positions = pinned(new_array(s, 1, shape->tokens, DTYPE_I32));
    batch->is_real = pinned(new_array(s, 1, shape->tokens, DTYPE_I32));
    batch->auxiliary_scale = pinned(new_array(s, 1, 1, DTYPE_F32));
    return batch;
}

static Batch *new_part(Scope *s, Batch *whole, int64_t first, int64_t count, BorderForm form) {
    BatchShape shape = whole->shape;
    shape.tokens = count;
    shape.longest = min_i64(shape.longest, count);
    Batch *part = with_borders_and_clock(s, &shape);
    part->whole = whole;
    part->first = first;
    part->form = form;
    part->ids = batch_columns(s, part, whole->ids);
    part->positions = batch_columns(s, part, whole->positions);
    part->is_real = batch_columns(s, part, whole->is_real);
    part->auxiliary_scale = whole->auxiliary_scale;
    LIST_PUSH(s->graph->arena, whole->parts, part);
    return part;
}

Batch *batch_for_rank(Scope *s, const BatchShape *shape) {
    if (shape->caching != CACHE_NONE) return batch_new(s, shape);
    Mesh *mesh = s->graph->params->mesh;
    Group *context = mesh_group(mesh, AXIS_CONTEXT);
    const int64_t each =
        round_up(ceil_div(shape->tokens, context->size), mesh->layout.sequence ? mesh->layout.tensor : 1);
    BatchShape padded = *shape;
    padded.tokens = each * context->size;
    Batch *whole = batch_new(s, &padded);
    whole->row_tokens = row_tokens(shape);
    if (context->size == 1) return whole;
    Batch *own = new_part(s, whole, context->rank * each, each, (BorderForm){0});
    own->context = context;
    return own;
}

const Batch *batch_part(Scope *s, const Batch *batch, int64_t first, int64_t count, BorderForm form) {
    for (int64_t i = 0; i < batch->whole->parts.count; i++) {
        const Batch *known = batch->whole->parts.items[i];
        const bool same_form = known->form.relayed == form.relayed && known->form.tallied == form.tallied;
        if (known->first == first && known->shape.tokens == count && same_form) return known;
    }
    return new_part(s, batch->whole, first, count, form);
}

Tensor *batch_columns(Scope *s, const Batch *batch, Tensor *of_whole) {
    return batch->shape.tokens == width(of_whole) ? of_whole : columns(s, of_whole, batch->first, batch->shape.tokens);
}

void reads_borders(Node *node, Borders *field, const Batch *batch) {
    *field = (Borders){.tokens = batch->shape.tokens, .longest = batch->shape.longest};
    reads(node, *field, batch->borders);
}

void reads_dropout(Node *node, DropoutSite *field, float rate, const Batch *batch) {
    if (rate == 0 || !batch->shape.training || batch->shape.without_dropout) return;
    const Scope *s = node->scope;
    *field = (DropoutSite){.rate = rate, .salt = random_key((uint64_t)s->repetition, scope_name(s, node->op->name))};
    reads(node, field->clock, batch->clock);
}

Tensor *cache_tensor(Scope *s, const char *name, const Batch *batch, int64_t rows, int64_t cols, DType dtype) {
    if (batch->shape.caching == CACHE_NONE) return NULL;
    Tensor *cache = buffer_tensor(s, name, batch->shape.slots * rows, cols, dtype);
    cache->buffer->is_cache = true;
    return cache;
}

Tensor *statistic(Scope *s, const char *name, int64_t count, DType dtype, const Batch *batch) {
    if (!batch->shape.training) return NULL;
    Tensor *x = buffer_tensor(s, name, 1, count, dtype);
    if (!x->buffer->statistic) x->buffer->statistic = arena_alloc(s->graph->buffers->arena, x->buffer->bytes);
    return x;
}

Tensor *maximum_statistic(Scope *s, const char *name, int64_t count, const Batch *batch) {
    Tensor *x = statistic(s, name, count, DTYPE_F32, batch);
    if (!x || x->buffer->restart) return x;
    float *lowest = ARENA_ARRAY(s->graph->buffers->arena, float, count);
    for (int64_t i = 0; i < count; i++) lowest[i] = -INFINITY;
    x->buffer->restart = lowest;
    return x;
}
