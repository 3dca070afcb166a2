#include "formats/blocks.h"

#include <stdlib.h>

/* A block's first and last element, counted through the whole tensor. */
typedef struct Span {
    int64_t first, last;
    int64_t reach; /* the largest `last` of this and all earlier spans */
    const StoredBlock *block;
} Span;

struct StoredBlocks {
    LIST(Span) spans; /* by `first` */
};

static int compare_spans(const void *a, const void *b) {
    const int64_t first = ((const Span *)a)->first, second = ((const Span *)b)->first;
    return (first > second) - (first < second);
}

static bool overlap(const StoredBlock *a, const StoredBlock *b, int rank) {
    for (int axis = 0; axis < rank; axis++) {
        const int64_t end = min_i64(a->offsets[axis] + a->sizes[axis], b->offsets[axis] + b->sizes[axis]);
        if (max_i64(a->offsets[axis], b->offsets[axis]) >= end) return false;
    }
    return true;
}

/* Returns the block's count of elements; -1 if it is not inside the tensor. */
static int64_t measure(const StoredTensor *tensor, const StoredBlock *block, Span *span) {
    int64_t count = 1;
    *span = (Span){.block = block};
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (block->sizes[axis] == 0) return 0;
    }
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (block->sizes[axis] > tensor->shape[axis] - block->offsets[axis]) return -1;
        count *= block->sizes[axis];
        span->first = span->first * tensor->shape[axis] + block->offsets[axis];
        span->last = span->last * tensor->shape[axis] + block->offsets[axis] + block->sizes[axis] - 1;
    }
    return count;
}

static bool check_apart(StoredBlocks *own, int rank) {
    for (int64_t i = 0; i < own->spans.count; i++) {
        Span *span = &own->spans.items[i];
        span->reach = i > 0 ? max_i64(span[-1].reach, span->last) : span->last;
        for (int64_t j = i + 1; j < own->spans.count && own->spans.items[j].first <= span->last; j++) {
            if (overlap(span->block, own->spans.items[j].block, rank)) return false;
        }
    }
    return true;
}

bool stored_attach_blocks(Arena *arena, StoredTensor *tensor, BlockList blocks, Error *err) {
    const char *shape = stored_shape_text(arena, tensor);
    int64_t whole = sizeof(double), covered = 0;
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (__builtin_mul_overflow(whole, max_i64(1, tensor->shape[axis]), &whole))
            return user_error(err, "%s has the shape %s, which is too large.", tensor->name, shape);
    }
    whole = stored_count(tensor);
    StoredBlocks *own = ARENA_NEW(arena, StoredBlocks);
    for (int64_t i = 0; i < blocks.count && covered <= whole; i++) {
        Span span;
        const int64_t count = measure(tensor, &blocks.items[i], &span);
        if (count < 0) return user_error(err, "%s has a piece outside its shape, %s.", tensor->name, shape);
        if (count > 0) LIST_PUSH(arena, own->spans, span);
        covered += count;
    }
    if (own->spans.count > 1) qsort(own->spans.items, (size_t)own->spans.count, sizeof(Span), compare_spans);
    if (covered > whole || !check_apart(own, tensor->rank)) {
        return user_error(err, "%s has pieces that overlap.", tensor->name);
    }
    if (covered < whole) {
        return user_error(err, "%s has the shape %s, but its pieces hold only %lld of those %lld elements.",
                          tensor->name, shape, (long long)covered, (long long)whole);
    }
    tensor->blocks = own;
    return true;
}

StoredBlock block_slice(StoredBlock block, const char *type, int axis, int64_t first, int64_t count) {
    block.data += first * block.strides[axis] * (int64_t)stored_element_bytes(type);
    block.offsets[axis] += first;
    block.sizes[axis] = count;
    return block;
}

/* A wanted run of a tensor's elements, and one block that may hold some of it. */
typedef struct Gather {
    const StoredBlock *block;
    DType dtype;
    int rank;
    int64_t steps[MAX_STORED_RANK]; /* the whole tensor's strides */
    int64_t first, last;
    float *values;
} Gather;

/* The indices before `axis` are fixed: they lead to element `base` of the tensor, and to `data` in the block. */
static void gather_axis(const Gather *g, int axis, int64_t base, const char *data) {
    if (axis == g->rank) {
        floats_from(g->values + (base - g->first), data, g->dtype, 1);
        return;
    }
    const int64_t step = g->steps[axis], offset = g->block->offsets[axis];
    const int64_t low = max_i64(offset, max_i64(0, g->first - base) / step);
    const int64_t high = min_i64(offset + g->block->sizes[axis] - 1, (g->last - base) / step);
    const int64_t stride = g->block->strides[axis] * (int64_t)dtype_size(g->dtype);
    if (axis == g->rank - 1 && g->block->strides[axis] == 1 && low <= high) {
        floats_from(g->values + (base + low - g->first), data + (low - offset) * stride, g->dtype, high - low + 1);
        return;
    }
    for (int64_t i = low; i <= high; i++) gather_axis(g, axis + 1, base + i * step, data + (i - offset) * stride);
}

void blocks_floats(const StoredTensor *tensor, int64_t first, int64_t count, float *values) {
    Gather g = {.rank = tensor->rank, .first = first, .last = first + count - 1};
    g.values = values;
    REQUIRE(stored_dtype(tensor->type, &g.dtype));
    for (int axis = g.rank - 1; axis >= 0; axis--) {
        g.steps[axis] = axis == g.rank - 1 ? 1 : g.steps[axis + 1] * tensor->shape[axis + 1];
    }
    const Span *spans = tensor->blocks->spans.items;
    const int64_t total = count > 0 ? tensor->blocks->spans.count : 0;
    int64_t low = 0;
    for (int64_t high = total; low < high;) {
        const int64_t middle = low + (high - low) / 2;
        if (spans[middle].reach < first) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    for (int64_t i = low; i < total && spans[i].first <= g.last; i++) {
        g.block = spans[i].block;
        gather_axis(&g, 0, 0, g.block->data);
    }
}
