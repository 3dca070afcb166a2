/* A tokenizer.json, and the files beside it. */
#include "text/byte_level.h"
#include "text/internal.h"
#include "text/named_templates.h"
#include "text/pipeline.h"
#include "text/scan.h"
#include "text/utf8.h"

enum { TOKENIZER_FILE, CONFIG_FILE, SPECIAL_TOKENS_FILE };

static const char *const file_names[] = {
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "merges.txt",     "chat_template.jinja",   "chat_template.json",      "tokenizer.model"};

typedef struct Loader {
    Arena *arena, *scratch;
    const char *path, *directory;
    Bytes *files; /* by file_names; no data where there is no such file */
    Json *config, *special_tokens;
    Tokenizer *tokenizer;
    Error *err;
} Loader;

static bool save(const Tokenizer *tokenizer, const char *directory, Error *err) {
    Arena *arena = arena_new();
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT(file_names); i++) {
        const Bytes file = tokenizer->files[i];
        ok = !file.data || file_write(path_join(arena, directory, file_names[i]), file.data, file.size, err);
    }
    arena_free(arena);
    return ok && named_templates_write(tokenizer->named_templates, directory, err);
}

static size_t file_index(const char *name) {
    size_t i = 0;
    while (i < COUNT(file_names) && strcmp(file_names[i], name) != 0) i++;
    REQUIRE(i < COUNT(file_names));
    return i;
}

Bytes tokenizer_file(const Tokenizer *tokenizer, const char *name) {
    return tokenizer->files ? tokenizer->files[file_index(name)] : (Bytes){0};
}

void tokenizer_keep_file(Arena *arena, Tokenizer *tokenizer, const char *name, Bytes content) {
    if (!tokenizer->files) tokenizer->files = ARENA_ARRAY(arena, Bytes, COUNT(file_names));
    tokenizer->files[file_index(name)] = content;
    tokenizer->save = save;
}

/* They are kept, so that a tokenizer can be saved after the checkpoint that it came from is gone. */
static bool read_files(Loader *l) {
    for (size_t i = 0; i < COUNT(file_names); i++) {
        const char *path = i == TOKENIZER_FILE ? l->path : path_join(l->scratch, l->directory, file_names[i]);
        if (i != TOKENIZER_FILE && !path_exists(path)) continue;
        const bool only_carried =
            words_include("added_tokens.json vocab.json merges.txt tokenizer.model", file_names[i]);
        if (!(only_carried ? file_map : read_valid_text)(l->arena, path, &l->files[i], l->err)) return false;
    }
    return true;
}

/* `*json` is NULL if there is no such file. */
static bool read_beside(Loader *l, const char *name, Json **json) {
    const char *path = path_join(l->scratch, l->directory, name);
    *json = NULL;
    if (!path_exists(path)) return true;
    *json = json_read_object(l->scratch, path, l->err);
    return *json != NULL;
}

/* Parses the file with a 0 in the place of the vocabulary and of the merges. */
static const Json *parse_outline(Arena *arena, Bytes text, const TokenizerFile *file) {
    const bool in_order = file->vocabulary.data < file->merges.data;
    const Bytes holes[] = {in_order ? file->vocabulary : file->merges, in_order ? file->merges : file->vocabulary};
    char *outline = arena_alloc(arena, text.size - holes[0].size - holes[1].size + COUNT(holes));
    char *end = outline;
    for (size_t i = 0; i < COUNT(holes); i++) {
        const size_t start = (size_t)(holes[i].data - text.data);
        end = mempcpy(end, text.data, start);
        *end++ = '0';
        text = bytes_between(text, start + holes[i].size, text.size);
    }
    end = mempcpy(end, text.data, text.size);
    Error ignored;
    return json_owned(arena, json_parse(outline, (size_t)(end - outline), NULL, &ignored));
}

static bool parse_file(Loader *l, TokenizerFile *file) {
    const Bytes text = l->files[TOKENIZER_FILE];
    const Bytes model = scan_member(text, "model");
    *file = (TokenizerFile){.vocabulary = scan_member(model, "vocab"), .merges = scan_member(model, "merges")};
    if (file->vocabulary.data && file->merges.data) file->json = parse_outline(l->scratch, text, file);
    if (!file->json) file->json = json_read_object(l->scratch, l->path, l->err); /* finds the line of a mistake */
    return file->json != NULL;
}

/* A byte-level token with a character that spells no byte stands for itself. */
static Bytes unspell_bytes(Arena *arena, Bytes spelling) {
    char *bytes = arena_alloc(arena, spelling.size);
    size_t size = 0;
    for (size_t at = 0; at < spelling.size; at += (size_t)utf8_length(spelling.data[at])) {
        const int byte = character_to_byte(utf8_read(spelling.data + at));
        if (byte < 0) return spelling;
        bytes[size++] = (char)byte;
    }
    return (Bytes){bytes, size};
}

static int32_t count_ids(const Pipeline *pipeline) {
    int64_t size = 0;
    for (int32_t i = 0; i < pipeline->bpe.token_count; i++) size = max_i64(size, pipeline->bpe.vocabulary[i].id + 1);
    for (int64_t i = 0; i < pipeline->added.count; i++) size = max_i64(size, pipeline->added.items[i].id + 1);
    for (int64_t i = 0; i < pipeline->before.count; i++) size = max_i64(size, pipeline->before.items[i] + 1);
    for (int64_t i = 0; i < pipeline->after.count; i++) size = max_i64(size, pipeline->after.items[i] + 1);
    return (int32_t)size;
}

static const Bytes *list_token_bytes(Arena *arena, const Pipeline *pipeline, int32_t size) {
    const Bpe *bpe = &pipeline->bpe;
    Bytes *tokens = ARENA_ARRAY(arena, Bytes, size);
    for (int32_t i = 0; i < bpe->token_count; i++) {
        const VocabularyEntry *entry = &bpe->vocabulary[i];
        tokens[entry->id] = (bpe->byte_level ? unspell_bytes : unmark_spaces)(arena, entry->spelling);
    }
    for (int byte = 0; byte <= UINT8_MAX; byte++) {
        const char value = (char)byte;
        if (bpe->fallback_ids[byte] >= 0) tokens[bpe->fallback_ids[byte]] = bytes_copy(arena, (Bytes){&value, 1});
    }
    for (int64_t i = 0; i < pipeline->added.count; i++) {
        const AddedToken *token = &pipeline->added.items[i];
        if (!tokens[token->id].data) tokens[token->id] = token->content;
    }
    return tokens;
}

/* The spelling of the token that has a role such as "eos_token"; no data if none has. */
static Bytes token_in_role(const Loader *l, const char *role) {
    const Json *token = json_get(l->config, role);
    if (!token) token = json_get(l->special_tokens, role);
    return json_bytes(json_object_is_type(token, json_type_object) ? json_get(token, "content") : token);
}

static int32_t id_in_role(const Loader *l, const char *role) {
    const Bytes spelling = token_in_role(l, role);
    return spelling.data ? pipeline_id(l->tokenizer->pipeline, spelling) : -1;
}

/* Names the end token in the saved tokenizer_config.json, which may come to lie beside another config.json. */
static void record_end_token(Loader *l) {
    const Pipeline *pipeline = l->tokenizer->pipeline;
    for (int64_t i = 0; i < pipeline->added.count; i++) {
        const AddedToken *token = &pipeline->added.items[i];
        if (token->id != l->tokenizer->end_token) continue;
        if (!l->config) l->config = json_owned(l->scratch, json_object_new_object());
        Json *spelling = json_new_bytes(token->content);
        json_object_object_add(l->config, "eos_token", spelling);
        l->files[CONFIG_FILE] = bytes_of(arena_printf(l->arena, "%s\n", json_line(l->config)));
    }
}

static bool find_end_token(Loader *l) {
    Tokenizer *tokenizer = l->tokenizer;
    const Bytes named = token_in_role(l, "eos_token");
    tokenizer->end_token = id_in_role(l, "eos_token");
    if (named.data) {
        return tokenizer->end_token >= 0 ||
               user_error(l->err, "%s lacks \"%s\", the eos_token of the files beside it.", l->path, named.data);
    }
    Json *model;
    if (!read_beside(l, "config.json", &model)) return false;
    const Json *json = json_get(model, "eos_token_id");
    if (!json) json = json_get(json_get(model, "text_config"), "eos_token_id");
    if (json_object_is_type(json, json_type_array)) json = json_object_array_get_idx(json, 0);
    if (!json) return true;
    int64_t id;
    if (!json_as_int(json, &id) || id < 0 || id >= tokenizer->size) {
        return user_error(l->err, "%s/config.json: eos_token_id is %s, but the tokenizer's ids are 0 to %d.",
                          l->directory, json_line((Json *)json), tokenizer->size - 1);
    }
    tokenizer->end_token = (int32_t)id;
    record_end_token(l);
    return true;
}

static void find_pad_token(const Loader *l) {
    static const char *const other_roles[] = {"bos_token", "unk_token", "sep_token", "cls_token", "mask_token"};
    Tokenizer *tokenizer = l->tokenizer;
    tokenizer->pad_token = id_in_role(l, "pad_token");
    tokenizer->pad_is_shared = tokenizer->pad_token == tokenizer->end_token;
    for (size_t i = 0; i < COUNT(other_roles); i++) {
        tokenizer->pad_is_shared |= tokenizer->pad_token == id_in_role(l, other_roles[i]);
    }
}

static bool load(Loader *l) {
    TokenizerFile file;
    if (!parse_file(l, &file)) return false;
    const Pipeline *pipeline = pipeline_read(l->arena, &file, l->err);
    if (!pipeline) return error_context(l->err, "%s", l->path);

    Tokenizer *tokenizer = l->tokenizer;
    if (bytes_equal(l->files[TOKENIZER_FILE], bytes_tokenizer_file(l->scratch))) {
        /* It still takes any bytes and keeps its fingerprint, so that a run can resume. */
        *tokenizer = *tokenizer_bytes(l->arena);
    } else {
        *tokenizer = (Tokenizer){
            .size = count_ids(pipeline), .fingerprint = pipeline->fingerprint, .encode = encode_by_pipeline};
        tokenizer->token_bytes = list_token_bytes(l->arena, pipeline, tokenizer->size);
    }
    tokenizer->pipeline = pipeline;
    tokenizer->files = l->files;
    tokenizer->save = save;
    if (!find_end_token(l)) return false;
    find_pad_token(l);
    return true;
}

Tokenizer *tokenizer_load(Arena *arena, const char *path, Error *err) {
    const bool is_directory = path_is_directory(path);
    Loader loader = {.arena = arena,
                     .scratch = arena_new(),
                     .path = is_directory ? path_join(arena, path, file_names[TOKENIZER_FILE]) : path,
                     .directory = is_directory ? path : path_parent(arena, path),
                     .files = ARENA_ARRAY(arena, Bytes, COUNT(file_names)),
                     .tokenizer = ARENA_NEW(arena, Tokenizer),
                     .err = err};
    const bool ok = read_files(&loader) && read_beside(&loader, file_names[CONFIG_FILE], &loader.config) &&
                    read_beside(&loader, file_names[SPECIAL_TOKENS_FILE], &loader.special_tokens) && load(&loader);
    arena_free(loader.scratch);
    if (ok) loader.tokenizer->named_templates = named_templates_read(arena, loader.directory, err);
    return loader.tokenizer->named_templates ? loader.tokenizer : NULL;
}

Tokenizer *tokenizer_of_text(Arena *arena, const char *name, Bytes text, Bytes config, Error *err) {
    Loader loader = {.arena = arena,
                     .scratch = arena_new(),
                     .path = name,
                     .files = ARENA_ARRAY(arena, Bytes, COUNT(file_names)),
                     .tokenizer = ARENA_NEW(arena, Tokenizer),
                     .err = err};
    loader.files[TOKENIZER_FILE] = text;
    loader.files[CONFIG_FILE] = config;
    loader.config = json_owned(loader.scratch, json_parse(config.data, config.size, NULL, err));
    const bool ok = loader.config && load(&loader);
    arena_free(loader.scratch);
    return ok ? loader.tokenizer : NULL;
}
