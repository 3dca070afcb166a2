/* Declaring a model's adapters. */
#include "base/log.h"
#include "graph/adapters.h"
#include "model/lora/adapters.h"

static bool check_without_lora(const Options *options, Error *err) {
    static const char *const flags[] = {"lora-alpha", "target-modules", "exclude-modules"};
    for (size_t i = 0; i < COUNT(flags) && !options_given(options, "lora-rank"); i++) {
        if (options_given(options, flags[i])) return user_error(err, "--%s needs --lora-rank.", flags[i]);
    }
    return true;
}

static bool check_with_lora(const Options *options, Error *err) {
    if (options_number(options, "lora-dropout") > 0)
        return user_error(
            err, "--lora-dropout is not supported: braid's adapters have no dropout.\nPass 0, or leave it out.");
    if (options_switch(options, "qk-clip"))
        return user_error(err, "--qk-clip rescales weights, which LoRA keeps frozen.\nLeave it out.");
    return !options_has(options, "decoupled-lr") ||
           user_error(err, "--decoupled-lr is for the embedding and the head, which LoRA keeps frozen.\nLeave it out.");
}

/* The first flag that describes other adapters than those that were loaded, or NULL. */
static const char *contradicting_flag(const Options *options, const AdaptedList *loaded, const AdaptedList *asked) {
    const AdaptedModule *first = &loaded->items[0];
    const double alpha = first->alpha / first->part_count;
    if (options_given(options, "lora-rank") && options_int(options, "lora-rank") != first->parts[0].rank)
        return "lora-rank";
    if (options_given(options, "lora-alpha") && (float)options_number(options, "lora-alpha") != (float)alpha)
        return "lora-alpha";
    bool same = asked->count == loaded->count;
    for (int64_t i = 0; i < asked->count && same; i++) same = asked->items[i].module == loaded->items[i].module;
    return asked->count == 0 || same ? NULL : "target-modules";
}

static bool choose_adapters(Model *model, const Options *options, Error *err) {
    Lora *lora = model->lora;
    AdaptedList asked = {0};
    const bool named = options_given(options, "target-modules") || options_given(options, "exclude-modules");
    if ((named || !lora->directory) && !adapters_of_options(model->arena, &lora->modules, options, &asked, err))
        return false;
    if (!lora->directory) {
        lora->adapted = asked;
        return true;
    }
    if (!adapters_of_directory(model->arena, lora, &lora->adapted, err))
        return error_context(err, "%s", lora->directory);
    const char *flag = contradicting_flag(options, &lora->adapted, &asked);
    return !flag || user_error(err,
                               "--%s contradicts the adapter %s.\nLeave it out to train that adapter further, or merge "
                               "it first with braid convert.",
                               flag, lora->directory);
}

/* `tensors`, with a head of the embedding's values. */
static TensorSet with_head(Arena *arena, const TensorSet *tensors, const char *embedding, const char *head) {
    TensorSet result = {0};
    for (int64_t i = 0; i < tensors->count; i++) {
        StoredTensor tensor = tensors->items[i];
        if (strcmp(tensor.name, head) != 0) LIST_PUSH(arena, result, tensor);
        if (strcmp(tensor.name, embedding) != 0) continue;
        tensor.name = head;
        LIST_PUSH(arena, result, tensor);
    }
    tensor_set_sort(&result);
    return result;
}

static const char *name_in(const WeightMap *map, const Param *param) {
    int64_t i = 0;
    while (map->items[i].pieces.items[0].param != param || map->items[i].is_copy) i++;
    return map->items[i].stored.name;
}

static void untie_origin(Model *model, const Param *embedding) {
    Arena *arena = model->arena;
    Origin *origin = arena_copy(arena, model->source.origin, sizeof *origin);
    const WeightMap map = origin_map(arena, origin, model->config, model->params);
    origin->files.tensors = with_head(arena, &origin->files.tensors, name_in(&map, embedding), HEAD_MODULE ".weight");
    Json *configs[] = {origin->files.config, json_get(origin->files.config, "text_config")};
    for (size_t i = 0; i < COUNT(configs) && configs[i]; i++) {
        json_set_bool(configs[i], "tie_word_embeddings", false);
    }
    origin->config_changed = true;
    model->source.origin = origin;
}

/* An adapter on a tied head must not change the embedding, so the head becomes a copy of it. */
static bool untie_head(Model *model, LinearModule *head, Error *err) {
    Arena *arena = model->arena;
    ModelSource *source = &model->source;
    if (source->weights.count == 0) {
        return user_error(err, "an adapter on the head parts it from the embedding, and the weights are fresh.\n"
                               "Pass --untie-embeddings-and-output-weights.");
    }
    const WeightMap map = model_source_map(arena, model);
    source->weights = with_head(arena, &source->weights, name_in(&map, head->weight),
                                source->origin_names ? HEAD_MODULE ".weight" : OUTPUT_LAYER);
    if (source->origin) untie_origin(model, head->weight);

    ModelConfig *config = arena_copy(arena, model->config, sizeof *config);
    config->tied_head = false;
    json_set_bool(config->description, "untie-embeddings-and-output-weights", true);
    model->config = config;
    stack_declare(model->params, config);
    head->weight = params_find(model->params, OUTPUT_LAYER);
    return true;
}

bool lora_attach(Model *model, const Options *options, Error *err) {
    Lora *lora = model->lora;
    if (!lora) return check_without_lora(options, err);
    lora->modules = linear_modules(model->arena, model);
    if (!check_with_lora(options, err) || !choose_adapters(model, options, err)) return false;
    LinearModule *last = lora->adapted.items[lora->adapted.count - 1].module;
    if (model->config->tied_head && strcmp(last->name, HEAD_MODULE) == 0 && !untie_head(model, last, err)) return false;

    for (int64_t i = 0; i < lora->adapted.count; i++) {
        AdaptedModule *one = &lora->adapted.items[i];
        const float scale = (float)(one->alpha / (double)adapted_rank(one));
        for (int part = 0; part < one->part_count; part++) {
            one->parts[part].adapter = adapter_declare(model->params, one->module->weight, one->parts[part].sections,
                                                       one->parts[part].rank, scale);
        }
    }
    log_info("LoRA:   rank %lld on %lld maps, %s parameters", (long long)lora->adapted.items[0].parts[0].rank,
             (long long)lora->adapted.count, human_count((double)adapters_count(model->params)).text);
    return true;
}
