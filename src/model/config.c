#include "model/config.h"

#include <math.h>

static SharedConfig resolve_shared(Settings *settings) {
    SharedConfig shared = {.hidden = setting_required(settings, "hidden-size", "a model")};
    shared.norm.subtract_mean = setting_is(settings, "normalization", "LayerNorm");
    shared.norm.zero_centred = setting_switch(settings, "apply-layernorm-1p");
    shared.norm.eps = (float)setting_number(settings, "norm-epsilon", 0);

    const Options *options = settings->options;
    const bool all = !options_switch(options, "disable-bias-linear");
    shared.qkv_bias = settle_switch(settings, "add-qkv-bias", all || options_switch(options, "add-qkv-bias"));
    shared.attention_output_bias = settle_switch(settings, "add-attention-output-bias",
                                                 all || options_switch(options, "add-attention-output-bias"));
    shared.mlp_bias = settle_switch(settings, "add-mlp-bias", all || options_switch(options, "add-mlp-bias"));
    settle_switch(settings, "disable-bias-linear",
                  !(shared.qkv_bias && shared.attention_output_bias && shared.mlp_bias));
    return shared;
}

int64_t padded_vocabulary(const Options *options, int64_t tokenizer_size) {
    if (options_has(options, "padded-vocab-size")) return options_int(options, "padded-vocab-size");
    const int64_t size = options_has(options, "vocab-size") ? options_int(options, "vocab-size") : tokenizer_size;
    return round_up(size, options_int(options, "make-vocab-size-divisible-by"));
}

int64_t default_seq_length(int64_t max_positions) {
    enum { USUAL_LENGTH = 4096 };
    return max_positions > 0 ? min_i64(max_positions, USUAL_LENGTH) : USUAL_LENGTH;
}

static void resolve_positions(Settings *settings, ModelConfig *config) {
    config->learned_positions = setting_is(settings, "position-embedding-type", "learned_absolute");
    const int64_t row = options_int(settings->options, "seq-length");
    const int64_t fallback = row == 0 && config->learned_positions ? default_seq_length(0) : row;
    config->max_positions = setting_int(settings, "max-position-embeddings", fallback);
}

static LayerPlace place_of(Arena *arena, const ModelConfig *config, int number) {
    LayerPlace place = {.index = number, .count = config->layer_count, .runs = 1, .mtp_depths = config->mtp.depths};
    if (number < config->layer_count) {
        place.name = arena_printf(arena, DECODER_PREFIX "%d", number);
        for (int i = 0; i < number; i++) place.rank_in_kind += config->pattern[i] == config->pattern[number];
        return place;
    }
    const Mtp *mtp = &config->mtp;
    const int block = (number - config->layer_count) / mtp->block_length;
    place.index = (number - config->layer_count) % mtp->block_length;
    place.name = arena_printf(arena, MTP_PREFIX "%d.transformer_layer.layers.%d", block, place.index);
    place.rank_in_kind = -1;
    place.mtp_depth = block + 1;
    if (mtp->repeated) place.runs = mtp->depths;
    return place;
}

static void configure_layers(Settings *settings, ModelConfig *config) {
    const Mtp *mtp = &config->mtp;
    config->stored_layer_count = config->layer_count + mtp->stored_blocks * mtp->block_length;
    config->used_layer_count = config->layer_count + mtp->used_blocks * mtp->block_length;
    settings_check(settings, mtp->depths == 0 || !config->learned_positions,
                   "multi-token prediction cannot go with learned positions.\nPass --position-embedding-type rope.");
    Layer *layers = ARENA_ARRAY(settings->arena, Layer, config->stored_layer_count);
    for (int i = 0; i < config->stored_layer_count && !settings->failed; i++) {
        LayerPlace place = place_of(settings->arena, config, i);
        const char symbol = (place.mtp_depth ? mtp->block : config->pattern)[place.index];
        for (const char *c = config->whole_pattern; *c; c++) place.runs_of_kind += *c == symbol;
        layers[i] = (Layer){layer_kind(symbol), .place = place};
        layers[i].config = layers[i].kind->configure(settings, &config->shared, place);
    }
    config->layers = layers;
}

static RouteShape route_shape(const Options *options, const char *pattern) {
    RouteShape shape = {.top_k = (int)options_int(options, "moe-router-topk"),
                        .experts = (int)options_int(options, "num-experts")};
    for (int i = 0; pattern[i]; i++) {
        if (pattern[i] != 'E') continue;
        shape.layers++;
        shape.hashed_layers += i < options_int(options, "moe-n-hash-layers");
    }
    return shape.layers > 0 ? shape : (RouteShape){0};
}

Options *options_of_description(Arena *arena, Json *description, Error *err) {
    Options *options = options_new(arena);
    json_object_object_foreach(description, name, value) {
        if (!options_set_json(options, name, value, SOURCE_MODEL, err)) return NULL;
    }
    return options;
}

/* A size that is worked out from others may lie outside its option's range, and no checkpoint of it would load. */
static bool check_derived_sizes(Json *description, Error *err) {
    Arena *arena = arena_new();
    const bool ok = options_of_description(arena, description, err) != NULL;
    arena_free(arena);
    return ok || error_context(err, "by the model's other sizes");
}

ModelConfig *model_config_resolve(Arena *arena, const Options *options, int64_t tokenizer_size, Error *err) {
    Settings settings = {arena, options, json_owned(arena, json_object_new_object()), err};
    ModelConfig *config = ARENA_NEW(arena, ModelConfig);
    config->description = settings.description;
    config->pattern = pattern_resolve(&settings, &config->mtp);
    if (settings.failed) return NULL;
    config->whole_pattern = config->pattern;
    for (int depth = 0; depth < config->mtp.depths; depth++) {
        config->whole_pattern = arena_printf(arena, "%s/%s", config->whole_pattern, config->mtp.block);
    }
    config->layer_count = (int)strlen(config->pattern);
    config->shared = resolve_shared(&settings);
    config->vocabulary = settle_int(&settings, "padded-vocab-size", padded_vocabulary(options, tokenizer_size));
    settings_check(&settings, config->vocabulary > 0 && config->vocabulary <= INT32_MAX,
                   "the model needs a --vocab-size from 1 to 2^31 - 1.");
    config->routes = route_shape(options, config->pattern);
    config->shared.vocabulary = config->vocabulary;
    resolve_positions(&settings, config);
    config->tied_head = !setting_switch(&settings, "untie-embeddings-and-output-weights");
    config->residual = residual_configure(&settings, &config->shared);
    config->hidden_dropout = (float)setting_number(&settings, "hidden-dropout", 0);

    const double deviation = setting_number(&settings, "init-method-std", 0);
    config->init.normal = (float)deviation;
    config->init.output = (float)(deviation / sqrt(config->layer_count));
    config->init.embedding = (float)setting_number(&settings, "embedding-init-method-std", deviation);

    configure_layers(&settings, config);
    return !settings.failed && check_derived_sizes(config->description, err) ? config : NULL;
}

static const char *first_missing_in(Json *from, const Json *other, const char *const *ignored) {
    json_object_object_foreach(from, key, value) {
        bool skipped = false;
        for (const char *const *name = ignored; name && *name; name++) skipped |= strcmp(*name, key) == 0;
        if (!skipped && !json_object_equal(value, json_get(other, key))) return key;
    }
    return NULL;
}

const char *description_difference(Json *a, Json *b, const char *const *ignored) {
    const char *key = first_missing_in(a, b, ignored);
    return key ? key : first_missing_in(b, a, ignored);
}
