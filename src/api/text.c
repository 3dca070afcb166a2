/* A model's tokenizer and chat template. */
#include "api/api.h"
#include "data/conversation.h"

static bool has_tokenizer(const braid_model *handle, Error *err) {
    return handle->model->tokenizer ||
           user_error(err, "this model has no tokenizer.\nName one with --tokenizer-model.");
}

static bool encode(braid_model *model, Bytes text, bool add_special, braid_tokens *tokens, braid_error *error) {
    Error err;
    Arena *results = arena_new();
    TokenList ids = {0};
    const bool ok =
        has_tokenizer(model, &err) && tokenizer_encode(model->model->tokenizer, results, text, add_special, &ids, &err);
    *tokens = (braid_tokens){.ids = ids.items, .count = ids.count};
    return api_keep_results(model, results, ok, &err, error);
}

bool braid_encode(braid_model *model, const char *text, size_t size, braid_tokens *tokens, braid_error *error) {
    return encode(model, (Bytes){text, size}, true, tokens, error);
}

bool braid_encode_bare(braid_model *model, const char *text, size_t size, braid_tokens *tokens, braid_error *error) {
    return encode(model, (Bytes){text, size}, false, tokens, error);
}

static bool read_conversation(Arena *arena, const char *text, Conversation *conversation, Error *err) {
    Json *record = json_parse(text, strlen(text), NULL, err);
    if (!record) return error_context(err, "the conversation");
    json_owned(arena, record);
    Json *messages = json_get(record, "messages"), *variables = json_get(record, "chat_template_kwargs");
    if (!messages) return user_error(err, "a conversation must be an object with \"messages\".");
    if (variables && !json_object_is_type(variables, json_type_object))
        return user_error(err, "\"chat_template_kwargs\" must be an object.");
    if (!conversation_of(arena, messages, json_get(record, "tools"), conversation, err)) return false;
    conversation->variables = variables;
    return true;
}

bool braid_encode_chat(braid_model *model, const char *record, braid_tokens *tokens, const uint8_t **loss_mask,
                       braid_error *error) {
    Error err;
    Arena *results = arena_new();
    const Tokenizer *tokenizer = model->model->tokenizer;
    Conversation conversation;
    TokenList ids = {0};
    uint8_t *mask = NULL;
    const bool ok = read_conversation(results, record, &conversation, &err) &&
                    (loss_mask ? chat_document(tokenizer, results, &conversation, &ids, &mask, &err)
                               : chat_prompt(tokenizer, results, &conversation, NULL, &ids, &err));
    *tokens = (braid_tokens){.ids = ids.items, .count = ids.count};
    if (loss_mask) *loss_mask = mask;
    return api_keep_results(model, results, ok, &err, error);
}

const char *braid_decode(braid_model *model, const int32_t *ids, int64_t count, size_t *size, braid_error *error) {
    Error err;
    Arena *results = arena_new();
    Bytes text = {0};
    const bool ok = has_tokenizer(model, &err) && model_check_ids(model->model, ids, count, &err);
    if (ok) text = tokenizer_decode(model->model->tokenizer, results, &(TextDecoder){0}, ids, count, true);
    if (size) *size = text.size;
    api_keep_results(model, results, ok, &err, error);
    return text.data;
}
