#include "model/megatron/arguments.h"

#include <math.h>

#include "model/names.h"
#include "options/table.h"

typedef struct Reader {
    Arena *arena;
    const Pickle *args;
    Options *options;
    OptionTable table;
    const char *pattern; /* NULL in a GPT model */
} Reader;

char *argument_name(Arena *arena, const char *flag) {
    char *name = arena_strdup(arena, flag);
    for (char *c = strchr(name, '-'); c; c = strchr(c, '-')) *c = '_';
    return name;
}

static bool is_on(const Pickle *args, const char *name) {
    int64_t value = 0;
    return pickle_int(pickle_get(args, name), &value) && value != 0;
}

/* As it would be written on a command line; NULL if it is no scalar. */
static const char *scalar_text(Arena *arena, const Pickle *value) {
    if (value->kind == PICKLE_BOOL) return value->integer ? "true" : "false";
    if (value->kind == PICKLE_INT) return arena_printf(arena, "%lld", (long long)value->integer);
    if (value->kind != PICKLE_FLOAT) return pickle_text(value);
    return isfinite(value->number) ? json_line(json_owned(arena, json_new_double(value->number))) : "inf";
}

static bool set_option(Reader *r, const Option *option, const Pickle *value, Error *err) {
    const bool is_list = value->kind == PICKLE_LIST;
    StringList words = {0};
    for (int64_t i = 0; i < (is_list ? value->items.count : 1); i++) {
        const Pickle *item = is_list ? value->items.items[i] : value;
        const char *word = scalar_text(r->arena, item);
        if (!word) {
            return user_error(err, "--%s is %s, which braid does not act on.", option->name, pickle_describe(item));
        }
        LIST_PUSH(r->arena, words, word);
    }
    if (words.count == 0) return true;
    if (option->type == OPTION_LIST) {
        Json *list = json_owned(r->arena, json_object_new_array());
        for (int64_t i = 0; i < words.count; i++) json_object_array_add(list, json_object_new_string(words.items[i]));
        return options_set_json(r->options, option->name, list, SOURCE_MODEL, err);
    }
    const char *text = words_joined(r->arena, words, ",");
    if (is_list && strcmp(option->name, "window-size") != 0) text = arena_printf(r->arena, "[%s]", text);
    /* A size that the model has no use for can be saved as 0. */
    const bool unused = strcmp(text, "0") == 0 && option->range && text_starts_with(option->range, "[1,");
    return unused || options_set(r->options, option->name, text, SOURCE_MODEL, err);
}

static const Pickle *argument_of(const Reader *r, const Option *option) {
    const StringList spellings = words_of(r->arena, option->aliases);
    const Pickle *value = pickle_get(r->args, argument_name(r->arena, option->name));
    for (int64_t i = 0; i < spellings.count && !value; i++) {
        value = pickle_get(r->args, argument_name(r->arena, spellings.items[i]));
    }
    return value;
}

/* Every run saves every argument, and Megatron reads these only in some models. */
static bool is_idle(const Reader *r, const char *name) {
    static const char of_blocks[] = "num-layers moe-layer-freq experimental-attention-variant linear-attention-freq";
    if (r->pattern && words_include(of_blocks, name)) return true;
    if (strcmp(name, "moe-layer-freq") == 0) return !is_on(r->args, "num_experts");
    if (strcmp(name, "mtp-num-layers") == 0)
        return r->pattern && !strchr(r->pattern, '/') && !pickle_get(r->args, "mtp_hybrid_override_pattern");
    if (strcmp(name, "original-max-position-embeddings") == 0) return true; /* see read_yarn */
    return text_starts_with(name, "yarn-");
}

static bool read_renamed(Reader *r, const char *flag, const char *argument, Error *err) {
    const Pickle *value = pickle_get(r->args, argument);
    return !value || set_option(r, option_find(&r->table, flag, err), value, err);
}

static bool read_negated(Reader *r, const char *flag, const char *argument, Error *err) {
    return !pickle_get(r->args, argument) ||
           options_set(r->options, flag, is_on(r->args, argument) ? "false" : "true", SOURCE_MODEL, err);
}

/* MLA and plain attention take YaRN's numbers from different arguments, and Llama 3's scaling from neither. */
static bool read_yarn(Reader *r, Error *err) {
    static const char length[] = "original-max-position-embeddings";
    if (is_on(r->args, "multi_latent_attention"))
        return read_renamed(r, length, "original_max_position_embeddings", err);
    if (!options_is(r->options, "position-embedding-type", "yarn")) return true;
    return read_renamed(r, length, "yarn_original_max_position_embeddings", err) &&
           read_renamed(r, "yarn-beta-fast", "yarn_beta_fast", err) &&
           read_renamed(r, "yarn-beta-slow", "yarn_beta_slow", err) &&
           read_negated(r, "yarn-no-truncate", "yarn_correction_range_round_to_int", err);
}

static bool has_prefix(const TensorSet *names, const char *prefix) {
    for (int64_t i = 0; i < names->count; i++) {
        if (text_starts_with(names->items[i].name, prefix)) return true;
    }
    return false;
}

/* Early hybrid models saved only the shares of their kinds of layer, but the weights show the order. */
static const char *pattern_of_weights(Arena *arena, const TensorSet *names) {
    static const struct {
        const char *module;
        char symbol;
    } kinds[] = {{"mixer.", 'M'}, {"self_attention.", '*'}, {"mlp.router.", 'E'}, {"mlp.", '-'}};
    if (!has_prefix(names, "decoder.final_norm.")) return NULL;
    char *pattern = ARENA_ARRAY(arena, char, names->count + 1);
    for (int layer = 0; layer < names->count && (layer == 0 || pattern[layer - 1]); layer++) {
        for (size_t i = 0; i < COUNT(kinds) && !pattern[layer]; i++) {
            if (has_prefix(names, arena_printf(arena, DECODER_PREFIX "%d.%s", layer, kinds[i].module)))
                pattern[layer] = kinds[i].symbol;
        }
    }
    return pattern;
}

static bool read_own_options(Reader *r, Error *err) {
    const Pickle *own = pickle_entries(pickle_get(r->args, OWN_OPTIONS_ARGUMENT));
    for (int64_t i = 0; own && i + 1 < own->items.count; i += 2) {
        const char *name = pickle_text(own->items.items[i]);
        const Option *option = option_find(&r->table, name ? name : "", err);
        if (!option || !set_option(r, option, own->items.items[i + 1], err)) return false;
    }
    return true;
}

static bool read_args(Reader *r, const TensorSet *names, int64_t vocabulary, Error *err) {
    if (!pickle_entries(r->args))
        return user_error(err, "they are %s, which braid does not act on.", pickle_describe(r->args));
    r->pattern = pickle_text(argument_of(r, option_find(&r->table, "hybrid-layer-pattern", err)));
    if (!r->pattern) r->pattern = pattern_of_weights(r->arena, names);
    if (r->pattern && !options_set(r->options, "hybrid-layer-pattern", r->pattern, SOURCE_MODEL, err)) return false;
    for (int64_t i = 0; i < r->table.count; i++) {
        const Option *option = &r->table.items[i];
        const bool of_model = option->traits & TRAIT_MODEL && !(option->traits & TRAIT_RUN);
        const Pickle *value = of_model && !is_idle(r, option->name) ? argument_of(r, option) : NULL;
        if (value && !set_option(r, option, value, err)) return false;
    }
    const char *rows = arena_printf(r->arena, "%lld", (long long)vocabulary);
    return read_negated(r, "disable-bias-linear", "add_bias_linear", err) &&
           read_renamed(r, "apply-layernorm-1p", "layernorm_zero_centered_gamma", err) && read_yarn(r, err) &&
           read_own_options(r, err) &&
           (vocabulary == 0 || options_set(r->options, "padded-vocab-size", rows, SOURCE_MODEL, err));
}

Options *options_of_args(Arena *arena, const Pickle *args, const TensorSet *names, int64_t vocabulary, Error *err) {
    Reader r = {arena, args, options_new(arena), option_table(arena)};
    return read_args(&r, names, vocabulary, err) ? r.options : NULL;
}

bool option_from_args(Arena *arena, Options *options, const char *name, const Pickle *args, Error *err) {
    Reader r = {arena, args, options, option_table(arena)};
    return read_renamed(&r, name, argument_name(arena, name), err);
}
