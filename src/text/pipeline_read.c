/* Turns the parts of a tokenizer.json into stages. */
#include "text/fields.h"
#include "text/internal.h"
#include "text/pattern.h"
#include "text/pipeline.h"
#include "text/utf8.h"

#define GPT2_PATTERN "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

typedef struct Reader {
    Arena *arena;
    Pipeline *pipeline;
    bool byte_level, has_template;
    Error *err;
} Reader;

typedef struct PartType {
    const char *name;
    bool (*read)(Reader *r, const Json *json); /* NULL: it changes no id */
} PartType;

/* A key of the file, whose value is one object with a "type", or a Sequence of them. */
typedef struct Part {
    const char *key, *sequence_key;
    PartType types[7];
} Part;

static void add_to_fingerprint(Reader *r, uint64_t number, Bytes text) {
    r->pipeline->fingerprint = hash_bytes(random_bits(r->pipeline->fingerprint, number), text);
}

static bool add_stage(Reader *r, Stage stage) {
    Pipeline *pipeline = r->pipeline;
    if (r->byte_level) return user_error(r->err, "it is not supported after ByteLevel.");
    if (pipeline->stage_count == MAX_STAGES) return user_error(r->err, "there are more than %d steps.", MAX_STAGES);
    pipeline->stages[pipeline->stage_count++] = stage;
    return true;
}

static bool add_rewrite(Reader *r, Rewrite rewrite) {
    add_to_fingerprint(r, rewrite.kind, rewrite.old);
    add_to_fingerprint(r, rewrite.kind, rewrite.text);
    return add_stage(r, (Stage){.rewrite = rewrite});
}

static bool add_split(Reader *r, const char *pattern, SplitBehavior behavior, bool invert) {
    add_to_fingerprint(r, 2 * (uint64_t)behavior + invert, bytes_of(pattern));
    const Cutter cutter = {.regex = regex_compile(r->arena, pattern, r->err), .behavior = behavior, .invert = invert};
    return cutter.regex && add_stage(r, (Stage){.cuts = true, .cutter = cutter});
}

static bool read_text(Reader *r, const Json *json, const char *key, Bytes *text) {
    if (!field_text(r->arena, json, key, text, r->err)) return false;
    return utf8_valid_length(*text) == text->size || user_error(r->err, "\"%s\" is not valid UTF-8.", key);
}

/* The index of the field's value among `choices`, which end with NULL; -1 after an error. */
static int read_choice(Reader *r, const Json *json, const char *key, const char *const *choices) {
    Bytes value;
    if (!read_text(r, json, key, &value)) return -1;
    for (int i = 0; choices[i]; i++) {
        if (strcmp(value.data, choices[i]) == 0) return i;
    }
    error_set(r->err, ERROR_USER, "\"%s\" is \"%s\", which is not supported.", key, value.data);
    return -1;
}

static bool read_nfc(Reader *r, const Json *json) {
    return add_rewrite(r, rewrite_normal_form(r->arena, REWRITE_NFC));
}

static bool read_nfkc(Reader *r, const Json *json) {
    return add_rewrite(r, rewrite_normal_form(r->arena, REWRITE_NFKC));
}

static bool read_prepend(Reader *r, const Json *json) {
    Rewrite rewrite = {.kind = REWRITE_PREPEND};
    return read_text(r, json, "prepend", &rewrite.text) && add_rewrite(r, rewrite);
}

static bool read_replace(Reader *r, const Json *json) {
    const Json *pattern = json_get(json, "pattern");
    if (json_bytes(json_get(pattern, "String")).size == 0) {
        return user_error(r->err, "only a String pattern that is not empty is supported.");
    }
    Rewrite rewrite = {.kind = REWRITE_REPLACE};
    return read_text(r, pattern, "String", &rewrite.old) && read_text(r, json, "content", &rewrite.text) &&
           add_rewrite(r, rewrite);
}

static bool read_byte_level(Reader *r, const Json *json) {
    bool add_space = true;
    bool use_regex = true;
    if (r->byte_level) return user_error(r->err, "it is supported only once.");
    if (!field_switch(json, "add_prefix_space", &add_space, r->err)) return false;
    if (!field_switch(json, "use_regex", &use_regex, r->err)) return false;
    if (add_space && !add_rewrite(r, (Rewrite){REWRITE_ENSURE_PREFIX, .text = bytes_of(" ")})) return false;
    if (use_regex && !add_split(r, GPT2_PATTERN, SPLIT_ISOLATED, false)) return false;
    r->byte_level = true;
    return true;
}

static bool read_split(Reader *r, const Json *json) {
    static const char *const behaviors[] = {"Isolated",       "Removed",    "MergedWithPrevious",
                                            "MergedWithNext", "Contiguous", NULL};
    const Json *pattern = json_get(json, "pattern");
    const bool literal = json_get(pattern, "String") != NULL;
    const int behavior = read_choice(r, json, "behavior", behaviors);
    bool invert = false;
    Bytes source;
    if (behavior < 0 || !field_switch(json, "invert", &invert, r->err)) return false;
    if (!read_text(r, pattern, literal ? "String" : "Regex", &source)) return false;
    return add_split(r, literal ? pattern_quote(r->arena, source) : source.data, (SplitBehavior)behavior, invert);
}

static bool read_digits(Reader *r, const Json *json) {
    bool individual = false;
    return field_switch(json, "individual_digits", &individual, r->err) &&
           add_split(r, "\\p{Numeric}", individual ? SPLIT_ISOLATED : SPLIT_CONTIGUOUS, false);
}

static bool read_metaspace(Reader *r, const Json *json) {
    enum { ALWAYS, FIRST, NEVER };
    static const char *const schemes[] = {"always", "first", "never", NULL};
    static const char *const marks[] = {SPACE_MARK, NULL};
    const int scheme = json_get(json, "prepend_scheme") ? read_choice(r, json, "prepend_scheme", schemes) : ALWAYS;
    bool add_space = true;
    bool split = true;
    if (scheme < 0 || read_choice(r, json, "replacement", marks) < 0) return false;
    if (!field_switch(json, "add_prefix_space", &add_space, r->err)) return false;
    if (!field_switch(json, "split", &split, r->err)) return false;

    const Bytes mark = bytes_of(SPACE_MARK);
    const Rewrite prefix = {scheme == FIRST ? REWRITE_ENSURE_FIRST_PREFIX : REWRITE_ENSURE_PREFIX, .text = mark};
    if (!add_rewrite(r, (Rewrite){REWRITE_REPLACE, bytes_of(" "), mark})) return false;
    if (add_space && scheme != NEVER && !add_rewrite(r, prefix)) return false;
    return !split || add_split(r, SPACE_MARK, SPLIT_MERGED_WITH_NEXT, false);
}

static bool read_template_ids(Reader *r, const Json *special, TokenList *side) {
    const Json *ids;
    if (!field_list(special, "ids", &ids, r->err)) return false;
    for (size_t i = 0; i < json_object_array_length(ids); i++) {
        int64_t id;
        if (!json_as_int(json_object_array_get_idx(ids, i), &id) || id < 0 || id >= MAX_VOCABULARY) {
            return user_error(r->err, "\"ids\" must be from 0 to %d.", MAX_VOCABULARY - 1);
        }
        LIST_PUSH(r->arena, *side, (int32_t)id);
        add_to_fingerprint(r, (uint64_t)id, bytes_of(side == &r->pipeline->before ? "before" : "after"));
    }
    return true;
}

static bool read_template(Reader *r, const Json *json) {
    if (r->has_template) return user_error(r->err, "it is supported only once.");
    r->has_template = true;
    const Json *items;
    if (!field_list(json, "single", &items, r->err)) return false;
    int texts = 0;
    for (size_t i = 0; i < json_object_array_length(items); i++) {
        const Json *item = json_object_array_get_idx(items, i);
        const char *name = json_get_string(json_get(item, "SpecialToken"), "id");
        if (!name) {
            texts++;
            continue;
        }
        TokenList *side = texts == 0 ? &r->pipeline->before : &r->pipeline->after;
        if (!read_template_ids(r, json_get(json_get(json, "special_tokens"), name), side)) {
            return error_context(r->err, "special token \"%s\"", name);
        }
    }
    return texts == 1 || user_error(r->err, "\"single\" holds the text %d times, but only once is supported.", texts);
}

/* Decoding undoes the spelling of the vocabulary, and no other replacement. */
static bool read_decoder_replace(Reader *r, const Json *json) {
    return read_choice(r, json_get(json, "pattern"), "String", (const char *const[]){SPACE_MARK, NULL}) == 0 &&
           read_choice(r, json, "content", (const char *const[]){" ", NULL}) == 0;
}

static const Part normalizer = {
    "normalizer",
    "normalizers",
    {{"NFC", read_nfc}, {"NFKC", read_nfkc}, {"Prepend", read_prepend}, {"Replace", read_replace}}};
static const Part pre_tokenizer = {
    "pre_tokenizer",
    "pretokenizers",
    {{"ByteLevel", read_byte_level}, {"Split", read_split}, {"Digits", read_digits}, {"Metaspace", read_metaspace}}};
static const Part post_processor = {
    "post_processor", "processors", {{"TemplateProcessing", read_template}, {"ByteLevel"}}};
static const Part decoder = {
    "decoder",
    "decoders",
    {{"ByteLevel"}, {"Metaspace"}, {"Replace", read_decoder_replace}, {"ByteFallback"}, {"Fuse"}, {"Strip"}}};

static bool read_step(Reader *r, const Part *part, const Json *json) {
    const char *name = json_get_string(json, "type");
    if (!name) return user_error(r->err, "\"type\" must be a string.");
    if (strcmp(name, "Sequence") == 0) {
        const Json *steps;
        bool ok = field_list(json, part->sequence_key, &steps, r->err);
        for (size_t i = 0; ok && i < json_object_array_length(steps); i++) {
            ok = read_step(r, part, json_object_array_get_idx(steps, i));
        }
        return ok;
    }
    const char *known = "";
    for (const PartType *type = part->types; type->name; type++) {
        if (strcmp(name, type->name) == 0)
            return !type->read || type->read(r, json) || error_context(r->err, "%s", name);
        known = arena_printf(r->arena, "%s%s, ", known, type->name);
    }
    return user_error(r->err, "%s is not supported, only %sand Sequence.", name, known);
}

static bool read_part(Reader *r, const Part *part, const Json *file) {
    const Json *json = json_get(file, part->key);
    return !json || read_step(r, part, json) || error_context(r->err, "%s", part->key);
}

int32_t pipeline_id(const Pipeline *pipeline, Bytes spelling) {
    for (int64_t i = 0; i < pipeline->added.count; i++) {
        if (bytes_equal(pipeline->added.items[i].content, spelling)) return pipeline->added.items[i].id;
    }
    return bpe_id(&pipeline->bpe, spelling);
}

/* What the stages from 1 to before `end` make of an added token. */
static Bytes normalize_token(Reader *r, Bytes text, int end) {
    for (int stage = 1; stage < end && text.size > 0; stage++) {
        text = rewrite_token(r->arena, &r->pipeline->stages[stage].rewrite, text);
    }
    return text;
}

static bool read_added_token(Reader *r, const Json *json, AddedToken *token, bool *normalized) {
    return read_text(r, json, "content", &token->content) && field_switch(json, "normalized", normalized, r->err) &&
           field_switch(json, "single_word", &token->single_word, r->err) &&
           field_switch(json, "special", &token->special, r->err) &&
           field_switch(json, "lstrip", &token->strips_left, r->err) &&
           field_switch(json, "rstrip", &token->strips_right, r->err);
}

/* Fills stage 0, and `normalized_stage` after the normalizers. Like the tokenizers package, this numbers the tokens
 * that the vocabulary lacks in order, whatever ids the file gives them. */
static bool read_added_tokens(Reader *r, const Json *file, int normalized_stage) {
    Pipeline *pipeline = r->pipeline;
    const Json *list;
    if (!json_get(file, "added_tokens")) return true;
    if (!field_list(file, "added_tokens", &list, r->err)) return false;
    LIST(AddedToken) searched[2] = {0}; /* before and after normalization */
    int32_t next_id = pipeline->bpe.token_count;
    for (size_t i = 0; i < json_object_array_length(list); i++) {
        AddedToken token = {0};
        bool normalized = false;
        if (!read_added_token(r, json_object_array_get_idx(list, i), &token, &normalized)) {
            return error_context(r->err, "added token %zu", i + 1);
        }
        if (token.content.size == 0) continue;
        token.id = pipeline_id(pipeline, token.content);
        if (token.id < 0) token.id = next_id++;
        LIST_PUSH(r->arena, pipeline->added, token);
        const int32_t traits[] = {token.id, normalized, token.single_word, token.strips_left, token.strips_right};
        add_to_fingerprint(r, hash_bytes(0, (Bytes){(const char *)traits, sizeof traits}), token.content);
        if (normalized) token.content = normalize_token(r, token.content, normalized_stage);
        if (token.content.size > 0) LIST_PUSH(r->arena, searched[normalized], token);
    }
    for (int i = 0; i < 2; i++) {
        if (searched[i].count == 0) continue;
        pipeline->stages[i * normalized_stage].cutter.added =
            added_trie_new(r->arena, searched[i].items, searched[i].count);
    }
    return true;
}

static void drop_idle_stages(Pipeline *pipeline) {
    int count = 0;
    for (int i = 0; i < pipeline->stage_count; i++) {
        const Stage stage = pipeline->stages[i];
        if (!stage.cuts || stage.cutter.added || stage.cutter.regex) pipeline->stages[count++] = stage;
    }
    pipeline->stage_count = count;
}

/* SentencePiece's files leave a whole text as one word. If no token has a space mark after another character, no merge
 * crosses such a place, so a cut there changes no id, and lets the word cache and the threads work. */
static bool cut_before_space_marks(Reader *r) {
    const Bpe *bpe = &r->pipeline->bpe;
    const Bytes mark = bytes_of(SPACE_MARK);
    if (bpe->byte_level || bpe->ignore_merges || bpe_id(bpe, mark) < 0) return true;
    for (int32_t i = 0; i < bpe->token_count; i++) {
        Bytes rest = bpe->vocabulary[i].spelling;
        while (bytes_start_with(rest, mark)) rest = bytes_between(rest, mark.size, rest.size);
        if (rest.size > 0 && memmem(rest.data, rest.size, mark.data, mark.size)) return true;
    }
    return add_split(r, SPACE_MARK "*[^" SPACE_MARK "]+|" SPACE_MARK "+", SPLIT_ISOLATED, false);
}

bool pipeline_cut_into_words(Arena *arena, Pipeline *pipeline, Error *err) {
    return cut_before_space_marks(&(Reader){.arena = arena, .pipeline = pipeline, .err = err});
}

static bool read_file(Reader *r, const TokenizerFile *file) {
    Pipeline *pipeline = r->pipeline;
    const Stage added_tokens = {.cuts = true};
    if (!add_stage(r, added_tokens) || !read_part(r, &normalizer, file->json)) return false;
    const int normalized_stage = pipeline->stage_count;
    if (!add_stage(r, added_tokens) || !read_part(r, &pre_tokenizer, file->json)) return false;
    if (!bpe_read(r->arena, file, r->byte_level, &pipeline->bpe, r->err)) {
        return error_context(r->err, "model");
    }
    if (!read_added_tokens(r, file->json, normalized_stage)) return false;
    drop_idle_stages(pipeline);
    pipeline->fingerprint = random_bits(pipeline->fingerprint, pipeline->bpe.fingerprint);
    return cut_before_space_marks(r) && read_part(r, &post_processor, file->json) && read_part(r, &decoder, file->json);
}

Pipeline *pipeline_read(Arena *arena, const TokenizerFile *file, Error *err) {
    Reader reader = {.arena = arena, .pipeline = ARENA_NEW(arena, Pipeline), .err = err};
    reader.pipeline->workspaces = workspace_pool_new(arena);
    return read_file(&reader, file) ? reader.pipeline : NULL;
}
