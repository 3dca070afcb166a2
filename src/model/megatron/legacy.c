/* --ckpt-format torch: a file for each rank, mp_rank_TT[_PPP][_EEE]/model_optim_rng.pt, with that rank's own shards.
 * Its layers and experts are numbered from 0. */
#include <stdlib.h>

#include "model/megatron/draft.h"

enum { TENSOR, PIPELINE, EXPERT, AXES };
enum { MAX_RANKS = 1 << 16, MAX_DIGITS = 6 };

static const char *const stacks[] = {DECODER_PREFIX, MTP_PREFIX};

typedef struct RankFile {
    const char *path;
    TorchArchive archive;
    int64_t place[AXES];
} RankFile;

typedef struct Reader {
    MegatronCheckpoint *checkpoint;
    LIST(RankFile) files;
    int64_t sizes[AXES], local_experts;
    int64_t first_layers[COUNT(stacks)], next_layers[COUNT(stacks)]; /* of this pipeline stage, and of the next */
    Json *numbers;                                                   /* a name -> its place in `drafts` */
    Drafts *drafts;
} Reader;

static bool read_layout(Reader *r, const TorchArchive *first, Error *err) {
    static const char *const names[] = {"tensor_model_parallel_size", "pipeline_model_parallel_size",
                                        "expert_model_parallel_size"};
    MegatronCheckpoint *checkpoint = r->checkpoint;
    checkpoint->common = *first;
    checkpoint->args = pickle_get(first->root, "args");
    if (!pickle_entries(checkpoint->args)) {
        return user_error(err, "its args are %s, so the layout of its shards is unknown.",
                          pickle_describe(checkpoint->args));
    }
    for (int axis = 0; axis < AXES; axis++) {
        r->sizes[axis] = 1;
        pickle_int(pickle_get(checkpoint->args, names[axis]), &r->sizes[axis]);
        if (r->sizes[axis] < 1 || r->sizes[axis] > MAX_RANKS)
            return user_error(err, "its %s is %lld.", names[axis], (long long)r->sizes[axis]);
    }
    pickle_int(pickle_get(checkpoint->args, "num_experts"), &r->local_experts);
    r->local_experts = max_i64(0, min_i64(r->local_experts, INT32_MAX)) / r->sizes[EXPERT];
    return true;
}

/* The name has the tensor-parallel rank, and then those of the axes whose size is above 1. */
static bool read_place(const Reader *r, const char *name, RankFile *file, Error *err) {
    char *next = (char *)name + strlen("mp_rank");
    bool ok = true;
    for (int axis = 0; axis < AXES && ok; axis++) {
        if (axis != TENSOR && r->sizes[axis] == 1) continue;
        ok = next[0] == '_' && strspn(next + 1, "0123456789") > 0;
        if (ok) file->place[axis] = strtoll(next + 1, &next, 10);
        ok = ok && file->place[axis] < r->sizes[axis];
    }
    if (ok && *next == '\0') return true;
    return user_error(err, "its name is not that of a rank under TP %lld, PP %lld and EP %lld.",
                      (long long)r->sizes[TENSOR], (long long)r->sizes[PIPELINE], (long long)r->sizes[EXPERT]);
}

static bool check_complete(const Reader *r, Error *err) {
    static const char *const titles[] = {"tensor", "pipeline", "expert"};
    for (int axis = 0; axis < AXES; axis++) {
        bool *present = ARENA_ARRAY(r->checkpoint->arena, bool, r->sizes[axis]);
        for (int64_t i = 0; i < r->files.count; i++) present[r->files.items[i].place[axis]] = true;
        for (int64_t rank = 0; rank < r->sizes[axis]; rank++) {
            if (present[rank]) continue;
            return user_error(err, "%s has no mp_rank_ folder of %s-parallel rank %lld of %lld.\nCopy all of them.",
                              r->checkpoint->path, titles[axis], (long long)rank, (long long)r->sizes[axis]);
        }
    }
    return true;
}

static bool read_files(Reader *r, Error *err) {
    Arena *arena = r->checkpoint->arena;
    StringList names;
    if (!directory_list(arena, r->checkpoint->path, &names, err)) return false;
    for (int64_t i = 0; i < names.count; i++) {
        if (!text_starts_with(names.items[i], "mp_rank_")) continue;
        RankFile file = {arena_printf(arena, "%s/%s/model_optim_rng.pt", r->checkpoint->path, names.items[i])};
        if (!torch_read_file(arena, file.path, &file.archive, err)) return false;
        if ((r->files.count == 0 && !read_layout(r, &file.archive, err)) || !read_place(r, names.items[i], &file, err))
            return error_context(err, "%s", file.path);
        LIST_PUSH(arena, r->files, file);
    }
    return check_complete(r, err);
}

/* Adds `offset` to the number that follows `marker`, if `name` has one, and says what it became. */
static const char *renumbered(Arena *arena, const char *name, const char *marker, int64_t offset, int64_t *number) {
    const char *found = strstr(name, marker), *digits = found ? found + strlen(marker) : "";
    const size_t length = strspn(digits, "0123456789");
    if (length == 0 || length > MAX_DIGITS) return name;
    *number = strtoll(digits, NULL, 10) + offset;
    return arena_printf(arena, "%.*s%lld%s", (int)(digits - name), name, (long long)*number, digits + length);
}

static const char *global_name(Reader *r, const RankFile *file, const char *name) {
    static const char *const expert_markers[] = {".local_experts.", ".experts.linear_fc1.weight",
                                                 ".experts.linear_fc1.bias", ".experts.linear_fc2.weight",
                                                 ".experts.linear_fc2.bias"};
    Arena *arena = r->checkpoint->arena;
    name = name_without(name, WRAPPER_PREFIX);
    for (size_t i = 0; i < COUNT(stacks); i++) {
        int64_t layer = -1;
        name = renumbered(arena, name, stacks[i], r->first_layers[i], &layer);
        r->next_layers[i] = max_i64(r->next_layers[i], layer + 1);
    }
    for (size_t i = 0; i < COUNT(expert_markers); i++) {
        int64_t expert;
        name = renumbered(arena, name, expert_markers[i], file->place[EXPERT] * r->local_experts, &expert);
    }
    return name;
}

/* A draft's blocks are indexed by tensor-parallel rank. Of ranks that hold copies, the first counts. */
static bool add_shard(Reader *r, const RankFile *file, const char *name, const TorchTensor *shard, Error *err) {
    Arena *arena = r->checkpoint->arena;
    StoredTensor local = {.name = name, .type = shard->type, .rank = shard->rank, .file = file->path};
    memcpy(local.shape, shard->block.sizes, sizeof local.shape);
    int64_t number = r->drafts->count;
    if (!json_as_int(json_get(r->numbers, name), &number)) {
        json_set_int(r->numbers, name, number);
        LIST_PUSH(arena, *r->drafts, (Draft){local});
    }
    Draft *draft = &r->drafts->items[number];
    if (strcmp(draft->tensor.type, local.type) != 0 || draft->tensor.rank != local.rank ||
        memcmp(draft->tensor.shape, local.shape, sizeof local.shape) != 0) {
        return user_error(err, "it is %s in %s, but %s in %s in %s.", stored_shape_text(arena, &local), local.type,
                          stored_shape_text(arena, &draft->tensor), draft->tensor.type, draft->tensor.file);
    }
    while (draft->blocks.count <= file->place[TENSOR]) LIST_PUSH(arena, draft->blocks, (StoredBlock){0});
    StoredBlock *block = &draft->blocks.items[file->place[TENSOR]];
    if (!block->data) *block = shard->block;
    return true;
}

static bool read_model(Reader *r, const RankFile *file, const Pickle *value, Error *err) {
    const Pickle *model = pickle_entries(value);
    if (!model) return user_error(err, "its model is %s, which braid does not act on.", pickle_describe(value));
    if (pickle_get(model, "language_model")) {
        return user_error(err, "it holds a model from before Megatron-Core (--use-legacy-models).\n"
                               "Convert it to a core model with Megatron's tools/checkpoint/convert.py.");
    }
    for (int64_t i = 0; i + 1 < model->items.count; i += 2) {
        const char *key = pickle_text(model->items.items[i]);
        const Pickle *entry = model->items.items[i + 1];
        if (!key || !is_weight_name(key) || entry->kind == PICKLE_NONE) continue;
        TorchTensor shard;
        if (!torch_tensor(&file->archive, entry, &shard, err) ||
            !add_shard(r, file, global_name(r, file, key), &shard, err))
            return error_context(err, "%s", key);
    }
    return true;
}

/* One run of layers of each pipeline rank in turn. */
static bool read_stages(Reader *r, const char *key, Error *err) {
    for (int64_t stage = 0; stage < r->sizes[PIPELINE]; stage++) {
        for (int64_t i = 0; i < r->files.count; i++) {
            const RankFile *file = &r->files.items[i];
            if (file->place[PIPELINE] == stage && !read_model(r, file, pickle_get(file->archive.root, key), err))
                return error_context(err, "%s", file->path);
        }
        memcpy(r->first_layers, r->next_layers, sizeof r->first_layers);
    }
    return true;
}

bool legacy_read(MegatronCheckpoint *checkpoint, Drafts *drafts, Error *err) {
    Reader r = {checkpoint, .numbers = json_owned(checkpoint->arena, json_object_new_object()), .drafts = drafts};
    if (!read_files(&r, err)) return false;
    const bool interleaved = pickle_get(checkpoint->common.root, "model0");
    if (!interleaved && !read_stages(&r, "model", err)) return false;
    for (int run = 0; interleaved; run++) {
        const char *key = arena_printf(checkpoint->arena, "model%d", run);
        if (!pickle_get(checkpoint->common.root, key)) break;
        if (!read_stages(&r, key, err)) return false;
    }
    drafts_sort(drafts);
    return true;
}

/* The one axis on which a shard is a whole fraction of the tensor, or -1. */
static int split_axis(const StoredTensor *shard, const StoredTensor *whole) {
    int found = -1;
    for (int axis = 0; axis < whole->rank && shard->rank == whole->rank; axis++) {
        if (shard->shape[axis] == whole->shape[axis]) continue;
        if (found >= 0 || shard->shape[axis] == 0 || whole->shape[axis] % shard->shape[axis] != 0) return -1;
        found = axis;
    }
    return found;
}

/* The shapes tell how a tensor was split, which spares a table of every module under every spec. Experts may be split
 * among fewer ranks than the rest, and then the ranks take the parts in turn. */
static void place_shards(Arena *arena, Draft *draft, const StoredTensor *whole) {
    const int axis = whole ? split_axis(&draft->tensor, whole) : -1;
    const int64_t parts = axis < 0 ? 1 : whole->shape[axis] / draft->tensor.shape[axis];
    BlockList placed = {0};
    for (int64_t part = 0; part < min_i64(parts, draft->blocks.count); part++) {
        int64_t rank = part;
        while (rank < draft->blocks.count && !draft->blocks.items[rank].data) rank += parts;
        if (rank >= draft->blocks.count) continue;
        StoredBlock block = draft->blocks.items[rank];
        if (axis >= 0) block.offsets[axis] = part * block.sizes[axis];
        LIST_PUSH(arena, placed, block);
    }
    draft->blocks = placed;
    if (axis >= 0) draft->tensor.shape[axis] = whole->shape[axis];
    if (axis == 0) draft->parts = parts;
}

bool legacy_join(const MegatronCheckpoint *checkpoint, Drafts *drafts, Error *err) {
    WeightMap map;
    if (!drafts_map(checkpoint, drafts, &map, err)) return false;
    const TensorSet wanted = map_tensors(checkpoint->arena, &map);
    for (int64_t i = 0; i < drafts->count; i++) {
        place_shards(checkpoint->arena, &drafts->items[i], tensor_set_find(&wanted, drafts->items[i].tensor.name));
    }
    return true;
}
