#include "model/megatron/saved.h"

#include "model/megatron/arguments.h"
#include "model/megatron/draft.h"
#include "model/spellings.h"

MegatronFormat megatron_format(Arena *arena, const char *path) {
    if (path_exists(path_join(arena, path, "config.json"))) return MEGATRON_NONE;
    if (path_exists(path_join(arena, path, "metadata.json"))) return MEGATRON_TORCH_DIST;
    if (path_exists(path_join(arena, path, ".metadata"))) return MEGATRON_DTENSOR;
    StringList names = {0};
    Error unreadable;
    if (!directory_list(arena, path, &names, &unreadable)) return MEGATRON_NONE;
    for (int64_t i = 0; i < names.count; i++) {
        if (text_starts_with(names.items[i], "mp_rank_")) return MEGATRON_LEGACY;
    }
    return MEGATRON_NONE;
}

static bool check_backend(Arena *arena, const char *path, Error *err) {
    const Json *metadata = json_read_object(arena, path_join(arena, path, "metadata.json"), err);
    if (!metadata) return false;
    const char *backend = json_get_string(metadata, "sharded_backend");
    if (backend && strcmp(backend, "torch_dist") != 0) {
        return user_error(err, "%s is in the %s format.\nLet Megatron save it again with --ckpt-format torch_dist.",
                          path, backend);
    }
    return path_exists(path_join(arena, path, ".metadata")) ||
           user_error(err, "%s has no .metadata.\nIt is a hidden file, which a copy of DIR/* leaves out.", path);
}

/* It is an item, a list of one dict; or in older checkpoints a file. */
static bool read_common(MegatronCheckpoint *checkpoint, Error *err) {
    const DistItem *item = torch_dist_find(checkpoint->items, "common_state/shard_0_1");
    const char *file = path_join(checkpoint->arena, checkpoint->path, "common.pt");
    TorchArchive *common = &checkpoint->common;
    if (item) {
        if (!torch_dist_value(checkpoint->items, item, common, err)) return false;
        if (pickle_at(common->root, 0)) common->root = pickle_at(common->root, 0);
    } else if (path_exists(file) && !torch_read_file(checkpoint->arena, file, common, err)) {
        return false;
    }
    checkpoint->args = pickle_get(common->root, "args");
    return !common->root || pickle_entries(common->root) ||
           user_error(err, "%s: its common state is %s, which braid does not act on.", checkpoint->path,
                      pickle_describe(common->root));
}

static bool read_args_item(MegatronCheckpoint *checkpoint, Error *err) {
    const DistItem *item = torch_dist_find(checkpoint->items, "args");
    TorchArchive archive = {0};
    if (item && !torch_dist_value(checkpoint->items, item, &archive, err)) return false;
    checkpoint->args = archive.root;
    return true;
}

static bool read_drafts(MegatronCheckpoint *checkpoint, Drafts *drafts, Error *err) {
    if (checkpoint->format == MEGATRON_LEGACY) return legacy_read(checkpoint, drafts, err);
    const bool has_common = checkpoint->format == MEGATRON_TORCH_DIST;
    if (has_common && !check_backend(checkpoint->arena, checkpoint->path, err)) return false;
    checkpoint->items = torch_dist_open(checkpoint->arena, checkpoint->path, err);
    return checkpoint->items && (has_common ? read_common : read_args_item)(checkpoint, err) &&
           distributed_weights(checkpoint, drafts, err);
}

/* The embedding's rows, which depend on the tokenizer and on the layout that saved it. 0 if it has none. */
static int64_t stored_vocabulary(const MegatronCheckpoint *checkpoint, const Drafts *drafts) {
    const Draft *embedding = drafts_find(drafts, WORD_EMBEDDING);
    if (!embedding || embedding->tensor.rank != 2 || embedding->tensor.shape[0] > INT32_MAX) return 0;
    return embedding->tensor.shape[0] * (checkpoint->format == MEGATRON_LEGACY ? embedding->blocks.count : 1);
}

/* Under pipeline parallelism the last stage of a tied model saves a copy of the embedding. */
static void drop_tied_output(const Options *options, Drafts *drafts) {
    Draft *copy = drafts_find(drafts, OUTPUT_LAYER);
    if (!copy || options_switch(options, "untie-embeddings-and-output-weights")) return;
    *copy = drafts->items[--drafts->count];
    drafts_sort(drafts);
}

static bool read_checkpoint(MegatronCheckpoint *checkpoint, Error *err) {
    Arena *arena = checkpoint->arena;
    Drafts drafts = {0};
    if (!read_drafts(checkpoint, &drafts, err)) return false;
    if (drafts.count == 0) return user_error(err, "%s holds no model's weights.", checkpoint->path);
    if (checkpoint->args) {
        const TensorSet names = drafts_tensors(arena, &drafts);
        checkpoint->options =
            options_of_args(arena, checkpoint->args, &names, stored_vocabulary(checkpoint, &drafts), err);
        if (!checkpoint->options) return error_context(err, "%s: in its arguments", checkpoint->path);
        if (checkpoint->format != MEGATRON_TORCH_DIST) drop_tied_output(checkpoint->options, &drafts);
    }
    return (checkpoint->format != MEGATRON_LEGACY || legacy_join(checkpoint, &drafts, err)) &&
           drafts_finish(checkpoint, &drafts, &checkpoint->weights, err);
}

MegatronCheckpoint *megatron_open(Arena *arena, const char *path, Error *err) {
    MegatronCheckpoint *checkpoint = ARENA_NEW(arena, MegatronCheckpoint);
    *checkpoint = (MegatronCheckpoint){arena, path, megatron_format(arena, path)};
    return read_checkpoint(checkpoint, err) ? checkpoint : NULL;
}

const Pickle *megatron_value(const MegatronCheckpoint *checkpoint, const char *outer, const char *inner) {
    const Pickle *value = pickle_get(checkpoint->common.root, outer);
    if (checkpoint->format != MEGATRON_DTENSOR) return inner ? pickle_get(value, inner) : value;
    const char *key = inner ? arena_printf(checkpoint->arena, "%s.%s", outer, inner) : outer;
    const DistItem *item = torch_dist_find(checkpoint->items, key);
    TorchArchive archive;
    Error unreadable;
    return item && torch_dist_value(checkpoint->items, item, &archive, &unreadable) ? archive.root : NULL;
}

/* Optimisers are nested in one another, and keep their counters in different places. `budget` bounds the walk. */
static bool search(const TorchArchive *archive, const Pickle *value, const char *key, int depth, int *budget,
                   double *number) {
    if (!value || depth == 0) return false;
    if (torch_number(archive, pickle_get(value, key), number)) return true;
    for (int64_t i = 0; i < value->items.count && --*budget > 0; i++) {
        if (search(archive, value->items.items[i], key, depth - 1, budget, number)) return true;
    }
    return false;
}

bool megatron_optimiser_number(const MegatronCheckpoint *checkpoint, const char *key, double *number) {
    enum { DEPTH = 8 };
    int budget = 1 << 20;
    const TorchArchive *common = &checkpoint->common;
    if (search(common, pickle_get(common->root, "optimizer"), key, DEPTH, &budget, number)) return true;
    const char *ending = arena_printf(checkpoint->arena, ".%s", key);
    for (int64_t i = 0; checkpoint->items && i < checkpoint->items->items.count; i++) {
        const DistItem *item = &checkpoint->items->items.items[i];
        const char *name = item->tensor.name;
        const bool is_it = text_ends_with(name, ending), may_hold_it = !item->tensor.type && strstr(name, "/shard_");
        TorchArchive archive;
        Error unreadable;
        if (!strstr(name, "optimizer.") || !(is_it || may_hold_it) ||
            !torch_dist_value(checkpoint->items, item, &archive, &unreadable)) {
            continue;
        }
        if (is_it ? torch_number(&archive, archive.root, number)
                  : search(&archive, archive.root, key, DEPTH, &budget, number))
            return true;
    }
    return false;
}
