/* Opening and exporting a model, its tokenizer, and generating. */
#include "api/api.h"
#include "generate/generator.h"
#include "model/export.h"

static bool load(braid_model *handle, const char *const *flags, int count, bool trainable, Error *err) {
    handle->options = options_new(handle->arena);
    if (!options_parse(handle->options, COMMAND_TRAIN | COMMAND_GENERATE, count, flags, err)) return false;
    handle->model = model_load(handle->arena, handle->options, trainable ? NEED_OPTIMISER : NEED_WEIGHTS, err);
    if (!handle->model || !trainable) return handle->model != NULL;
    if (options_switch(handle->options, "qk-clip") || options_has(handle->options, "decoupled-lr")) {
        return user_error(err, "--qk-clip and --decoupled-lr act in whole runs, and not in braid_step.");
    }
    handle->optimiser =
        optimiser_new(handle->arena, handle->model->params, handle->model->workspace, handle->options, err);
    return handle->optimiser != NULL;
}

braid_model *braid_open(const char *const *flags, int count, bool trainable, braid_error *error) {
    Error err;
    Arena *arena = arena_new();
    braid_model *handle = ARENA_NEW(arena, braid_model);
    handle->arena = arena;
    if (api_result(load(handle, flags, count, trainable, &err), &err, error)) return handle;
    braid_close(handle);
    return NULL;
}

void braid_close(braid_model *model) {
    if (!model) return;
    arena_free(model->results);
    arena_free(model->batch_memory);
    arena_free(model->arena);
}

int64_t braid_vocabulary_size(const braid_model *model) {
    return model->model->config->vocabulary;
}

bool braid_export(braid_model *model, const char *directory, braid_error *error) {
    Error err;
    return api_result(directory_check_unused(directory, &err) && model_export(model->model, directory, &err), &err,
                      error);
}

/* The old results are freed only now, since they may have been this call's input. */
static bool keep_results(braid_model *handle, Arena *results, bool ok, const Error *err, braid_error *error) {
    arena_free(handle->results);
    handle->results = results;
    return api_result(ok, err, error);
}

static bool has_tokenizer(const braid_model *handle, Error *err) {
    return handle->model->tokenizer ||
           user_error(err, "this model has no tokenizer.\nName one with --tokenizer-model.");
}

bool braid_encode(braid_model *model, const char *text, size_t size, braid_tokens *tokens, braid_error *error) {
    Error err;
    Arena *results = arena_new();
    TokenList ids = {0};
    const bool ok = has_tokenizer(model, &err) &&
                    tokenizer_encode(model->model->tokenizer, results, (Bytes){text, size}, true, &ids, &err);
    *tokens = (braid_tokens){.ids = ids.items, .count = ids.count};
    return keep_results(model, results, ok, &err, error);
}

const char *braid_decode(braid_model *model, const int32_t *ids, int64_t count, size_t *size, braid_error *error) {
    Error err;
    Arena *results = arena_new();
    Bytes text = {0};
    const bool ok = has_tokenizer(model, &err) && model_check_ids(model->model, ids, count, &err);
    if (ok) text = tokenizer_decode(model->model->tokenizer, results, &(TextDecoder){0}, ids, count, true);
    if (size) *size = text.size;
    keep_results(model, results, ok, &err, error);
    return text.data;
}

bool braid_generate(braid_model *model, const int32_t *prompt, int64_t count, uint64_t seed, braid_tokens *tokens,
                    braid_error *error) {
    Error err;
    Arena *results = arena_new();
    Completion completion = {.prompt = prompt, .prompt_length = count};
    Generation generation;
    bool ok = (count > 0 || user_error(&err, "the prompt is empty.")) &&
              model_check_ids(model->model, prompt, count, &err) &&
              generation_resolve(results, model->model, model->options, &generation, &err);
    generation.seed = seed;
    model->forward = NULL;
    ok = ok && generate(results, model->model, &generation, &completion, 1, &err);
    *tokens = (braid_tokens){completion.tokens.items, completion.logprobs.items, completion.tokens.count};
    return keep_results(model, results, ok, &err, error);
}
