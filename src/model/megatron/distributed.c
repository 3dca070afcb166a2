/* The tensors of the two formats that torch.distributed.checkpoint writes. */
#include "model/megatron/draft.h"

/* The weight's name in a key; NULL if the key is not a weight's. */
static const char *weight_in_key(const MegatronCheckpoint *checkpoint, const char *key) {
    static const char *const others[] = {"optimizer", "chained_", "rng_state", "rerun_state"};
    if (checkpoint->format == MEGATRON_DTENSOR && !text_starts_with(key, "model.")) return NULL;
    for (size_t i = 0; i < COUNT(others); i++) {
        if (text_starts_with(key, others[i])) return NULL;
    }
    return is_weight_name(key) ? name_without(name_without(key, "model."), WRAPPER_PREFIX) : NULL;
}

/* [chained_N.]optimizer.state.KIND.NAME, or under MEGATRON_DTENSOR optimizer[.N].state.NAME.KIND */
static const char *state_in_key(const MegatronCheckpoint *checkpoint, const char *key, const char *kind) {
    const char *state = strstr(key, ".state.");
    if (!state || !(text_starts_with(key, "optimizer.") || text_starts_with(key, "chained_"))) return NULL;
    const char *rest = name_without(state + strlen(".state."), WRAPPER_PREFIX), *last = strrchr(rest, '.');
    if (checkpoint->format == MEGATRON_DTENSOR) {
        return last && strcmp(last + 1, kind) == 0 ? arena_strndup(checkpoint->arena, rest, (size_t)(last - rest))
                                                   : NULL;
    }
    return text_starts_with(rest, kind) && rest[strlen(kind)] == '.' ? rest + strlen(kind) + 1 : NULL;
}

/* A gated projection may be two tensors: NAME_w has the gate's rows, and NAME_v the rest. */
static void join_halves(Arena *arena, Drafts *drafts) {
    Drafts joined = {0};
    for (int64_t i = 0; i < drafts->count; i++) {
        Draft draft = drafts->items[i];
        const char *name = draft.tensor.name;
        const bool is_gate = text_ends_with(name, "_w"), is_half = is_gate || text_ends_with(name, "_v");
        const char *stem = arena_strndup(arena, name, strlen(name) - (is_half ? 2 : 0));
        const Draft *other =
            is_half ? drafts_find(drafts, arena_printf(arena, "%s_%c", stem, is_gate ? 'v' : 'w')) : NULL;
        const bool paired = other && strcmp(other->tensor.type, draft.tensor.type) == 0 &&
                            other->tensor.rank == draft.tensor.rank && draft.tensor.shape[0] <= INT32_MAX &&
                            memcmp(other->tensor.shape, draft.tensor.shape, sizeof draft.tensor.shape) == 0;
        if (paired && !is_gate) continue;
        for (int64_t b = 0; paired && b < other->blocks.count; b++) {
            StoredBlock block = other->blocks.items[b];
            block.offsets[0] = min_i64(block.offsets[0], INT32_MAX) + draft.tensor.shape[0];
            LIST_PUSH(arena, draft.blocks, block);
        }
        if (paired) {
            draft.tensor.name = stem;
            draft.tensor.shape[0] *= 2;
        }
        LIST_PUSH(arena, joined, draft);
    }
    *drafts = joined;
    drafts_sort(drafts);
}

/* Megatron-FSDP puts the tensor-parallel ranks' shards of a mixer's fused projections end to end. */
static int64_t rank_parts(const MegatronCheckpoint *checkpoint, const char *name) {
    int64_t by_fsdp = 0, ranks = 1;
    pickle_int(pickle_get(checkpoint->args, "use_megatron_fsdp"), &by_fsdp);
    pickle_int(pickle_get(checkpoint->args, "tensor_model_parallel_size"), &ranks);
    const bool fused = strstr(name, ".in_proj.") || strstr(name, ".conv1d");
    return checkpoint->format == MEGATRON_DTENSOR && by_fsdp && fused ? ranks : 1;
}

/* The weights, or with a `kind` the optimiser's tensors of that kind. */
static bool collect(const MegatronCheckpoint *checkpoint, const char *kind, Drafts *drafts, Error *err) {
    for (int64_t i = 0; i < checkpoint->items->items.count; i++) {
        const DistItem *item = &checkpoint->items->items.items[i];
        if (!item->tensor.type) continue;
        Draft draft = {item->tensor};
        const char *key = item->tensor.name;
        draft.tensor.name = kind ? state_in_key(checkpoint, key, kind) : weight_in_key(checkpoint, key);
        if (!draft.tensor.name) continue;
        if (!torch_dist_blocks(checkpoint->items, item, &draft.blocks, err)) return false;
        draft.parts = rank_parts(checkpoint, draft.tensor.name);
        LIST_PUSH(checkpoint->arena, *drafts, draft);
    }
    drafts_sort(drafts);
    join_halves(checkpoint->arena, drafts);
    return true;
}

bool distributed_weights(const MegatronCheckpoint *checkpoint, Drafts *drafts, Error *err) {
    return collect(checkpoint, NULL, drafts, err);
}

/* Cuts a run of the elements of one cell, whose shape is `cell`, into boxes. */
static void unflatten_run(Arena *arena, const StoredBlock *run, int rank, const int64_t *cell, size_t width,
                          BlockList *boxes) {
    StoredBlock box = {.data = run->data};
    for (int axis = rank - 1; axis >= 0; axis--) {
        box.strides[axis] = axis == rank - 1 ? 1 : box.strides[axis + 1] * cell[axis + 1];
    }
    for (int64_t next = run->offsets[rank], left = run->sizes[rank]; left > 0;) {
        int cut = 0; /* the first axis along which whole slices can be taken */
        while (cut < rank - 1 && (next % box.strides[cut] != 0 || left < box.strides[cut])) cut++;
        for (int axis = 0; axis < rank; axis++) {
            const int64_t index = next / box.strides[axis] % cell[axis];
            box.offsets[axis] = run->offsets[axis] * cell[axis] + index;
            box.sizes[axis] = axis < cut ? 1 : min_i64(cell[axis] - index, left / box.strides[axis]);
        }
        LIST_PUSH(arena, *boxes, box);
        const int64_t taken = box.sizes[cut] * box.strides[cut];
        box.data += (size_t)taken * width;
        next += taken;
        left -= taken;
    }
}

/* Before Megatron-Core 0.14 the distributed optimiser cut a weight into a grid of equal cells, and stored its state
 * as [the grid's axes..., a cell's elements]. A draft that is not of that form stays as it is. */
static void unflatten(Arena *arena, Draft *draft, const StoredTensor *weight) {
    const int rank = weight->rank;
    const int64_t *grid = draft->tensor.shape;
    if (rank == 0 || draft->tensor.rank != rank + 1 || stored_count(weight) == 0) return;
    int64_t cell[MAX_STORED_RANK] = {0}, elements = 1;
    for (int axis = 0; axis < rank; axis++) {
        if (grid[axis] == 0 || weight->shape[axis] % grid[axis] != 0) return;
        cell[axis] = weight->shape[axis] / grid[axis];
        elements *= cell[axis];
    }
    if (elements != grid[rank]) return;
    BlockList boxes = {0};
    for (int64_t b = 0; b < draft->blocks.count; b++) {
        const StoredBlock *run = &draft->blocks.items[b];
        if (run->strides[rank] != 1 || run->sizes[rank] > elements - run->offsets[rank]) return;
        for (int axis = 0; axis < rank; axis++) {
            if (run->sizes[axis] != 1 || run->offsets[axis] >= grid[axis]) return;
        }
        unflatten_run(arena, run, rank, cell, stored_element_bytes(draft->tensor.type), &boxes);
    }
    draft->blocks = boxes;
    draft->tensor.rank = rank;
    memcpy(draft->tensor.shape, weight->shape, sizeof weight->shape);
}

bool megatron_optimiser_tensors(const MegatronCheckpoint *checkpoint, const char *kind, TensorSet *set, Error *err) {
    Drafts drafts = {0};
    if (checkpoint->items && !collect(checkpoint, kind, &drafts, err)) return false;
    for (int64_t i = 0; i < drafts.count; i++) {
        const StoredTensor *weight = tensor_set_find(&checkpoint->weights, drafts.items[i].tensor.name);
        if (weight) unflatten(checkpoint->arena, &drafts.items[i], weight);
    }
    return drafts_finish(checkpoint, &drafts, set, err);
}
