/* A Hugging Face family is two tables: its config keys against braid's options, and its tensor names against braid's
 * parameters. Both are read in both directions. A quirk becomes a column, never a test of the family's name. */
#pragma once

#include "model/config.h"
#include "model/weight_map.h"

/* For what is not one key to one option. `write` reads a model's description (layers/settings.h). */
typedef struct ConfigCodec {
    bool (*read)(Arena *arena, const Json *config, Options *options, Error *err);
    void (*write)(const Json *description, Json *config); /* NULL for keys that are only read */
} ConfigCodec;

/* How a key speaks of the pattern, in a family whose every block is a mixer and then an MLP or experts. */
typedef enum BlockForm {
    BLOCKS_COUNT = 1,       /* so many blocks, each of the two `symbols`; a later rule must replace a "?" */
    BLOCKS_NAMED,           /* a list with one of `names` for each block; they stand for `symbols`, in order */
    BLOCKS_LISTED,          /* the numbers of the blocks that have symbols[0] */
    BLOCKS_LISTED_FROM_ONE, /* the same, counting from 1 */
    BLOCKS_FIRST,           /* so many leading blocks have symbols[0], and the others symbols[1] */
    BLOCKS_EVERY,           /* the last of each group of so many has symbols[0], and the others symbols[1] */
    BLOCKS_EVERY_AND_REST,  /* the same, but those past the last full group have symbols[0] too */
} BlockForm;

typedef enum BlockHalf { BLOCK_MIXER, BLOCK_MLP } BlockHalf;

typedef struct BlockKinds {
    BlockForm form;
    const char *symbols;
    BlockHalf half;
    const char *names;
} BlockKinds;

/* For ConfigRule.required: whatever layers the model has. */
#define ALWAYS ""

/* A list of these ends with a zeroed rule. Later rules win.
 *     key and option: the key's value is the option's, and `value` is transformers' default for an absent key
 *     option alone:   the family always has `value`
 *     key alone:      braid can honour only `value`, and refuses any other
 *     key and blocks: the key sets symbols of the pattern, and `value` is the default again
 * A key may have several spellings, parted by spaces: the first that is present is read, and the first is written.
 * "a.b" is the key b inside the object a. */
typedef struct ConfigRule {
    const char *key, *option, *value;
    const char *required; /* a model with one of these layers is refused without the key */
    const char *times;    /* the option is this earlier rule's key times `key`; a product of 0 gives it no value */
    bool negated;
    bool nullable; /* null says that the option has no value: it meets `required`, and is written */
    BlockKinds blocks;
    const ConfigCodec *codec;
    const struct ConfigRule *include;
} ConfigRule;

/* A copy repeats a parameter from outside the layers. It is ignored on load, and saved with the current values. */
typedef enum Copy {
    COPY_RARE = 1, /* saved only if it was read */
    COPY_USUAL,    /* saved for a model with fresh weights too */
} Copy;

/* A list of these ends with a zeroed rule. A rule whose parameter or sections the model lacks is passed over.
 * `stored` may have several spellings, parted by spaces: the one that the files have is used, or else the first.
 * A final "*" stands for both "weight" and "bias". For stacked experts, a "#" stands for an expert's number, and gives
 * a tensor for each; without one the rule names the whole stack, [experts, rows, columns]. */
typedef struct NameRule {
    const char *stored, *param;
    const char *sections, *interleave; /* see map_rows */
    bool outside;                      /* of the family's prefix */
    bool swapped_halves;               /* each row has its second half first */
    int axes_before, axes_after;       /* of size 1, around the parameter's shape */
    Copy copy;
    const struct NameRule *include;
    const char *under;                  /* what the included rules' stored names follow */
    const struct NameRule *alternative; /* in place of `include`, where the files have its first tensor */
} NameRule;

typedef struct LayerNames {
    char symbol;
    const NameRule *rules;
} LayerNames;

/* Where a family keeps its depths of multi-token prediction. In a prefix, "#" is a block's number, counted over the
 * blocks of all depths. A family whose `prefix` has none can have only one depth. */
typedef struct MtpLayout {
    const char *count_key;    /* believed only where there are no weights: otherwise the tensors tell */
    const char *block;        /* a depth's symbols; NULL if a ConfigRule sets mtp-hybrid-override-pattern */
    const char *prefix;       /* of `names`, at a depth's first block, and of `final_norm`, at its last */
    const char *block_prefix; /* of the layers; NULL: the same */
    bool outside;             /* of the family's prefix */
    bool after_decoder;       /* the numbers go on from those of the decoder's blocks */
    const NameRule *names;    /* the first rule's tensor shows that a depth is there */
    const char *final_norm;
    const LayerNames *layers; /* optional: those that are named otherwise than in the decoder */
} MtpLayout;

static inline int mtp_most_depths(const MtpLayout *mtp) {
    return strchr(mtp->prefix, '#') ? MAX_MTP_DEPTHS : 1;
}

/* A part of a linear map's name that transformers replaces on loading. A list of these ends with a zeroed entry. */
typedef struct Renaming {
    const char *stored, *module;
} Renaming;

typedef struct Family {
    const char *model_type, *architecture;
    const char *wrapper_type; /* of a vision-language model that holds this one in its text_config */
    const char *prefix;       /* of the decoder's tensors */
    const char *other_prefix; /* optional: the same where a tensor starts with it, as inside that wrapper */
    int symbols_per_block;
    const ConfigRule *config;
    const NameRule *names;       /* outside the layers */
    const LayerNames *layers;    /* ends with a zeroed entry */
    const MtpLayout *mtp;        /* optional */
    const Renaming *in_memory;   /* optional: PEFT's adapters have these names */
    const char *refused_by_peft; /* optional: a linear map on which PEFT takes no adapter */
} Family;

/* A model of a family, as its files give it. */
typedef struct FamilyFiles {
    const Family *family;
    Json *config;
    TensorSet tensors; /* empty for a config.json alone */
} FamilyFiles;

/* Every family; ends with NULL. */
extern const Family *const families[];

/* Refuses a config.json of an unknown family by name. */
const Family *family_of_config(Arena *arena, const Json *config, Error *err);

/* The options of the model that the files describe. */
Options *family_read_config(Arena *arena, const FamilyFiles *files, Error *err);

/* The config.json nearest to a model, which need not fit the family: read it back to find out. */
Json *family_write_config(Arena *arena, const Family *family, const ModelConfig *model);

/* The tensors of a model that fits the family, in the spellings and forms that the files have. */
WeightMap family_map(Arena *arena, const FamilyFiles *files, const ModelConfig *model, const ParamStore *store);

/* How many MTP depths have tensors, in a model whose decoder and whose depths have so many layers. */
int family_count_depths(Arena *arena, const FamilyFiles *files, int decoder_layers, int depth_layers);

/* What the names of the layers' tensors start with, in the decoder and in MTP. */
StringList family_layer_stems(Arena *arena, const FamilyFiles *files);
