/* DeepSeek-V4's rotary settings: plain for blocks with a window alone, and others for those with a compressor.
 * transformers keeps them as the objects "main" and "compress"; older configs have one object, for the latter. */
#include "model/families/common.h"

static const ConfigRule bases[] = {
    {"rope_theta", "rotary-base", "10000"}, {"compress_rope_theta", "csa-compress-rotary-base", "160000"}, {0}};

static const ConfigRule main_rules[] = {{"rope_type type", .value = "default"}, {"rope_theta", "rotary-base"}, {0}};

static const ConfigRule compress_base[] = {{"rope_theta", "csa-compress-rotary-base"}, {0}};

/* The channels that turn, by the share in `object`, else by the config's own keys. */
static int64_t turning_channels(const Json *config, const Json *object, int64_t head_dim) {
    double share = 0.125;
    int64_t channels = 0;
    const bool has_share = json_as_number(json_get(object, "partial_rotary_factor"), &share) ||
                           json_as_number(json_get(config, "partial_rotary_factor"), &share);
    if (!has_share && json_as_int(json_get(config, "qk_rope_head_dim"), &channels)) return channels;
    return share > 0 && share <= 1 ? (int64_t)((double)head_dim * share) : 0;
}

static bool read_channels(const Json *config, const Json *plain, const Json *compress, Options *options, Error *err) {
    const int64_t head_dim = options_int(options, "v-head-dim"), channels = turning_channels(config, plain, head_dim);
    if (channels != turning_channels(config, compress, head_dim)) {
        return user_error(err,
                          "rope_parameters: braid can honour only one partial_rotary_factor for main and compress.");
    }
    return set_count_from_model(options, "qk-pos-emb-head-dim", channels, err) ||
           error_context(err, "partial_rotary_factor times head_dim");
}

/* In the nested form, transformers takes a missing attention_factor to mean YaRN's usual one. */
static bool read_scaling(Arena *arena, Json *object, bool nested, Options *options, Error *err) {
    Json *flat = json_owned(arena, json_object_new_object());
    config_put(flat, "rope_parameters", json_object_get(object));
    config_put(flat, "max_position_embeddings", json_object_new_int64(options_int(options, "max-position-embeddings")));
    if (!rope_codec.read(arena, flat, options, err)) return false;

    const bool yarn = options_is(options, "position-embedding-type", "yarn");
    Json *type = config_find(object, "rope_type type");
    if (!yarn && type && strcmp(json_object_get_string(type), "default") != 0) {
        return user_error(err, "the rope_type is %s; in this family braid has default and yarn.", json_line(type));
    }
    const bool magnified = options_has(options, "yarn-attention-factor")
                               ? options_number(options, "yarn-attention-factor") != 1
                               : nested && options_number(options, "rotary-scaling-factor") > 1;
    if (magnified) return user_error(err, "in this family braid can honour YaRN only with an attention_factor of 1.");
    return set_from_model(options, "rope-type", yarn ? "yarn" : "rope", err) &&
           set_from_model(options, "position-embedding-type", "rope", err);
}

static bool read_rope(Arena *arena, const Json *config, Options *options, Error *err) {
    Json *object = config_find(config, "rope_scaling rope_parameters");
    Json *plain = json_get(object, "main"), *compress = json_get(object, "compress");
    const bool nested = plain && compress;
    if (!nested) plain = compress = NULL;
    return read_scaling(arena, nested ? compress : object, nested, options, err) &&
           config_rules_read(arena, bases, config, options, err) &&
           (config_rules_read(arena, main_rules, plain, options, err) || error_context(err, "rope_parameters.main")) &&
           config_rules_read(arena, compress_base, compress, options, err) &&
           read_channels(config, plain, compress, options, err);
}

/* The older form, which all readers know. */
static void write_rope(const Json *description, Json *config) {
    static const ConfigRule channels[] = {{"qk_rope_head_dim", "qk-pos-emb-head-dim"}, {0}};
    rope_codec.write(description, config);
    json_object_object_del(config, "rope_parameters");
    config_rules_write(bases, description, config);
    config_rules_write(channels, description, config);
}

const ConfigCodec compressed_rope_codec = {read_rope, write_rope};
