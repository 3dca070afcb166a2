#include "model/megatron/export.h"

#include <stdlib.h>

#include "formats/torch_dist.h"
#include "model/end_tokens.h"
#include "model/shared_output.h"
#include "model/source_types.h"

enum { MAX_STACKED_AXES = 2, ITERATION = 1 };

/* Where a parameter, or one expert of it, lies in the checkpoint. */
typedef struct Place {
    const char *key;
    int axes; /* that come before the parameter's own: the block's, and the expert's */
    int64_t indices[MAX_STACKED_AXES], counts[MAX_STACKED_AXES];
} Place;

typedef struct Exporter {
    Arena *arena;
    Model *model;
    MegatronTarget target;
    const Json *types;
    DistWriter *writer; /* on rank 0, to which the ranks bring a chunk at a time */
} Exporter;

static Place stacked_in(Place place, int64_t index, int64_t count) {
    place.indices[place.axes] = index;
    place.counts[place.axes++] = count;
    return place;
}

static Place place_of(const Exporter *e, const Param *param) {
    Arena *arena = e->arena;
    const char *name = param->name, *module = e->target.mtp_module;
    if (param->spec.stacked > 0) name = name_replaced(arena, name, "mlp.experts.", "mlp.experts.experts.");
    if (!e->target.gpt) return (Place){name_replaced(arena, name, "transformer_layer", module)};

    if (e->target.norm_in_mlp) name = name_replaced(arena, name, "pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_");
    name = name_replaced(arena, name, "transformer_layer.layers.0", module);
    name = name_replaced(arena, name, "transformer_layer.layers.1", module);
    if (!text_starts_with(name, DECODER_PREFIX))
        return (Place){name_replaced(arena, name, "decoder.final_norm", "decoder.final_layernorm")};
    char *rest;
    const long long block = strtoll(name + strlen(DECODER_PREFIX), &rest, 10) / 2;
    if (!e->target.stacked) return (Place){arena_printf(arena, DECODER_PREFIX "%lld%s", block, rest)};
    return stacked_in((Place){arena_printf(arena, DECODER_PREFIX "%s", rest + 1)}, block,
                      e->model->config->layer_count / 2);
}

/* Megatron's --apply-layernorm-1p has no exception for a delta rule's output norm. */
static float gain_shift(const Exporter *e, const Param *param) {
    const bool centred = e->model->config->shared.norm.zero_centred;
    return centred && text_ends_with(param->name, "out_norm.weight") && param->spec.init == INIT_ONES ? -1 : 0;
}

static bool write_chunk(Exporter *e, Place place, MappedTensor tensor, Error *err) {
    const Param *param = tensor.pieces.items[0].param;
    const float shift = gain_shift(e, param);
    if (shift == 0) tensor.stored.type = source_type(e->types, &tensor);
    tensor.shift = shift;
    StoredTensor chunk = {
        .name = tensor.stored.name, .type = tensor.stored.type, .rank = place.axes + tensor.stored.rank};
    int64_t offsets[MAX_STORED_RANK] = {0}, shape[MAX_STORED_RANK] = {0};
    for (int axis = 0; axis < chunk.rank; axis++) {
        const bool stacked = axis < place.axes;
        chunk.shape[axis] = stacked ? 1 : tensor.stored.shape[axis - place.axes];
        shape[axis] = stacked ? place.counts[axis] : chunk.shape[axis];
        offsets[axis] = stacked ? place.indices[axis] : 0;
    }
    Arena *scratch = arena_new();
    float *values = ARENA_ARRAY(scratch, float, stored_count(&chunk));
    void *data = arena_alloc(scratch, stored_bytes(&chunk));
    const DType dtype = stored_known_dtype(chunk.type);
    const bool ok = map_read(e->model->params, &tensor, ARRAY_MASTER, values, err);
    if (ok && e->writer) {
        floats_to(data, dtype, values, stored_count(&chunk));
        chunk.data = data;
        torch_dist_add_chunk(e->writer, &chunk, offsets, shape);
    }
    arena_free(scratch);
    return ok;
}

/* Transformer Engine keeps FP8's scales in an item beside each linear layer. They are None. */
static void write_extra_state(Exporter *e, Place place, const Param *param) {
    const bool linear = param->rank == 2 && text_ends_with(place.key, ".weight");
    if (!linear || text_starts_with(place.key, "embedding.") || text_ends_with(place.key, "router.weight")) return;
    if (place.axes == 0) place = stacked_in(place, 0, 1);
    const char *indices = "", *counts = "";
    for (int axis = 0; axis < place.axes; axis++) {
        indices = arena_printf(e->arena, "%s%s%lld", indices, axis ? "." : "", (long long)place.indices[axis]);
        counts = arena_printf(e->arena, "%s%s%lld", counts, axis ? "." : "", (long long)place.counts[axis]);
    }
    Pickler *p = pickler_new(e->arena);
    pickler_open(p, GROUP_LIST);
    pickler_none(p);
    pickler_close(p, GROUP_LIST);
    const int stem = (int)(strlen(place.key) - strlen("weight"));
    const char *key = arena_printf(e->arena, "%.*s_extra_state/shard_%s_%s", stem, place.key, indices, counts);
    torch_dist_add_value(e->writer, key, pickler_finish(p));
}

/* Each section of a recurrent mixer's fused projections is a tensor of its own. */
static bool write_part(Exporter *e, Param *param, int expert, Place place, Error *err) {
    if (e->writer) write_extra_state(e, place, param);
    const Sections sections = param->spec.rows;
    if (sections.count == 0 || !(strstr(param->name, ".in_proj.") || strstr(param->name, ".conv1d.")))
        return write_chunk(e, place, map_expert(e->arena, place.key, param, expert, NULL, param->spec.interleave), err);
    for (int i = 0; i < sections.count; i++) {
        const Section *section = &sections.items[i];
        const char *key = arena_printf(e->arena, "%s.%s", place.key, section->name);
        if (section->size > 0 &&
            !write_chunk(e, place, map_expert(e->arena, key, param, expert, section->name, NULL), err))
            return false;
    }
    return true;
}

static bool write_weights(Exporter *e, const char *path, Error *err) {
    Mesh *mesh = e->model->mesh;
    if (mesh->rank == 0 && directory_create(path, err)) e->writer = torch_dist_create(e->arena, path, err);
    if (!on_first_rank(mesh, e->writer != NULL, err)) return false;
    const ParamStore *params = e->model->params;
    for (int64_t i = 0; i < params->list.count; i++) {
        Param *param = params->list.items[i];
        if (param->is_adapter) continue;
        const Place place = place_of(e, param);
        const int experts = param->spec.stacked;
        for (int expert = 0; expert < max_i64(1, experts); expert++) {
            if (!write_part(e, param, expert, experts > 0 ? stacked_in(place, expert, experts) : place, err))
                return false;
        }
    }
    return on_first_rank(mesh, torch_dist_commit(e->writer, err), err);
}

static bool write_common(Exporter *e, int64_t iteration, const char *path, Error *err) {
    static const char backends[] = "{\"sharded_backend\": \"torch_dist\", \"sharded_backend_version\": 1, "
                                   "\"common_backend\": \"torch\", \"common_backend_version\": 1}";
    Arena *arena = e->arena;
    Pickler *p = pickler_new(arena);
    pickler_open(p, GROUP_DICT);
    pickler_text(p, "checkpoint_version");
    pickler_json(p, json_owned(arena, json_object_new_double(3)));
    pickler_text(p, "iteration");
    pickler_int(p, iteration);
    pickler_text(p, "args");
    pickle_megatron_args(p, e->model->config, e->target, usual_source_type(e->types));
    pickler_close(p, GROUP_DICT);
    Output *common = output_open(arena, path_join(arena, path, "common.pt"), err);
    if (common) torch_write_value(common->stream, pickler_finish(p));
    return common && output_commit(common, err) &&
           file_write(path_join(arena, path, "metadata.json"), backends, strlen(backends), err);
}

static bool has_tensor_with(const TensorSet *set, const char *part) {
    for (int64_t i = 0; i < set->count; i++) {
        if (strstr(set->items[i].name, part)) return true;
    }
    return false;
}

/* A GPT model's checkpoint stays one. If it is torch_dist, it keeps its keys too, which follow from its run's flags. */
static bool choose_target(const Model *model, const Options *options, MegatronTarget *target, Error *err) {
    const TensorSet *weights = &model->source.weights;
    const bool was_gpt = !model->source.origin_names && has_tensor_with(weights, "decoder.final_layernorm.");
    *target = (MegatronTarget){.gpt = was_gpt, .mtp_module = options_text(options, "mtp-spelling")};
    if (options_has(options, "megatron-model")) target->gpt = options_is(options, "megatron-model", "gpt");
    if (target->gpt && !check_fits_gpt(model->config, &target->stacked, err)) return false;
    if (was_gpt && model->source.megatron && model->source.megatron->format == MEGATRON_TORCH_DIST) {
        target->stacked &= !has_tensor_with(weights, DECODER_PREFIX "0.mlp.router.");
        target->norm_in_mlp = !has_tensor_with(weights, "pre_mlp_layernorm.");
    }
    return true;
}

static bool write_small_files(Exporter *e, const char *directory, const char *path, Error *err) {
    Arena *arena = e->arena;
    const char *number = arena_printf(arena, "%d", ITERATION);
    const char *assets = path_join(arena, path, MEGATRON_TOKENIZER_FOLDER);
    const Tokenizer *tokenizer = e->model->tokenizer;
    return write_common(e, ITERATION, path, err) &&
           (!tokenizer || (directory_create(assets, err) && model_save_tokenizer(e->model, assets, err))) &&
           file_write(path_join(arena, directory, LATEST_CHECKPOINT_FILE), number, strlen(number), err);
}

static bool write_directory(void *exporter, const char *directory, Error *err) {
    Exporter *e = exporter;
    const char *path = checkpoint_path(e->arena, directory, ITERATION);
    return write_weights(e, path, err) &&
           on_first_rank(e->model->mesh, write_small_files(e, directory, path, err), err);
}

bool model_export_megatron(Model *model, const Options *options, const char *directory, Error *err) {
    Exporter e = {arena_new(), model};
    e.types = source_types(e.arena, model);
    const bool ok = choose_target(model, options, &e.target, err) &&
                    shared_directory_write(model->mesh, directory, write_directory, &e, err);
    arena_free(e.arena);
    return ok;
}
