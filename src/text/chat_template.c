#include "text/chat_template.h"

#include "formats/hub.h"
#include "text/chat.h"
#include "text/named_templates.h"
#include "text/pipeline.h"
#include "text/utf8.h"

static const char jinja_file[] = "chat_template.jinja", json_file[] = "chat_template.json";
static const char config_file[] = "tokenizer_config.json";

/* The files that may hold a template; no data where there is no such file. */
typedef struct TemplateFiles {
    Bytes jinja, config, json;
    Json *named; /* optional */
} TemplateFiles;

/* NULL unless the file is JSON. */
static Json *parse_quietly(Arena *arena, Bytes file) {
    Error ignored;
    return file.data ? json_owned(arena, json_parse(file.data, file.size, NULL, &ignored)) : NULL;
}

static void add_template(Json *templates, const char *name, Bytes text) {
    if (name && text.data) json_object_object_add(templates, name, json_new_bytes(text));
}

static void read_json_templates(Arena *arena, TemplateFiles files, Json *templates) {
    Json *value = json_get(parse_quietly(arena, files.config), "chat_template");
    if (!value) value = json_get(parse_quietly(arena, files.json), "chat_template");
    add_template(templates, "default", json_bytes(value));
    for (size_t i = 0; i < json_length(value); i++) {
        const Json *entry = json_object_array_get_idx(value, i);
        add_template(templates, json_get_string(entry, "name"), json_bytes(json_get(entry, "template")));
    }
}

/* Fills `templates`, by name. As in transformers, Jinja files replace all that the JSON files hold; but where that
 * would leave no default, theirs stays. */
static void read_templates(Arena *arena, TemplateFiles files, Json *templates) {
    const bool has_named = files.named && json_object_object_length(files.named) > 0;
    if (!files.jinja.data && !has_named) {
        read_json_templates(arena, files, templates);
        return;
    }
    Json *older = json_owned(arena, json_object_new_object());
    if (!files.jinja.data) read_json_templates(arena, files, older);
    add_template(templates, "default", files.jinja.data ? files.jinja : json_bytes(json_get(older, "default")));
    if (!has_named) return;
    json_object_object_foreach(files.named, name, text) add_template(templates, name, json_bytes(text));
}

/* A mistake in the file is named here, since its later readers are quiet. */
static bool read_template_file(Arena *arena, const char *path, Bytes *file, Error *err) {
    return read_valid_text(arena, path, file, err) &&
           (!path_has_extension(path, ".json") || json_read_object(arena, path, err));
}

static bool read_if_present(Arena *arena, const char *directory, const char *name, Bytes *file, Error *err) {
    const char *path = path_join(arena, directory, name);
    return !path_exists(path) || read_template_file(arena, path, file, err);
}

/* The value of --chat-template: a template, a file that holds one, or a model that has one. */
static bool find_given(Arena *arena, const char *value, TemplateFiles *files, Error *err) {
    *files = (TemplateFiles){0};
    if (strstr(value, "{{") || strstr(value, "{%")) {
        files->jinja = bytes_of(value);
        return true;
    }
    const char *path = hub_resolve(arena, value, HUB_SMALL_FILES, err);
    if (!path) return false;
    if (path_is_directory(path)) {
        files->named = named_templates_read(arena, path, err);
        return files->named && read_if_present(arena, path, jinja_file, &files->jinja, err) &&
               read_if_present(arena, path, config_file, &files->config, err) &&
               read_if_present(arena, path, json_file, &files->json, err);
    }
    return read_template_file(arena, path, path_has_extension(path, ".json") ? &files->json : &files->jinja, err);
}

/* Every key such as "bos_token", whose value is a string or an object with a "content". */
static void add_special_tokens(Json *file, Json *variables) {
    if (!json_object_is_type(file, json_type_object)) return;
    json_object_object_foreach(file, key, value) {
        Json *spelling = json_object_is_type(value, json_type_object) ? json_get(value, "content") : value;
        if (!text_ends_with(key, "_token") || !json_object_is_type(spelling, json_type_string)) continue;
        json_object_object_add(variables, key, json_object_get(spelling));
    }
}

static bool read_variables(Arena *arena, const Options *options, const Tokenizer *tokenizer, Json *variables,
                           Error *err) {
    const Bytes end = tokenizer_token_bytes(tokenizer, tokenizer->end_token);
    if (end.size > 0) json_object_object_add(variables, "eos_token", json_new_bytes(end));
    add_special_tokens(parse_quietly(arena, tokenizer_file(tokenizer, "special_tokens_map.json")), variables);
    add_special_tokens(parse_quietly(arena, tokenizer_file(tokenizer, config_file)), variables);

    const char *text = options_text(options, "chat-template-kwargs");
    if (!text) return true;
    Json *given = parse_quietly(arena, bytes_of(text));
    if (!json_object_is_type(given, json_type_object)) {
        return user_error(err,
                          "--chat-template-kwargs is %s, but must be a JSON object.\n"
                          "Quote it like '{\"enable_thinking\": false}'.",
                          text);
    }
    json_object_object_foreach(given, key, value) json_object_object_add(variables, key, json_object_get(value));
    return true;
}

static bool choose(Arena *arena, Arena *scratch, const Options *options, Tokenizer *tokenizer, Error *err) {
    const char *given = options_text(options, "chat-template");
    TemplateFiles files = {tokenizer_file(tokenizer, jinja_file), tokenizer_file(tokenizer, config_file),
                           tokenizer_file(tokenizer, json_file), tokenizer->named_templates};
    if (given && !find_given(scratch, given, &files, err)) return error_context(err, "--chat-template");

    Json *settings = json_owned(scratch, json_object_new_object());
    Json *templates = json_object_new_object(), *variables = json_object_new_object();
    json_object_object_add(settings, "templates", templates);
    json_object_object_add(settings, "variables", variables);
    read_templates(scratch, files, templates);
    if (!read_variables(scratch, options, tokenizer, variables, err)) return false;
    const char *source = json_get_string(templates, "default");
    if (!source || !*source) return !given || user_error(err, "--chat-template: %s holds no chat template.", given);

    ChatTemplate *chat = ARENA_NEW(arena, ChatTemplate);
    *chat = (ChatTemplate){.settings = arena_strdup(arena, json_line(settings)),
                           .source = arena_strdup(arena, source),
                           .given = given != NULL,
                           .renderers = renderers_new(arena)};
    tokenizer->chat = chat;
    return true;
}

bool chat_template_choose(Arena *arena, const Options *options, Tokenizer *tokenizer, Error *err) {
    Arena *scratch = arena_new();
    const bool ok = choose(arena, scratch, options, tokenizer, err);
    arena_free(scratch);
    return ok;
}

/* The tokenizer's former template goes, since some programs look for it first. */
static bool replace_template(Arena *arena, const char *source, const char *directory, Error *err) {
    const char *config_path = path_join(arena, directory, config_file);
    if (path_exists(config_path)) {
        Json *config = json_read_object(arena, config_path, err);
        if (!config) return false;
        const bool has_template = json_get(config, "chat_template") != NULL;
        json_object_object_del(config, "chat_template");
        if (has_template && !json_write_file(config_path, config, err)) return false;
    }
    return path_remove(path_join(arena, directory, json_file), err) &&
           file_write(path_join(arena, directory, jinja_file), source, strlen(source), err);
}

int32_t given_end_of_turn(Arena *arena, const Tokenizer *tokenizer) {
    if (!tokenizer->chat || !tokenizer->chat->given) return -1;
    static const char probe[] =
        "[{\"role\": \"user\", \"content\": \"a\"}, {\"role\": \"assistant\", \"content\": \"b\"}]";
    const Conversation conversation = {.messages = parse_quietly(arena, bytes_of(probe))};
    TokenList ids = {0};
    uint8_t *mask;
    Error ignored; /* a template may refuse this conversation and yet take the user's */
    if (!tokenizer->pipeline || !chat_document(tokenizer, arena, &conversation, &ids, &mask, &ignored)) return -1;
    for (int64_t at = ids.count - 1; at >= 0; at--) {
        for (int64_t i = 0; mask[at] && i < tokenizer->pipeline->added.count; i++) {
            if (tokenizer->pipeline->added.items[i].id == ids.items[at]) return ids.items[at];
        }
        if (mask[at] && strspn(tokenizer_token_bytes(tokenizer, ids.items[at]).data, " \n") == 0) break;
    }
    return -1;
}

bool save_end_token(Arena *arena, const Tokenizer *tokenizer, int32_t end, const char *directory, Error *err) {
    if (end < 0 || end == tokenizer->end_token) return true;
    const char *path = path_join(arena, directory, "generation_config.json");
    Json *config = path_exists(path) ? json_read_object(arena, path, err) : json_owned(arena, json_object_new_object());
    if (!config) return false;
    Json *ends = json_object_get(json_get(config, "eos_token_id"));
    if (!ends && tokenizer->end_token >= 0) ends = json_object_new_int(tokenizer->end_token);
    if (!json_object_is_type(ends, json_type_array)) {
        Json *only = ends;
        ends = json_object_new_array();
        if (only) json_object_array_add(ends, only);
    }
    bool listed = false;
    for (size_t i = 0; i < json_object_array_length(ends); i++) {
        listed |= json_object_get_int(json_object_array_get_idx(ends, i)) == end;
    }
    if (!listed) json_object_array_add(ends, json_object_new_int(end));
    json_object_object_add(config, "eos_token_id", ends);
    return json_write_file(path, config, err);
}

static bool replace_named_templates(Arena *arena, const ChatTemplate *chat, const char *directory, Error *err) {
    Json *templates = json_get(parse_quietly(arena, bytes_of(chat->settings)), "templates");
    if (templates) json_object_object_del(templates, "default");
    return named_templates_write(templates, directory, err);
}

bool chat_template_save(const Tokenizer *tokenizer, const char *directory, Error *err) {
    if (!tokenizer->chat || !tokenizer->chat->given) return true;
    Arena *arena = arena_new();
    const bool ok = replace_template(arena, tokenizer->chat->source, directory, err) &&
                    replace_named_templates(arena, tokenizer->chat, directory, err) &&
                    save_end_token(arena, tokenizer, given_end_of_turn(arena, tokenizer), directory, err);
    arena_free(arena);
    return ok;
}
