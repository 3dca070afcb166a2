#include "data/conversation.h"

#include <string.h>

/* The names that ShareGPT files give to the roles. */
static const struct {
    const char *name, *role;
} role_names[] = {
    {"human", "user"},       {"gpt", "assistant"},          {"chatgpt", "assistant"}, {"bing", "assistant"},
    {"bard", "assistant"},   {"bot", "assistant"},          {"model", "assistant"},   {"function_call", "assistant"},
    {"observation", "tool"}, {"function_response", "tool"},
};

static bool is_list(const Json *json) {
    return json_object_is_type(json, json_type_array);
}

static bool is_object(const Json *json) {
    return json_object_is_type(json, json_type_object);
}

static bool is_string(const Json *json) {
    return json_object_is_type(json, json_type_string);
}

/* A table's column often holds nested values as JSON text. Any other value is returned as it is. */
static Json *unquoted(Arena *arena, Json *value) {
    const Bytes text = json_bytes(value);
    Error ignored;
    Json *parsed = text.data ? json_parse(text.data, text.size, NULL, &ignored) : NULL;
    return parsed ? json_owned(arena, parsed) : value;
}

static bool is_blank(const Json *json) {
    return !json || (is_string(json) && json_object_get_string_len(json) == 0);
}

static const char *role_of(const Json *messages, size_t index) {
    return json_get_string(json_object_array_get_idx(messages, index), "role");
}

static Json *add_message(Json *messages, const char *role, Json *content) {
    Json *message = json_object_new_object();
    json_set_text(message, "role", role);
    json_object_object_add(message, "content", json_object_get(content));
    json_object_array_add(messages, message);
    return message;
}

/* The content of a ShareGPT "function_call" is {"name": ..., "arguments": ...}, or a list of such. */
static bool turn_into_calls(Arena *arena, Json *message, Error *err) {
    Json *value = unquoted(arena, json_get(message, "content")), *calls = json_owned(arena, json_object_new_array());
    for (size_t i = 0; i < (is_list(value) ? json_object_array_length(value) : 1); i++) {
        Json *function = is_list(value) ? json_object_array_get_idx(value, i) : value;
        if (!json_get_string(function, "name")) {
            return user_error(err, "a function_call must be JSON with a \"name\", but is %.60s.", json_line(function));
        }
        Json *call = json_object_new_object();
        json_set_text(call, "type", "function");
        json_object_object_add(call, "function", json_object_get(function));
        json_object_array_add(calls, call);
    }
    json_object_object_add(message, "tool_calls", json_object_get(calls));
    json_set_text(message, "content", "");
    return true;
}

static bool check_content(const Json *message, Error *err) {
    Json *content = json_get(message, "content");
    if (is_string(content) || is_list(content) || json_get(message, "tool_calls")) return true;
    if (content && strcmp(json_get_string(message, "role"), "tool") == 0) return true;
    return user_error(err, "its \"content\" must be a string, but is %.60s.", content ? json_line(content) : "missing");
}

/* Keys that are null go, since tables write them for absent ones, and templates ask only whether a key is there. */
static bool read_message(Arena *arena, Json *given, Json *messages, Error *err) {
    const bool sharegpt = !json_get(given, "role");
    const char *role_key = sharegpt ? "from" : "role", *content_key = sharegpt ? "value" : "content";
    const char *name = json_get_string(given, role_key), *role = name;
    if (!name || !*name) {
        return user_error(err, "it must be an object with a \"role\" and a \"content\", but is %.60s.",
                          json_line(given));
    }
    for (size_t i = 0; i < COUNT(role_names); i++) {
        if (strcmp(name, role_names[i].name) == 0) role = role_names[i].role;
    }
    Json *message = add_message(messages, role, json_get(given, content_key));
    json_object_object_foreach(given, key, value) {
        if (!value || strcmp(key, role_key) == 0 || strcmp(key, content_key) == 0) continue;
        const bool calls = strcmp(key, "tool_calls") == 0;
        if (calls && is_blank(value)) continue;
        json_object_object_add(message, key, json_object_get(calls ? unquoted(arena, value) : value));
    }
    return (strcmp(name, "function_call") != 0 || turn_into_calls(arena, message, err)) && check_content(message, err);
}

static bool read_messages(Arena *arena, const char *key, Json *list, Json *messages, Error *err) {
    if (json_length(list) == 0) {
        return user_error(err, "\"%s\" must be a list of one or more messages, but holds %.60s.", key, json_line(list));
    }
    for (size_t i = 0; i < json_object_array_length(list); i++) {
        if (read_message(arena, unquoted(arena, json_object_array_get_idx(list, i)), messages, err)) continue;
        return error_context(err, "message %zu of \"%s\"", i + 1, key);
    }
    return true;
}

/* As read_messages, but a string is one message in `role`. */
static bool read_side(Arena *arena, const char *key, Json *value, const char *role, Json *messages, Error *err) {
    if (!is_string(value)) return read_messages(arena, key, value, messages, err);
    add_message(messages, role, value);
    return true;
}

static bool read_tools(Arena *arena, Json *tools, Conversation *conversation, Error *err) {
    if (is_blank(tools)) return true;
    tools = unquoted(arena, tools);
    if (!is_list(tools)) {
        return user_error(err, "\"tools\" must be a list of function schemas, but holds %.60s.", json_line(tools));
    }
    conversation->tools = json_owned(arena, json_object_new_array());
    for (size_t i = 0; i < json_object_array_length(tools); i++) {
        json_object_array_add(conversation->tools,
                              json_object_get(unquoted(arena, json_object_array_get_idx(tools, i))));
    }
    return true;
}

bool conversation_of(Arena *arena, Json *messages, Json *tools, Conversation *conversation, Error *err) {
    *conversation = (Conversation){.messages = json_owned(arena, json_object_new_array())};
    return read_side(arena, "messages", messages, "user", conversation->messages, err) &&
           read_tools(arena, tools, conversation, err);
}

/* LLaMA-Factory's earlier turns: a list of [question, answer]. */
static bool read_history(Json *history, Json *messages, Error *err) {
    bool ok = is_blank(history) || is_list(history);
    for (size_t i = 0; ok && i < json_length(history); i++) {
        const Json *pair = json_object_array_get_idx(history, i);
        ok = json_length(pair) == 2;
        for (size_t side = 0; ok && side < 2; side++) {
            ok = is_string(json_object_array_get_idx(pair, side));
            add_message(messages, side == 0 ? "user" : "assistant", json_object_array_get_idx(pair, side));
        }
    }
    return ok ||
           user_error(err, "\"history\" must be a list of [question, answer], but holds %.60s.", json_line(history));
}

static bool read_alpaca(Arena *arena, Json *record, Json *messages, Error *err) {
    static const char *const keys[] = {"instruction", "input", "context", "output", "response"};
    for (size_t i = 0; i < COUNT(keys); i++) {
        Json *value = json_get(record, keys[i]);
        if (!value || is_string(value)) continue;
        return user_error(err, "\"%s\" must be a string, but holds %.60s.", keys[i], json_line(value));
    }
    if (!read_history(json_get(record, "history"), messages, err)) return false;
    const char *instruction = json_get_string(record, "instruction");
    const char *input = json_get_string(record, json_get(record, "input") ? "input" : "context");
    if (input && *input) instruction = arena_printf(arena, "%s%s%s", instruction, *instruction ? "\n\n" : "", input);
    add_message(messages, "user", json_owned(arena, json_object_new_string(instruction)));
    Json *output = json_get(record, json_get(record, "output") ? "output" : "response");
    if (output) add_message(messages, "assistant", output);
    return true;
}

static bool read_turns(Arena *arena, Json *record, Conversation *conversation, Error *err) {
    static const char *const list_keys[] = {"messages", "conversations", "conversation"};
    Json *messages = conversation->messages;
    for (size_t i = 0; i < COUNT(list_keys); i++) {
        Json *list = json_get(record, list_keys[i]);
        if (list) return read_messages(arena, list_keys[i], unquoted(arena, list), messages, err);
    }
    Json *prompt = json_get(record, "prompt"), *completion = json_get(record, "completion");
    if (!is_list(prompt) && json_get(record, "instruction")) return read_alpaca(arena, record, messages, err);
    if (!read_side(arena, "prompt", prompt, "user", messages, err)) return false;
    conversation->first_learnt = (int64_t)json_object_array_length(messages);
    return !completion || read_side(arena, "completion", completion, "assistant", messages, err);
}

/* One or more parts, such as {"type": "text", "text": "..."}. A message, which has a "content", is not one. */
static bool is_parts(const Json *json) {
    for (size_t i = 0; i < json_length(json); i++) {
        const Json *part = json_object_array_get_idx(json, i);
        if (!json_get_string(part, "text") && (!json_get_string(part, "type") || json_get(part, "content")))
            return false;
    }
    return json_length(json) > 0;
}

bool conversation_ignores_system(const Json *record) {
    const Json *system = json_get(record, "system");
    const bool empty_list = is_list(system) && json_length(system) == 0;
    return system && !is_string(system) && !is_parts(system) && !empty_list;
}

/* A record's "system" opens the conversation, unless a message does. */
static void add_system(Arena *arena, Json *system, Conversation *conversation) {
    Json *others = conversation->messages;
    const bool says_something = is_parts(system) || (is_string(system) && !is_blank(system));
    if (!says_something || strcmp(role_of(others, 0), "system") == 0) return;
    conversation->messages = json_owned(arena, json_object_new_array());
    add_message(conversation->messages, "system", system);
    for (size_t i = 0; i < json_object_array_length(others); i++) {
        json_object_array_add(conversation->messages, json_object_get(json_object_array_get_idx(others, i)));
    }
    conversation->first_learnt++;
}

static bool has_answer(const Conversation *conversation) {
    for (size_t i = (size_t)conversation->first_learnt; i < json_object_array_length(conversation->messages); i++) {
        if (strcmp(role_of(conversation->messages, i), "assistant") == 0) return true;
    }
    return false;
}

static void drop_answer(Conversation *conversation, bool has_completion) {
    const size_t count = json_object_array_length(conversation->messages);
    size_t kept = count - (count > 1 && strcmp(role_of(conversation->messages, count - 1), "assistant") == 0);
    if (has_completion && conversation->first_learnt > 0) kept = (size_t)conversation->first_learnt;
    if (kept < count) json_object_array_del_idx(conversation->messages, kept, count - kept);
}

bool conversation_from_record(Arena *arena, Json *record, bool prompt, Conversation *conversation, Error *err) {
    *conversation = (Conversation){.messages = json_owned(arena, json_object_new_array())};
    if (!read_turns(arena, record, conversation, err)) return false;
    if (prompt) drop_answer(conversation, json_get(record, "completion") != NULL);
    add_system(arena, json_get(record, "system"), conversation);
    if (!prompt && !has_answer(conversation)) {
        return user_error(err, "this conversation has no answer to learn.\n"
                               "Give it a message whose role is \"assistant\" (or \"gpt\"), or an \"output\".");
    }
    Json *variables = conversation->variables = unquoted(arena, json_get(record, "chat_template_kwargs"));
    if (variables && !is_object(variables)) {
        return user_error(err, "\"chat_template_kwargs\" must be an object, but holds %.60s.", json_line(variables));
    }
    return read_tools(arena, json_get(record, "tools"), conversation, err);
}

bool chat_prompt_of_text(const Tokenizer *tokenizer, Arena *arena, Bytes text, TokenList *ids, Error *err) {
    Json *message = json_owned(arena, json_new_bytes(text));
    Conversation conversation;
    return conversation_of(arena, message, NULL, &conversation, err) &&
           chat_prompt(tokenizer, arena, &conversation, NULL, ids, err);
}
