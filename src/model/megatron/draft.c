#include "model/megatron/draft.h"

#include <stdlib.h>

#include "model/spellings.h"
#include "model/stack.h"

bool is_weight_name(const char *name) {
    static const char *const buffers[] = {"_extra_state", "tokens_per_expert", "router.ga_steps", ".inv_freq"};
    for (size_t i = 0; i < COUNT(buffers); i++) {
        if (strstr(name, buffers[i])) return false;
    }
    return true;
}

static int compare_drafts(const void *a, const void *b) {
    return strcmp(((const Draft *)a)->tensor.name, ((const Draft *)b)->tensor.name);
}

void drafts_sort(Drafts *drafts) {
    if (drafts->count > 1) qsort(drafts->items, (size_t)drafts->count, sizeof(Draft), compare_drafts);
}

Draft *drafts_find(const Drafts *drafts, const char *name) {
    const Draft key = {.tensor.name = name};
    return drafts->count ? bsearch(&key, drafts->items, (size_t)drafts->count, sizeof key, compare_drafts) : NULL;
}

TensorSet drafts_tensors(Arena *arena, const Drafts *drafts) {
    TensorSet set = {0};
    for (int64_t i = 0; i < drafts->count; i++) LIST_PUSH(arena, set, drafts->items[i].tensor);
    return set;
}

bool drafts_map(const MegatronCheckpoint *checkpoint, const Drafts *drafts, WeightMap *map, Error *err) {
    Arena *arena = checkpoint->arena;
    const ModelConfig *config = model_config_resolve(arena, checkpoint->options, 0, err);
    if (!config) return error_context(err, "%s: in its arguments", checkpoint->path);
    Device *none = ARENA_NEW(arena, Device); /* parameters that are only declared never reach it */
    none->is_host = true;
    ParamStore *store = params_new(arena, none, DTYPE_F32);
    stack_declare(store, config);
    const TensorSet names = drafts_tensors(arena, drafts);
    *map = map_megatron_files(arena, store, &names);
    return true;
}

/* Whether tensor parallelism gives each rank a share of every section. Sections that alternate head by head, and those
 * of a projection that braid does not split, are cut straight across. */
static bool splits_by_section(const MappedTensor *mapped) {
    const Param *param = mapped->pieces.items[0].param;
    const ParamSpec *spec = &param->spec;
    return spec->rows.count > 0 && !spec->interleave && (spec->shard == SHARD_ROWS || spec->stacked > 0) &&
           mapped->stored.rank == param->rank && mapped->stored.shape[0] == spec->shape[0];
}

/* Adds what `block` has of rows [from, from + count), moved to start at row `to`. */
static void move_rows(Arena *arena, const Draft *draft, const StoredBlock *block, int64_t from, int64_t count,
                      int64_t to, BlockList *moved) {
    const int64_t first = max_i64(from, block->offsets[0]);
    const int64_t rows = min_i64(from + count - first, block->sizes[0] - (first - block->offsets[0]));
    if (rows <= 0) return;
    StoredBlock slice = block_slice(*block, draft->tensor.type, 0, first - block->offsets[0], rows);
    slice.offsets[0] += to - from;
    LIST_PUSH(arena, *moved, slice);
}

static void gather_sections(Arena *arena, Draft *draft, Sections sections) {
    BlockList moved = {0};
    for (int64_t b = 0; b < draft->blocks.count; b++) {
        int64_t from = 0;
        for (int64_t part = 0; part < draft->parts; part++) {
            int64_t section_start = 0;
            for (int i = 0; i < sections.count; i++) {
                const int64_t share = sections.items[i].size / draft->parts;
                move_rows(arena, draft, &draft->blocks.items[b], from, share, section_start + part * share, &moved);
                from += share;
                section_start += sections.items[i].size;
            }
        }
    }
    draft->blocks = moved;
}

bool drafts_finish(const MegatronCheckpoint *checkpoint, Drafts *drafts, TensorSet *set, Error *err) {
    Arena *arena = checkpoint->arena;
    bool by_rank = false;
    for (int64_t i = 0; i < drafts->count; i++) by_rank |= drafts->items[i].parts > 1;
    WeightMap map = {0};
    if (by_rank && !drafts_map(checkpoint, drafts, &map, err)) return false;
    for (int64_t i = 0; i < map.count; i++) {
        const MappedTensor *mapped = &map.items[i];
        Draft *draft = drafts_find(drafts, mapped->stored.name);
        const bool fits = draft && draft->tensor.rank > 0 && draft->tensor.shape[0] == mapped->stored.shape[0];
        if (fits && draft->parts > 1 && draft->parts <= draft->tensor.shape[0] && splits_by_section(mapped))
            gather_sections(arena, draft, mapped->pieces.items[0].param->spec.rows);
    }
    for (int64_t i = 0; i < drafts->count; i++) {
        Draft *draft = &drafts->items[i];
        if (!stored_attach_blocks(arena, &draft->tensor, draft->blocks, err))
            return error_context(err, "%s", checkpoint->path);
        LIST_PUSH(arena, *set, draft->tensor);
    }
    tensor_set_sort(set);
    return true;
}
