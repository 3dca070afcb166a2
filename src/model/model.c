#include "model/model.h"

#include "base/log.h"
#include "comm/world.h"
#include "kernels/open.h"
#include "model/lora/lora.h"
#include "model/spellings.h"

static bool configure_from_flags(Model *model, const Options *user, Error *err) {
    Options *options = options_copy(model->arena, user);
    const StoredTensor *embedding = megatron_embedding(&model->source.weights);
    if (embedding && embedding->rank == 2 && embedding->shape[0] > 0 && embedding->shape[0] <= INT32_MAX) {
        options_derive_int(options, "padded-vocab-size", embedding->shape[0]);
    }
    if (!model->source.path && options_has(options, "mtp-num-layers") && options_int(options, "mtp-num-layers") == 0) {
        options_derive_int(options, "mtp-stored-layers", 0); /* fresh weights are not worth carrying along */
    }
    const bool sized = options_has(options, "padded-vocab-size");
    const int64_t stated = options_int(options, sized ? "padded-vocab-size" : "vocab-size");
    if (!tokenizer_choose(model->arena, options, model->source.directory, stated, &model->tokenizer, err)) return false;
    const int64_t tokens = model->tokenizer ? tokenizer_size(model->tokenizer) : 0;
    model->config = model_config_resolve(model->arena, options, tokens, err);
    return model->config != NULL;
}

static bool configure_from_source(Model *model, const Options *user, Error *err) {
    const ModelSource *source = &model->source;
    model->config = model_config_of_loaded(model->arena, source->options, user, err);
    if (!model->config) return error_context(err, "%s", source->path);
    return tokenizer_choose(model->arena, user, source->directory, model->config->vocabulary, &model->tokenizer, err);
}

static bool resolve_max_logits(Model *model, const Options *options, Error *err) {
    const char *flag = options_switch(options, "qk-clip") ? "qk-clip" : "log-max-attention-logit";
    const bool asked = options_switch(options, flag);
    model->max_logits = asked || model->layer_statistics;
    for (int i = 0; i < model->config->used_layer_count && asked; i++) {
        const LayerKind *kind = model->config->layers[i].kind;
        if (!kind->hides_logits) continue;
        return user_error(err, "--%s is not defined for %c (%s) layers.\nLeave it out.", flag, kind->symbol,
                          kind->title);
    }
    return true;
}

/* A model's description has every option that shaped it, but for those that act through another. */
static void report_idle_flags(Arena *arena, const Options *user, const ModelConfig *config) {
    static const char indirect[] = "num-layers vocab-size multi-latent-attention ffn-hidden-size mtp-stored-layers "
                                   "moe-layer-freq experimental-attention-variant linear-attention-freq";
    StringList idle = {0};
    Json *shape_flags = json_owned(arena, options_to_json(user, TRAIT_SHAPE));
    json_object_object_foreach(shape_flags, name, value) {
        const bool off = json_object_is_type(value, json_type_boolean) && !json_object_get_boolean(value);
        if (!options_given(user, name) || off || words_include(indirect, name)) continue;
        if (!json_get(config->description, name)) LIST_PUSH(arena, idle, name);
    }
    if (idle.count > 0) log_info("Without effect on this model: --%s", words_joined(arena, idle, ", --"));
}

Model *model_open(Arena *arena, const Options *options, const char *name, HubFiles files, Error *err) {
    Model *model = ARENA_NEW(arena, Model);
    *model = (Model){.arena = arena, .seed = (uint64_t)options_int(options, "seed")};
    model->weights_seed = model->seed;
    model->layer_statistics = options_switch(options, "log-layer-statistics");
    if (!lora_open_source(model, options, name, files, err)) return NULL;
    if (!(model->source.options ? configure_from_source : configure_from_flags)(model, options, err)) return NULL;
    report_idle_flags(arena, options, model->config);
    if (!resolve_max_logits(model, options, err)) return NULL;
    return recompute_resolve(options, model->config, &model->recompute, err) ? model : NULL;
}

static void close_device(void *device) {
    ((Device *)device)->close(device);
}

DType model_precision(const Options *options, const Device *device) {
    if (options_switch(options, "fp32")) return DTYPE_F32;
    if (options_switch(options, "fp16")) return DTYPE_F16;
    return options_switch(options, "bf16") || !device->is_host ? DTYPE_BF16 : DTYPE_F32;
}

static bool join_ranks(Model *model, const Options *options, Error *err) {
    RankLayout layout;
    if (!placement_resolve(model->arena, options, model->config, world()->ranks, &layout, &model->segments, err))
        return false;
    model->mesh = mesh_new(model->arena, &layout, world()->rank, model->device);
    return mesh_connect(model->mesh, 60 * options_number(options, "distributed-timeout-minutes"), err);
}

bool model_place(Model *model, const Options *options, bool measure_only, Error *err) {
    const bool shares_cores = world()->ranks > 1 && !options_has(options, "threads");
    const int threads = shares_cores ? world_threads() : (int)options_int(options, "threads");
    model->device = device_open(options_text(options, "device"),
                                &(DeviceRequest){threads, world()->rank_in_node, measure_only}, err);
    if (!model->device) return false;
    arena_defer(model->arena, close_device, model->device);
    model->mesh = mesh_alone(model->arena, model->device);
    if (measure_only ? !segments_resolve(model->arena, options, model->config, 1, &model->segments, err)
                     : !join_ranks(model, options, err)) {
        return false;
    }
    model->params = params_new(model->arena, model->device, model_precision(options, model->device));
    model->params->mesh = model->mesh;
    model->params->muon = !options_is(options, "optimizer", "adam");
    model->params->qk_norms_decay = options_switch(options, "apply-wd-to-qk-layernorm");
    model->buffers = buffers_new(model->arena, model->device);
    model->workspace = workspace_new(model->arena, model->device);
    stack_declare(model->params, model->config);
    if (!lora_attach(model, options, err)) return false;
    placement_assign_params(&model->segments, model->config, model->params);
    return true;
}

Model *model_load(Arena *arena, const Options *options, ParamNeeds needs, Error *err) {
    Model *model = model_open(arena, options, options_text(options, "model"), HUB_WITH_WEIGHTS, err);
    const bool ok = model && model_place(model, options, false, err) && params_allocate(model->params, needs, err) &&
                    model_load_weights(model, err);
    return ok ? model : NULL;
}

Vocabulary model_vocabulary(const Model *model) {
    return (Vocabulary){
        .tokenizer = model->tokenizer, .size = model->config->vocabulary, .routes = model->config->routes};
}

bool model_check_ids(const Model *model, const int32_t *ids, int64_t count, Error *err) {
    for (int64_t i = 0; i < count; i++) {
        if (ids[i] >= 0 && ids[i] < model->config->vocabulary) continue;
        return user_error(err, "token %lld has the id %d, but the model's ids are 0 to %lld.", (long long)i, ids[i],
                          (long long)model->config->vocabulary - 1);
    }
    return true;
}

bool model_check_length(const Model *model, int64_t tokens, Error *err) {
    if (!model->config->learned_positions || tokens <= model->config->max_positions) return true;
    return user_error(err, "%lld tokens are more than the model's %lld learned positions (--max-position-embeddings).",
                      (long long)tokens, (long long)model->config->max_positions);
}

bool model_resolve_seq_length(const Model *model, Options *options, Error *err) {
    const int64_t limit = model->config->max_positions;
    options_derive_int(options, "seq-length", default_seq_length(limit));
    const bool overrules_preset = model->config->learned_positions && !options_given(options, "seq-length");
    if (overrules_preset && options_int(options, "seq-length") > limit &&
        !options_set(options, "seq-length", arena_printf(model->arena, "%lld", (long long)limit), SOURCE_MODEL, err)) {
        return false;
    }
    const int64_t length = options_int(options, "seq-length");
    if (!model_check_length(model, length, err)) return error_context(err, "--seq-length");
    if (limit > 0 && length > limit) {
        log_warning("--seq-length %lld is beyond the %lld positions that the model was made for.", (long long)length,
                    (long long)limit);
    }
    return true;
}
