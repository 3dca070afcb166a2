/* The table of families. A model made from flags is exported as the first that it fits. */
#include "model/families/family.h"

extern const Family llama_family, qwen2_family, mimo_family, qwen3_family, qwen3_moe_family;
extern const Family qwen3_5_family, qwen3_next_family, qwen3_5_moe_family;
extern const Family deepseek_v3_family, deepseek_v4_family, glm4_moe_lite_family, kimi_linear_family,
    bailing_hybrid_family;
extern const Family mamba2_family, nemotron_h_family, mimo_v2_flash_family;

const Family *const families[] = {
    &llama_family,
    &qwen2_family,
    &mimo_family,
    &qwen3_family,
    &qwen3_moe_family,
    &qwen3_5_family,
    &qwen3_next_family,
    &qwen3_5_moe_family,
    &deepseek_v3_family,
    &deepseek_v4_family,
    &glm4_moe_lite_family,
    &kimi_linear_family,
    &bailing_hybrid_family,
    &mamba2_family,
    &nemotron_h_family,
    &mimo_v2_flash_family,
    NULL,
};

const Family *family_of_config(Arena *arena, const Json *config, Error *err) {
    const char *type = json_get_string(config, "model_type"), *known = "braid";
    if (!type) {
        error_set(err, ERROR_USER, "it has no model_type.");
        return NULL;
    }
    for (const Family *const *family = families; *family; family++) {
        const char *wrapper = (*family)->wrapper_type;
        if (strcmp(type, (*family)->model_type) == 0 || (wrapper && strcmp(type, wrapper) == 0)) return *family;
        known = arena_printf(arena, "%s, %s", known, (*family)->model_type);
        if (wrapper) known = arena_printf(arena, "%s, %s", known, wrapper);
    }
    error_set(err, ERROR_USER, "braid does not have the model_type \"%s\".\nIt has %s.", type, known);
    return NULL;
}
