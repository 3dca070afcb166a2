/* PEFT's adapter_config.json. */
#include <math.h>
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "model/lora/adapters.h"

static bool is_set(Json *value) {
    if (json_object_is_type(value, json_type_array)) return json_length(value) > 0;
    return json_object_is_type(value, json_type_object) || json_object_get_boolean(value);
}

bool peft_config_check(const Json *config, Error *err) {
    /* Each makes an adapter something other than W + scale B A on an unchanged W. */
    static const char *const variants[] = {"use_dora",
                                           "use_qalora",
                                           "use_bdlora",
                                           "lora_bias",
                                           "arrow_config",
                                           "kasa_config",
                                           "layer_replication",
                                           "modules_to_save",
                                           "alora_invocation_tokens",
                                           "trainable_token_indices"};
    static const char *const changing_base[] = {"pissa", "olora", "corda", "loftq", "lora_ga", "astra"};
    const char *type = json_get_string(config, "peft_type"), *init = json_get_string(config, "init_lora_weights");
    if (!type || strcmp(type, "LORA") != 0)
        return user_error(err, "its peft_type is %s, but braid reads only LORA.", type ? type : "missing");
    for (size_t i = 0; i < COUNT(variants); i++) {
        if (!is_set(json_get(config, variants[i]))) continue;
        return user_error(err, "it sets %s, but braid reads only plain LoRA.\nMerge it with PEFT.", variants[i]);
    }
    for (size_t i = 0; i < COUNT(changing_base) && init; i++) {
        if (!text_starts_with(init, changing_base[i])) continue;
        return user_error(err, "its init_lora_weights, %s, changes the base's weights.\nMerge it with PEFT.", init);
    }
    return true;
}

/* As PEFT does: the pattern, in Python's syntax, matches the name from its start or from a dot, to its end. */
static bool pattern_matches(Arena *arena, const char *pattern, const char *name, bool *matches, Error *err) {
    int problem;
    PCRE2_SIZE place;
    const char *whole = arena_printf(arena, "^(.*\\.)?(%s)$", pattern);
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)whole, PCRE2_ZERO_TERMINATED, 0, &problem, &place, NULL);
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    const int status = pcre2_match(code, (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED, 0, 0, match, NULL); /* takes NULL */
    pcre2_match_data_free(match);
    pcre2_code_free(code);
    *matches = status >= 0;
    return *matches || status == PCRE2_ERROR_NOMATCH ||
           user_error(err, "the regular expression %.200s of alpha_pattern is malformed, or takes too long.", pattern);
}

static bool find_alpha(Arena *arena, const Json *config, const char *name, const Json **alpha, Error *err) {
    Json *patterns = json_get(config, "alpha_pattern");
    *alpha = json_get(config, "lora_alpha");
    if (!json_object_is_type(patterns, json_type_object)) return true;
    json_object_object_foreach(patterns, pattern, value) {
        bool matches;
        if (!pattern_matches(arena, pattern, name, &matches, err)) return false;
        if (!matches) continue;
        *alpha = value;
        break;
    }
    return true;
}

bool peft_config_scale(const Json *config, const char *name, int64_t rank, double *scale, Error *err) {
    Arena *arena = arena_new();
    const Json *stated;
    const bool found = find_alpha(arena, config, name, &stated, err);
    arena_free(arena);
    if (!found) return false;
    double alpha;
    if (!json_as_number(stated, &alpha) || !isfinite(alpha)) return user_error(err, "lora_alpha must be a number.");
    *scale = alpha / (is_set(json_get(config, "use_rslora")) ? sqrt((double)rank) : (double)rank);
    return true;
}

bool peft_config_wraps(const Json *config, const char *name) {
    Json *targets = json_get(config, "target_parameters");
    for (size_t i = 0; i < json_length(targets); i++) {
        Json *target = json_object_array_get_idx(targets, i);
        if (target && name_ends_with(name, json_object_get_string(target))) return true;
    }
    return false;
}

/* transformers has no layers for multi-token prediction. */
static bool is_in_transformers(const LinearModule *module) {
    return !name_is_in_mtp(module->weight->name);
}

/* Whether PEFT, given `pattern` among the targets of this one's kind, takes nothing that is not to be adapted so. */
static bool names_only_adapted(Arena *arena, const Lora *lora, const bool *adapted, bool wrapped, const char *pattern) {
    for (int64_t i = 0; i < lora->modules.list.count; i++) {
        const LinearModule *other = &lora->modules.list.items[i];
        const bool wanted = adapted[i] && (other->parameter != NULL) == wrapped;
        if (!wanted && is_in_transformers(other) && module_parts_named(arena, other, pattern)) return false;
    }
    return true;
}

/* The shortest ends of names that stand for just the adapted modules: "q_proj", else "self_attn.q_proj", and so on. */
static Json *target_names(Arena *arena, const Lora *lora, bool wrapped) {
    bool *adapted = ARENA_ARRAY(arena, bool, lora->modules.list.count);
    for (int64_t i = 0; i < lora->adapted.count; i++)
        adapted[lora->adapted.items[i].module - lora->modules.list.items] = true;
    StringList names = {0};
    Json *list = json_object_new_array();
    for (int64_t i = 0; i < lora->adapted.count; i++) {
        const LinearModule *module = lora->adapted.items[i].module;
        const char *full = module_full_name(arena, module), *end = module->name + strlen(module->name);
        bool listed = (module->parameter != NULL) != wrapped || !is_in_transformers(module);
        for (int64_t n = 0; n < names.count; n++) listed |= name_ends_with(full, names.items[n]);
        while (!listed) {
            do end--;
            while (end > module->name && end[-1] != '.');
            const char *pattern = full + (end - module->name);
            listed = end == module->name || names_only_adapted(arena, lora, adapted, wrapped, pattern);
            if (!listed) continue;
            LIST_PUSH(arena, names, pattern);
            json_object_array_add(list, json_object_new_string(pattern));
        }
    }
    return list;
}

static Json *plain_number(double value) {
    const bool whole = value == floor(value) && fabs(value) <= INT32_MAX;
    return whole ? json_object_new_int((int32_t)value) : json_new_double(value);
}

Json *peft_config_of(Arena *arena, const Lora *lora) {
    const AdaptedModule *first = &lora->adapted.items[0];
    Json *ranks = json_object_new_object(), *alphas = json_object_new_object();
    for (int64_t i = 0; i < lora->adapted.count; i++) {
        const AdaptedModule *one = &lora->adapted.items[i];
        const char *name = module_full_name(arena, one->module);
        if (adapted_rank(one) != adapted_rank(first)) json_set_int(ranks, name, adapted_rank(one));
        if (one->alpha != first->alpha) json_object_object_add(alphas, name, plain_number(one->alpha));
    }
    Json *config = json_owned(arena, json_object_new_object()), *wrapped = target_names(arena, lora, true);
    json_set_text(config, "peft_type", "LORA");
    json_set_text(config, "task_type", "CAUSAL_LM");
    json_set_text(config, "base_model_name_or_path", lora->base_name);
    json_set_int(config, "r", adapted_rank(first));
    json_object_object_add(config, "lora_alpha", plain_number(first->alpha));
    json_object_object_add(config, "rank_pattern", ranks);
    json_object_object_add(config, "alpha_pattern", alphas);
    json_object_object_add(config, "target_modules", target_names(arena, lora, false));
    json_object_object_add(config, "target_parameters", wrapped);
    if (json_object_array_length(wrapped) == 0) json_object_object_del(config, "target_parameters");
    json_set_int(config, "lora_dropout", 0);
    json_set_text(config, "bias", "none");
    json_set_bool(config, "inference_mode", true);
    return config;
}
