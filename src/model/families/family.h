/* A Hugging Face family is two tables: its config keys against braid's options, and its tensor names against braid's
 * parameters. Both are read in both directions. A quirk becomes a column, never a test of the family's name. */
#pragma once

#include "model/config.h"
#include "model/weight_map.h"

/* For what is not one key to one option. `write` reads a model's description (layers/settings.h). */
typedef struct ConfigCodec {
    bool (*read)(Arena *arena, const Json *config, Options *options, Error *err);
    void (*write)(const Json *description, Json *config);
} ConfigCodec;

/* A list of these ends with a zeroed rule. Later rules win.
 *     key and option: the key's value is the option's, and `value` is transformers' default for an absent key
 *     option alone:   the family always has `value`
 *     key alone:      braid can honour only `value`, and refuses any other */
typedef struct ConfigRule {
    const char *key, *option, *value;
    bool negated;
    const ConfigCodec *codec;
    const struct ConfigRule *include;
} ConfigRule;

/* A list of these ends with a zeroed rule. A final "*" stands for both "weight" and "bias". A rule whose parameter or
 * sections the model lacks is passed over. For stacked experts, a "#" in `stored` stands for an expert's number, and
 * gives a tensor for each; without one the rule names the whole stack, [experts, rows, columns]. */
typedef struct NameRule {
    const char *stored, *param;
    const char *sections, *interleave; /* see map_rows */
    bool outside;                      /* of the family's prefix */
    bool copy;                         /* some files repeat this parameter here, and then it is saved here too */
    const struct NameRule *include;
} NameRule;

typedef struct LayerNames {
    char symbol;
    const NameRule *rules;
} LayerNames;

typedef struct Family {
    const char *model_type, *architecture;
    const char *wrapper_type;   /* of a vision-language model that holds this one in its text_config */
    const char *prefix;         /* of the decoder's tensors */
    const char *wrapped_prefix; /* the same, inside that wrapper */
    int symbols_per_block;
    const ConfigRule *config;
    const NameRule *names;    /* outside the layers */
    const LayerNames *layers; /* ends with a zeroed entry */
} Family;

/* Every family; ends with NULL. */
extern const Family *const families[];

/* Refuses a config.json of an unknown family by name. */
const Family *family_of_config(Arena *arena, const Json *config, Error *err);

/* The options of the model that `config` describes. */
Options *family_read_config(Arena *arena, const Family *family, const Json *config, Error *err);

/* The config.json nearest to a model, which need not fit the family: read it back to find out. */
Json *family_write_config(Arena *arena, const Family *family, const ModelConfig *model);

/* The tensors of a model that fits the family. `prefix` is one of the family's two. */
WeightMap family_map(Arena *arena, const Family *family, const char *prefix, const ModelConfig *model,
                     const ParamStore *store);
