#include "model/end_tokens.h"

#include "text/chat_template.h"

static void add_stated(Arena *arena, const Json *config, TokenList *tokens) {
    const Json *stated = json_get(config, "eos_token_id");
    const bool several = json_object_is_type(stated, json_type_array);
    for (size_t i = 0; i < (several ? json_object_array_length(stated) : 1); i++) {
        int64_t id;
        if (json_as_int(several ? json_object_array_get_idx(stated, i) : stated, &id))
            LIST_PUSH(arena, *tokens, (int32_t)id);
    }
}

/* `directory` is optional. */
static bool add_generation_config(Arena *arena, const char *directory, TokenList *tokens, Error *err) {
    const char *path = directory ? path_join(arena, directory, "generation_config.json") : NULL;
    if (!path || !path_exists(path)) return true;
    const Json *config = json_read_object(arena, path, err);
    add_stated(arena, config, tokens);
    return config != NULL;
}

/* A checkpoint or an adapter keeps them beside its tokenizer, apart from the origin's files. */
static bool add_earlier_runs(Arena *arena, const ModelSource *source, TokenList *tokens, Error *err) {
    const char *origins = source->origin ? source->origin->directory : NULL;
    if (origins && source->directory && strcmp(origins, source->directory) == 0) return true;
    return add_generation_config(arena, source->directory, tokens, err);
}

bool model_end_tokens(Arena *arena, const Model *model, TokenList *tokens, Error *err) {
    if (model->tokenizer) {
        LIST_PUSH(arena, *tokens, tokenizer_end_token(model->tokenizer));
        const int32_t end_of_turn = given_end_of_turn(arena, model->tokenizer);
        if (end_of_turn >= 0) LIST_PUSH(arena, *tokens, end_of_turn);
    }
    const Origin *origin = model->source.origin;
    if (origin) {
        add_stated(arena, origin->files.config, tokens);
        add_stated(arena, json_get(origin->files.config, "text_config"), tokens);
        if (!add_generation_config(arena, origin->directory, tokens, err)) return false;
    }
    return add_earlier_runs(arena, &model->source, tokens, err);
}

bool model_save_tokenizer(const Model *model, const char *directory, Error *err) {
    if (!model->tokenizer) return true;
    Arena *arena = arena_new();
    TokenList ends = {0};
    bool ok = tokenizer_save(model->tokenizer, directory, err) && add_earlier_runs(arena, &model->source, &ends, err);
    for (int64_t i = 0; i < ends.count && ok; i++)
        ok = save_end_token(arena, model->tokenizer, ends.items[i], directory, err);
    arena_free(arena);
    return ok;
}
