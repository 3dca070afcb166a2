#include "rl/prompts.h"

#include <stdlib.h>
#include <xxhash.h>

#include "base/log.h"
#include "base/random.h"
#include "data/conversation.h"
#include "data/json_records.h"

typedef struct Reader {
    Arena *arena;
    const Model *model;
    const Options *options;
    int64_t max_tokens;
} Reader;

/* An end of a Python slice, which `text` is moved past. */
static int64_t read_bound(const char **text, int64_t absent, int64_t count) {
    char *end;
    const int64_t bound = strtoll(*text, &end, 10);
    const bool given = end != *text;
    *text = end;
    if (!given) return absent;
    return bound < 0 ? max_i64(bound + count, 0) : min_i64(bound, count);
}

static bool read_records(Arena *arena, const char *path, JsonRecords *records, Error *err) {
    const char *slice = strrchr(path, '@');
    if (!slice || slice[1] != '[' || path_exists(path)) return json_records_read(arena, path, records, err);
    if (!json_records_read(arena, arena_strndup(arena, path, (size_t)(slice - path)), records, err)) return false;
    const char *next = slice + 2;
    const int64_t first = read_bound(&next, 0, records->count);
    const bool has_colon = *next == ':';
    next += has_colon;
    const int64_t end = read_bound(&next, records->count, records->count);
    if (!has_colon || strcmp(next, "]") != 0)
        return user_error(err, "%s: %s is no slice.\nWrite it as @[100:200], @[:200] or @[100:].", path, slice);
    if (end > first) records->items += first;
    records->count = max_i64(end - first, 0);
    return true;
}

static bool read_ids(const Reader *reader, const Json *list, Prompt *prompt, Error *err) {
    for (size_t i = 0; i < json_object_array_length(list); i++) {
        int64_t id;
        if (!json_as_int(json_object_array_get_idx(list, i), &id) || id < INT32_MIN || id > INT32_MAX)
            return user_error(err, "item %zu of the prompt is no token id.", i);
        LIST_PUSH(reader->arena, prompt->ids, (int32_t)id);
    }
    const Tokenizer *tokenizer = reader->model->tokenizer;
    const TokenList ids = prompt->ids;
    if (!model_check_ids(reader->model, ids.items, ids.count, err)) return false;
    if (tokenizer)
        prompt->text = tokenizer_decode(tokenizer, reader->arena, &(TextDecoder){0}, ids.items, ids.count, true);
    return true;
}

static Json *find_input(const Options *options, const Json *record, Error *err) {
    static const char *const usual_keys[] = {"prompt", "input", "messages", "input_ids"};
    const char *key = options_text(options, "input-key");
    Json *input = key ? json_get(record, key) : NULL;
    for (size_t i = 0; i < COUNT(usual_keys) && !key && !input; i++) input = json_get(record, usual_keys[i]);
    if (!input) {
        error_set(err, ERROR_USER, "this record has no \"%s\".\nName the key of its prompt with --input-key.",
                  key ? key : "prompt");
    }
    return input;
}

static bool read_input(const Reader *reader, const Json *record, Prompt *prompt, Error *err) {
    const Tokenizer *tokenizer = reader->model->tokenizer;
    Json *input = find_input(reader->options, record, err);
    if (!input) return false;
    const bool is_text = json_object_is_type(input, json_type_string),
               is_list = json_object_is_type(input, json_type_array);
    if (!is_text && !is_list) return user_error(err, "a prompt is text, a list of messages or a list of token ids.");
    if (is_list && !json_object_is_type(json_object_array_get_idx(input, 0), json_type_object))
        return read_ids(reader, input, prompt, err);
    if (!tokenizer)
        return user_error(err, "this model has no tokenizer.\nName one with --tokenizer-model, or give ids.");
    if (is_text && !options_switch(reader->options, "apply-chat-template")) {
        prompt->text = json_bytes(input);
        return tokenizer_encode(tokenizer, reader->arena, prompt->text, false, &prompt->ids, err);
    }
    Conversation conversation;
    Json *tools = json_get(record, options_text(reader->options, "tool-key"));
    return conversation_of(reader->arena, input, tools, &conversation, err) &&
           chat_prompt(tokenizer, reader->arena, &conversation, &prompt->text, &prompt->ids, err);
}

static bool read_reward(const Reader *reader, const Json *record, Prompt *prompt, Error *err) {
    const Options *options = reader->options;
    const char *key = options_has(options, "label-key") ? options_text(options, "label-key") : "label";
    const bool by_command = options_has(options, "reward-command");
    prompt->label = json_get(record, key);
    prompt->metadata = json_get(record, options_text(options, "metadata-key"));
    /* A command needs no label, and may be given null; but a key that the user named must be there. */
    const bool key_is_missing = options_has(options, "label-key") && !json_object_object_get_ex(record, key, NULL);
    if (by_command ? key_is_missing : !prompt->label)
        return user_error(err, "this record has no \"%s\".\nName the key of its answer with --label-key.", key);
    if (by_command) return true;

    const char *own = json_get_string(prompt->metadata, "rm_type");
    const char *name = own && *own ? own : options_text(options, "reward");
    if (!name) return user_error(err, "this record names no reward.\nPass --reward NAME or --reward-command CMD.");
    if (json_object_is_type(prompt->label, json_type_array) || json_object_is_type(prompt->label, json_type_object))
        return user_error(err, "the reward %s takes a text or a number as \"%s\".\nUse --reward-command.", name, key);
    prompt->label_text = json_object_get_string(prompt->label);
    return reward_rule_find(name, &prompt->rule, err) && reward_rule_check_label(prompt->rule, prompt->label_text, err);
}

static bool read_prompt(const Reader *reader, const Json *record, Prompt *prompt, Error *err) {
    if (!read_input(reader, record, prompt, err) || !read_reward(reader, record, prompt, err)) return false;
    if (prompt->ids.count == 0) return user_error(err, "the prompt is empty.");
    return model_check_ids(reader->model, prompt->ids.items, prompt->ids.count, err);
}

static uint64_t add_to_fingerprint(uint64_t fingerprint, const Prompt *prompt) {
    fingerprint = XXH3_64bits_withSeed(prompt->ids.items, (size_t)prompt->ids.count * sizeof(int32_t), fingerprint);
    Json *const parts[] = {prompt->label, prompt->metadata};
    for (size_t i = 0; i < COUNT(parts); i++) {
        const char *text = parts[i] ? json_line(parts[i]) : "";
        fingerprint = XXH3_64bits_withSeed(text, strlen(text), fingerprint);
    }
    return fingerprint;
}

static bool add_prompts(const Reader *reader, JsonRecords records, PromptSet *set, Error *err) {
    const Options *options = reader->options;
    int64_t longest =
        options_has(options, "rollout-max-prompt-len") ? options_int(options, "rollout-max-prompt-len") : INT64_MAX;
    if (options_has(options, "rollout-max-context-len")) longest = min_i64(longest, reader->max_tokens - 1);
    for (int64_t i = 0; i < records.count; i++) {
        Prompt prompt = {records.items[i].place, .text = {""}};
        if (!read_prompt(reader, records.items[i].json, &prompt, err)) return error_context(err, "%s", prompt.place);
        if (prompt.ids.count > longest) continue;
        if (reader->max_tokens > 0 && prompt.ids.count >= reader->max_tokens) {
            return user_error(err,
                              "%s: this prompt has %lld tokens, and the model has %lld positions.\n"
                              "Pass --rollout-max-prompt-len to drop such prompts.",
                              prompt.place, (long long)prompt.ids.count, (long long)reader->max_tokens);
        }
        LIST_PUSH(reader->arena, set->list, prompt);
        set->longest = max_i64(set->longest, prompt.ids.count);
        set->fingerprint = add_to_fingerprint(set->fingerprint, &prompt);
    }
    if (records.count == 0) return user_error(err, "%s has no prompt.", set->name);
    if (set->list.count == 0) {
        return user_error(err,
                          "%s: every prompt has more than %lld tokens.\n"
                          "Raise --rollout-max-prompt-len or --rollout-max-context-len.",
                          set->name, (long long)longest);
    }
    if (set->list.count < records.count) {
        log_info("%s: dropped %lld of %lld prompts, which have more than %lld tokens.", set->name,
                 (long long)(records.count - set->list.count), (long long)records.count, (long long)longest);
    }
    return true;
}

PromptSet *prompts_read(Arena *arena, const Model *model, const Options *options, const char *path, int64_t max_tokens,
                        Error *err) {
    PromptSet *set = ARENA_NEW(arena, PromptSet);
    *set = (PromptSet){.name = path, .epoch = -1};
    JsonRecords records = {0};
    const Reader reader = {arena, model, options, max_tokens};
    const bool ok = read_records(arena, path, &records, err) && add_prompts(&reader, records, set, err);
    chat_rest(model->tokenizer);
    set->order = ARENA_ARRAY(arena, int64_t, set->list.count);
    return ok ? set : NULL;
}

const Prompt *prompts_at(PromptSet *set, int64_t position) {
    const int64_t count = set->list.count, epoch = position / count;
    if (!set->shuffles) return &set->list.items[position % count];
    const uint64_t key = random_bits(random_key(set->seed, "prompt order"), (uint64_t)epoch);
    for (int64_t i = 0; set->epoch != epoch && i < count; i++) {
        const int64_t other = (int64_t)(random_bits(key, (uint64_t)i) % (uint64_t)(i + 1));
        set->order[i] = set->order[other];
        set->order[other] = i;
    }
    set->epoch = epoch;
    return &set->list.items[set->order[position % count]];
}
