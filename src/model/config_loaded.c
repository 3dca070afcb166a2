/* A loaded model's own options against the user's. */
#include "model/config.h"

static bool contradiction(const char *name, Json *given, Json *own, Error *err) {
    return user_error(err, "--%s is %s, but the model that is loaded has %s.\nLeave the flag out.", name,
                      json_line(given), own ? json_line(own) : "none");
}

/* These two flags are not in a description, but say something about the shape. */
static bool check_counts(const ModelConfig *config, const Options *own, const Options *user, Error *err) {
    const int64_t layers = options_int(user, "num-layers"), words = options_int(user, "vocab-size");
    if (options_given(user, "num-layers") && layers != config->layer_count && 2 * layers != config->layer_count) {
        return user_error(err,
                          "--num-layers is %lld, but the model that is loaded has the pattern %s.\nLeave the flag out.",
                          (long long)layers, config->pattern);
    }
    const int64_t padded = round_up(words, options_int(user, "make-vocab-size-divisible-by"));
    /* Megatron pads to a multiple that grows with the tensor-parallel size. */
    const int64_t multiple =
        options_int(user, "make-vocab-size-divisible-by") * options_int(user, "tensor-model-parallel-size");
    const bool as_saved = words == options_int(own, "vocab-size") || round_up(words, multiple) == config->vocabulary;
    if (options_given(user, "vocab-size") &&
        (words > config->vocabulary || (padded < config->vocabulary && !as_saved))) {
        return user_error(err, "--vocab-size is %lld, but the model that is loaded has %lld ids.\nLeave the flag out.",
                          (long long)words, (long long)config->vocabulary);
    }
    return true;
}

/* What belongs to a run, such as a balance loss's weight, is in no model's files. So a preset's value holds too. */
static bool merge_run_options(Arena *arena, Options *merged, const Options *user, Error *err) {
    const Json *of_model = json_owned(arena, options_to_json(user, TRAIT_MODEL));
    Json *of_run = json_owned(arena, options_to_json(user, TRAIT_RUN));
    json_object_object_foreach(of_run, name, value) {
        const bool wanted = json_get(of_model, name) && options_source(user, name) == SOURCE_PRESET;
        if (wanted && !options_set_json(merged, name, value, SOURCE_PRESET, err)) return false;
    }
    return true;
}

static bool merge_given_options(Arena *arena, Options *merged, const Options *user, const ModelConfig *stored,
                                Error *err) {
    const Json *shape_flags = json_owned(arena, options_to_json(user, TRAIT_SHAPE));
    Json *model_flags = json_owned(arena, options_to_json(user, TRAIT_MODEL));
    json_object_object_foreach(model_flags, name, value) {
        if (!options_given(user, name) || words_include("num-layers vocab-size", name)) continue;
        Json *stated = json_get(stored->description, name);
        const bool has_stages = strcmp(name, "hybrid-layer-pattern") == 0; /* compared later, without its "|" */
        if (json_get(shape_flags, name) && stated && !has_stages && !json_object_equal(value, stated))
            return contradiction(name, value, stated, err);
        if (!options_set_json(merged, name, value, SOURCE_FLAG, err)) return false;
    }
    return true;
}

static bool check_same_shape(Arena *arena, const ModelConfig *config, const ModelConfig *stored, const Options *user,
                             Error *err) {
    if (config->mtp.block && stored->mtp.block && strcmp(config->mtp.block, stored->mtp.block) != 0) {
        return user_error(err, "the pattern has the MTP block '%s', but the model that is loaded has '%s'.",
                          config->mtp.block, stored->mtp.block);
    }
    const Json *shape_flags = json_owned(arena, options_to_json(user, TRAIT_SHAPE));
    json_object_object_foreach(config->description, name, resolved) {
        Json *stated = json_get(stored->description, name);
        if (json_get(shape_flags, name) && !json_object_equal(resolved, stated))
            return contradiction(name, resolved, stated, err);
    }
    return true;
}

ModelConfig *model_config_of_loaded(Arena *arena, const Options *own, const Options *user, Error *err) {
    const ModelConfig *stored = model_config_resolve(arena, own, 0, err);
    if (!stored || !check_counts(stored, own, user, err)) return NULL;

    Options *merged = options_copy(arena, own);
    if (!merge_run_options(arena, merged, user, err)) return NULL;
    if (stored->mtp.stored_blocks > 0) options_derive_int(merged, "mtp-stored-layers", stored->mtp.stored_blocks);
    if (!merge_given_options(arena, merged, user, stored, err)) return NULL;
    ModelConfig *config = model_config_resolve(arena, merged, 0, err);
    return config && check_same_shape(arena, config, stored, user, err) ? config : NULL;
}
