/* A config's rotary settings, in both generations of keys. A value inside the object beats one beside it. */
#include "layers/rotary.h"
#include "model/families/common.h"

static const ConfigRule any_type[] = {{"rope_theta", "rotary-base"}, {0}};

static const ConfigRule plain[] = {{0}};

static const ConfigRule interpolated[] = {{"factor", "rotary-seq-len-interpolation-factor"}, {0}};

static const ConfigRule llama3[] = {
    {.option = "use-rope-scaling", .value = "true"},
    {"factor", "rope-scaling-factor"},
    {"low_freq_factor", "rope-low-freq-factor"},
    {"high_freq_factor", "rope-high-freq-factor"},
    {"original_max_position_embeddings", "original-max-position-embeddings"},
    {0},
};

static const ConfigRule yarn[] = {
    {.option = "position-embedding-type", .value = "yarn"},
    {"factor", "rotary-scaling-factor"},
    {"original_max_position_embeddings", "original-max-position-embeddings"},
    {"beta_fast", "yarn-beta-fast"},
    {"beta_slow", "yarn-beta-slow"},
    {"attention_factor", "yarn-attention-factor"},
    {"truncate", "yarn-no-truncate", .negated = true},
    {0},
};

/* transformers reads these only if both are there and neither is 0. */
static const ConfigRule yarn_magnitudes[] = {{"mscale", "mscale"}, {"mscale_all_dim", "mscale-all-dim"}, {0}};

static const ConfigRule original_length[] = {
    {"max_position_embeddings", "original-max-position-embeddings"},
    {"original_max_position_embeddings", "original-max-position-embeddings"},
    {0},
};

typedef struct RopeType {
    const char *name;
    const ConfigRule *rules;
} RopeType;

enum { PLAIN, LINEAR, LLAMA3, YARN };
static const RopeType types[] = {
    [PLAIN] = {"default", plain},
    [LINEAR] = {"linear", interpolated},
    [LLAMA3] = {"llama3", llama3},
    [YARN] = {"yarn", yarn},
};

static const Json *rope_object(const Json *config) {
    const Json *scaling = json_get(config, "rope_scaling");
    return scaling ? scaling : json_get(config, "rope_parameters");
}

static const char *rope_type_name(const Json *object) {
    return json_get_string(object, json_get(object, "rope_type") ? "rope_type" : "type");
}

static bool is_nonzero(const Json *object, const char *key) {
    double value = 0;
    return json_as_number(json_get(object, key), &value) && value != 0;
}

static bool read_rope(Arena *arena, const Json *config, Options *options, Error *err) {
    const Json *object = rope_object(config);
    const char *name = rope_type_name(object);
    size_t type = 0;
    while (name && type < COUNT(types) && strcmp(types[type].name, name) != 0) type++;
    if (type == COUNT(types)) {
        return user_error(err, "the rope_type is \"%s\"; braid has default, linear, llama3 and yarn.", name);
    }
    if (type != PLAIN && !json_get(object, "factor")) return user_error(err, "the rope_type %s needs a factor.", name);
    const bool has_magnitudes = is_nonzero(object, "mscale") && is_nonzero(object, "mscale_all_dim");
    return set_from_model(options, "position-embedding-type", "rope", err) &&
           config_rules_read(arena, original_length, config, options, err) &&
           config_rules_read(arena, any_type, config, options, err) &&
           config_rules_read(arena, any_type, object, options, err) &&
           config_rules_read(arena, types[type].rules, object, options, err) &&
           (!has_magnitudes || config_rules_read(arena, yarn_magnitudes, object, options, err));
}

static void write_rope(const Json *description, Json *config) {
    size_t type = PLAIN;
    if (json_object_get_double(json_get(description, "rotary-seq-len-interpolation-factor")) > 1) type = LINEAR;
    if (json_get(description, "rope-scaling-factor")) type = LLAMA3;
    if (json_get(description, "yarn-beta-fast")) type = YARN;

    Json *object = json_object_new_object();
    json_set_text(object, "rope_type", types[type].name);
    config_rules_write(any_type, description, object);
    config_rules_write(types[type].rules, description, object);
    if (is_nonzero(description, "mscale-all-dim")) config_rules_write(yarn_magnitudes, description, object);
    json_object_object_add(config, "rope_parameters", object);
    config_rules_write(any_type, description, config); /* for readers older than transformers 5 */
    if (type != PLAIN) json_object_object_add(config, "rope_scaling", json_object_get(object));
}

const ConfigCodec rope_codec = {read_rope, write_rope};

static const ConfigRule partial[] = {{"partial_rotary_factor", "rotary-percent"}, {0}};

static bool read_partial_rope(Arena *arena, const Json *config, Options *options, Error *err) {
    return read_rope(arena, config, options, err) && config_rules_read(arena, partial, config, options, err) &&
           config_rules_read(arena, partial, rope_object(config), options, err);
}

static void write_partial_rope(const Json *description, Json *config) {
    write_rope(description, config);
    config_rules_write(partial, description, config);
    config_rules_write(partial, description, json_get(config, "rope_parameters"));
}

const ConfigCodec partial_rope_codec = {read_partial_rope, write_partial_rope};

/* MLA's softmax scale reads mscale_all_dim even where the magnitudes do not. */
static bool read_latent_scale(Arena *arena, const Json *object, Options *options, Error *err) {
    static const ConfigRule scale[] = {{"factor", "rotary-scaling-factor"}, {"mscale_all_dim", "mscale-all-dim"}, {0}};
    if (!is_nonzero(object, "mscale_all_dim")) return true;
    if (!config_rules_read(arena, scale, object, options, err)) return false;
    if (is_nonzero(object, "mscale") || json_get(object, "attention_factor")) return true;
    const double magnitude = yarn_magnitude(options_number(options, "rotary-scaling-factor"), 1);
    return set_from_model(options, "yarn-attention-factor", arena_printf(arena, "%.17g", magnitude), err);
}

static const ConfigRule pairing[] = {{"rope_interleave", "mla-rotary-halves", "true", .negated = true}, {0}};

static bool read_latent_rope(Arena *arena, const Json *config, Options *options, Error *err) {
    const Json *object = rope_object(config);
    const char *name = rope_type_name(object);
    const bool scaled = name && strcmp(name, types[PLAIN].name) != 0;
    return read_rope(arena, config, options, err) &&
           set_from_model(options, "rope-type", options_text(options, "position-embedding-type"), err) &&
           set_from_model(options, "position-embedding-type", "rope", err) &&
           config_rules_read(arena, pairing, config, options, err) &&
           (!scaled || read_latent_scale(arena, object, options, err));
}

static void write_latent_rope(const Json *description, Json *config) {
    write_rope(description, config);
    config_rules_write(pairing, description, config);
}

const ConfigCodec latent_rope_codec = {read_latent_rope, write_latent_rope};
