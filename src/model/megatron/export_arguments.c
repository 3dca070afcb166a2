#include "base/log.h"
#include "formats/torch.h"
#include "layers/literals.h"
#include "model/megatron/arguments.h"
#include "model/megatron/export.h"

/* The options that braid has for Hugging Face's families, and Megatron does not. */
static const char own_options[] =
    "add-attention-output-bias add-mlp-bias attention-value-head-dim attention-value-scale window-attn-by-block "
    "window-attn-in-mtp window-num-query-groups window-rotary-base window-softmax-type mla-rotary-halves "
    "mla-norm-epsilon csa-compress-ratio hca-compress-ratio mhc-epsilon rope-low-freq-factor rope-high-freq-factor "
    "yarn-attention-factor kda-low-rank-gates mamba-conv-kernel-dim disable-mamba-conv-bias add-mamba-bias "
    "mamba-dt-limit-min mamba-dt-limit-max mamba-norm-groups mamba-norm-epsilon moe-router-norm-topk-prob "
    "moe-router-group-score-topk";

/* The pattern states the first two, and the export centres the gains anew for the third. */
static const char absorbed_options[] = "mtp-stored-layers mtp-hybrid-override-pattern linear-plain-out-norm";

bool check_fits_gpt(const ModelConfig *config, bool *blocks_alike, Error *err) {
    const char *pattern = config->pattern;
    const int count = config->layer_count;
    bool fits = count % 2 == 0 && !json_object_get_boolean(json_get(config->description, "enable-hyper-connections"));
    fits = fits && !(strchr(pattern, '*') && strchr(pattern, '+')) && !(strchr(pattern, 'G') && strchr(pattern, 'K'));
    fits = fits && (!config->mtp.block || strcmp(config->mtp.block, pattern + count - 2) == 0);
    *blocks_alike = !strpbrk(pattern, "GK");
    for (int i = 0; i < count; i++) {
        fits = fits && strchr(i % 2 ? "-E" : "*+GK", pattern[i]);
        *blocks_alike &= pattern[i] == pattern[i % 2];
    }
    return fits || user_error(err,
                              "Megatron's GPT model is blocks of a mixer and an MLP, which %s is not.\n"
                              "Pass --megatron-model hybrid.",
                              config->whole_pattern);
}

/* For each block, whether its mixer (parity 0) or MLP (1) is among `marked`. */
static Json *block_marks(const char *pattern, size_t parity, const char *marked) {
    Json *marks = json_object_new_array();
    for (size_t i = parity; i < strlen(pattern); i += 2)
        json_object_array_add(marks, json_object_new_int(strchr(marked, pattern[i]) != NULL));
    return marks;
}

static void state_blocks(const ModelConfig *config, MegatronTarget target, Json *flags) {
    const char *pattern = config->pattern;
    json_object_object_del(flags, "hybrid-layer-pattern");
    json_set_int(flags, "num-layers", config->layer_count / 2);
    if (strpbrk(pattern, "GK")) {
        const char *variant = strchr(pattern, 'K') ? "kda" : "gated_delta_net";
        json_set_text(flags, "experimental-attention-variant", variant);
        json_object_object_add(flags, "linear-attention-freq", block_marks(pattern, 0, "GK"));
    }
    if (strchr(pattern, 'E') && !target.stacked)
        json_object_object_add(flags, "moe-layer-freq", block_marks(pattern, 1, "E"));
}

static void state_layers(Arena *arena, const ModelConfig *config, MegatronTarget target, Json *flags) {
    const Mtp *mtp = &config->mtp;
    const int depths = mtp->repeated && mtp->depths > 0 ? mtp->depths : mtp->stored_blocks;
    const char *pattern = config->pattern;
    for (int depth = 0; depth < depths; depth++) pattern = arena_printf(arena, "%s/%s", pattern, mtp->block);
    json_set_text(flags, "hybrid-layer-pattern", pattern);
    json_set_int(flags, "num-layers", config->layer_count);
    if (depths > 0) json_set_int(flags, "mtp-num-layers", depths);
    if (strpbrk(pattern, "+WCH")) json_set_bool(flags, "multi-latent-attention", true);
    if (target.gpt) state_blocks(config, target, flags);
}

/* Values by which braid says "none", and which Megatron does not take. */
static bool is_no_value(const ModelConfig *config, const char *name, Json *value) {
    if (strcmp(name, "rope-type") == 0) return strcmp(json_object_get_string(value), "none") == 0;
    if (strcmp(name, "moe-shared-expert-intermediate-size") == 0) return json_object_get_int64(value) == 0;
    return words_include("moe-router-num-groups moe-router-group-topk", name) &&
           json_object_get_int64(json_get(config->description, "moe-router-num-groups")) == 1;
}

/* The model as Megatron's flags state it. */
static Json *megatron_flags(Arena *arena, const ModelConfig *config, MegatronTarget target) {
    static const char of_yarn[] = "original-max-position-embeddings yarn-beta-fast yarn-beta-slow yarn-no-truncate";
    Json *flags = json_owned(arena, json_object_new_object());
    const bool latent = strpbrk(config->whole_pattern, "+WCH");
    const char *positions = json_get_string(config->description, "position-embedding-type");
    json_object_object_foreach(config->description, name, value) {
        const char *flag = name;
        if (words_include(own_options, name) || words_include(absorbed_options, name)) continue;
        if (is_no_value(config, name, value)) continue;
        if (words_include(of_yarn, name)) {
            const bool is_length = name[0] == 'o';
            if (latent ? !is_length : strcmp(positions, "yarn") != 0) continue;
            if (is_length && !latent) flag = "yarn-original-max-position-embeddings";
        }
        json_object_object_add(flags, flag, json_object_get(value));
    }
    state_layers(arena, config, target, flags);
    return flags;
}

static void put_argument(Pickler *p, const char *name, Json *value) {
    pickler_text(p, argument_name(p->arena, name));
    int64_t pair[2];
    if (strcmp(name, "window-size") == 0 && read_pair(json_object_get_string(value), &pair[0], &pair[1])) {
        pickler_sizes(p, pair, 2);
    } else {
        pickler_json(p, value);
    }
}

static void put_negated(Pickler *p, const char *argument, const Json *flags, const char *flag) {
    pickler_text(p, argument);
    pickler_bool(p, !json_object_get_boolean(json_get(flags, flag)));
}

static void put_args(Pickler *p, Json *flags, Json *own, const char *dtype) {
    static const char *const ones[] = {"tensor_model_parallel_size", "pipeline_model_parallel_size",
                                       "expert_model_parallel_size", "context_parallel_size"};
    pickler_name(p, "argparse", "Namespace");
    pickler_open(p, GROUP_ATTRIBUTES);
    json_object_object_foreach(flags, name, value) {
        put_argument(p, name, value);
    }
    put_argument(p, "layernorm_epsilon", json_get(flags, "norm-epsilon"));
    put_argument(p, "layernorm_zero_centered_gamma", json_get(flags, "apply-layernorm-1p"));
    put_negated(p, "add_bias_linear", flags, "disable-bias-linear");
    put_negated(p, "yarn_correction_range_round_to_int", flags, "yarn-no-truncate");
    for (size_t i = 0; i < COUNT(ones); i++) {
        pickler_text(p, ones[i]);
        pickler_int(p, 1);
    }
    pickler_text(p, "ckpt_format");
    pickler_text(p, "torch_dist");
    pickler_text(p, "no_save_optim");
    pickler_bool(p, true);
    pickler_text(p, "no_save_rng");
    pickler_bool(p, true);
    pickler_text(p, "params_dtype");
    torch_pickle_dtype(p, dtype);
    if (own) {
        pickler_text(p, OWN_OPTIONS_ARGUMENT);
        pickler_open(p, GROUP_DICT);
        json_object_object_foreach(own, option, setting) {
            pickler_text(p, option);
            pickler_json(p, setting);
        }
        pickler_close(p, GROUP_DICT);
    }
    pickler_close(p, GROUP_ATTRIBUTES);
}

/* The options in which the model differs from the one that the flags alone describe; NULL if there are none. */
static Json *unstated_options(Arena *arena, const ModelConfig *config, Json *flags, const char *dtype) {
    Pickler *p = pickler_new(arena);
    put_args(p, flags, NULL, dtype);
    Error unfit;
    const Pickle *args = pickle_read(arena, pickler_finish(p), &unfit);
    const Options *options = options_of_args(arena, args, &(TensorSet){0}, 0, &unfit);
    const ModelConfig *twin = options ? model_config_resolve(arena, options, 0, &unfit) : NULL;
    Json *own = json_owned(arena, json_object_new_object());
    json_object_object_foreach(config->description, name, value) {
        const bool same =
            twin ? json_object_equal(value, json_get(twin->description, name)) : json_get(flags, name) != NULL;
        if (!same && !words_include(absorbed_options, name)) json_object_object_add(own, name, json_object_get(value));
    }
    return json_object_object_length(own) > 0 ? own : NULL;
}

/* As words for a shell. With `defaults`, those that have their default are left out. */
static const char *command_line(Arena *arena, Json *flags, const Json *defaults) {
    StringList words = {0};
    json_object_object_foreach(flags, name, value) {
        if (json_object_equal(value, json_get(defaults, name))) continue;
        const bool is_truncation = strcmp(name, "yarn-no-truncate") == 0 && defaults;
        const char *flag = is_truncation ? "no-yarn-correction-range-round-to-int" : name;
        const bool is_switch = json_object_is_type(value, json_type_boolean);
        const char *text = json_object_get_string(value), *quote = strpbrk(text, "*[( ") ? "'" : "";
        /* Megatron reads some of braid's numbers, such as --rotary-base, as integers. */
        if (json_object_is_type(value, json_type_double) && text_ends_with(text, ".0"))
            text = arena_strndup(arena, text, strlen(text) - strlen(".0"));
        LIST_PUSH(arena, words,
                  is_switch ? arena_printf(arena, "--%s%s", flag, json_object_get_boolean(value) ? "" : "=false")
                            : arena_printf(arena, "--%s %s%s%s", flag, quote, text, quote));
    }
    return words_joined(arena, words, " ");
}

void pickle_megatron_args(Pickler *p, const ModelConfig *config, MegatronTarget target, const char *dtype) {
    Arena *arena = p->arena;
    Json *flags = megatron_flags(arena, config, target), *own = unstated_options(arena, config, flags, dtype);
    put_args(p, flags, own, dtype);
    Json *defaults = json_owned(arena, options_to_json(options_new(arena), TRAIT_MODEL));
    json_object_object_add(defaults, "embedding-init-method-std", json_object_get(json_get(flags, "init-method-std")));
    json_set_int(defaults, "original-max-position-embeddings", 4096);
    log_info("Megatron's %s loads it with --load DIR --finetune --dist-ckpt-strictness log_unexpected %s",
             target.gpt ? "pretrain_gpt.py" : "pretrain_hybrid.py", command_line(arena, flags, defaults));
    if (own) {
        log_warning(
            "Megatron has no flag for %s, so it would not compute this model. braid reads the checkpoint as it is.",
            command_line(arena, own, NULL));
    }
}
