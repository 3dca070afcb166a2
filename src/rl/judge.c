#include "rl/judge.h"

#include <math.h>

#include "base/child.h"

struct Judge {
    Arena *arena;
    const Tokenizer *tokenizer;
    bool skips_special;
    const char *command, *key;
    double seconds;
    Child *child;
    Json *sums, *counts; /* of the command's other numbers, by key */
};

static void forget_numbers(void *resource) {
    Judge *judge = resource;
    json_object_put(judge->sums);
    json_object_put(judge->counts);
    judge->sums = judge->counts = NULL;
}

static bool check_flags(const Options *options, Error *err) {
    const char *name = options_text(options, "reward"), *key = options_text(options, "reward-key");
    if (options_has(options, "reward-command"))
        return !name || user_error(err, "--reward and --reward-command are two rewards.\nKeep one.");
    if (key && strcmp(key, "score") != 0) {
        return user_error(err, "--reward-key is %s, but a built-in reward has only a score.\nLeave it out.", key);
    }
    RewardRule rule;
    return !name || reward_rule_find(name, &rule, err) || error_context(err, "--reward");
}

Judge *judge_open(Arena *arena, const Options *options, const Tokenizer *tokenizer, Error *err) {
    if (!check_flags(options, err)) return NULL;
    Judge *judge = ARENA_NEW(arena, Judge);
    *judge = (Judge){
        .arena = arena,
        .tokenizer = tokenizer,
        .skips_special = options_switch(options, "rollout-skip-special-tokens"),
        .command = options_text(options, "reward-command"),
        .key = options_has(options, "reward-key") ? options_text(options, "reward-key") : "reward",
        .seconds = options_number(options, "reward-timeout"),
    };
    arena_defer(arena, forget_numbers, judge);
    if (tokenizer || judge->command) return judge;
    error_set(err, ERROR_USER,
              "built-in rewards read text, but this model has no tokenizer.\n"
              "Name one with --tokenizer-model, or judge the ids with --reward-command.");
    return NULL;
}

/* The model's end token is no part of its answer. */
static Bytes response_text(const Judge *judge, Arena *arena, const Response *response) {
    if (!judge->tokenizer) return (Bytes){""};
    TokenList shown = {0};
    for (int64_t i = 0; i < response->length - (response->finish == FINISH_END_TOKEN); i++) {
        const int32_t id = response->ids[i];
        if (!judge->skips_special || !tokenizer_is_special(judge->tokenizer, id)) LIST_PUSH(arena, shown, id);
    }
    return tokenizer_decode(judge->tokenizer, arena, &(TextDecoder){0}, shown.items, shown.count, true);
}

static void ask(const Judge *judge, const Response *response, Bytes text) {
    const Prompt *prompt = response->prompt;
    Json *question = json_object_new_object();
    json_object_object_add(question, "prompt", json_new_bytes(prompt->text));
    json_object_object_add(question, "response", json_new_bytes(text));
    json_object_object_add(question, "label", json_object_get(prompt->label));
    json_object_object_add(question, "metadata",
                           prompt->metadata ? json_object_get(prompt->metadata) : json_object_new_object());
    json_object_object_add(question, "output_ids", json_new_ids(response->ids, response->length));
    json_set_text(question, "finish_reason", finish_name(response->finish));
    child_send(judge->child, bytes_of(json_line(question)));
    json_object_put(question);
}

/* True and false count as 1 and 0. */
static bool as_finite_number(const Json *json, double *value) {
    if (json_object_is_type(json, json_type_boolean)) {
        *value = json_object_get_boolean(json);
        return true;
    }
    return json_as_number(json, value) && fabs(*value) <= 1e30;
}

static void add_to_key(Json *object, const char *key, double value) {
    json_object_object_add(object, key, json_object_new_double(json_object_get_double(json_get(object, key)) + value));
}

static void note_other_numbers(Judge *judge, Json *answer) {
    if (!judge->sums) {
        judge->sums = json_object_new_object();
        judge->counts = json_object_new_object();
    }
    json_object_object_foreach(answer, key, json) {
        double value;
        if (strcmp(key, judge->key) == 0 || !as_finite_number(json, &value)) continue;
        add_to_key(judge->sums, key, value);
        add_to_key(judge->counts, key, 1);
    }
}

static bool read_answer(Judge *judge, Bytes line, Response *response, Error *err) {
    Json *answer = json_parse(line.data, line.size, NULL, err);
    const bool is_object = json_object_is_type(answer, json_type_object);
    const bool ok = as_finite_number(is_object ? json_get(answer, judge->key) : answer, &response->reward);
    if (ok && is_object) note_other_numbers(judge, answer);
    json_object_put(answer);
    return ok || user_error(err,
                            "--reward-command answered '%.200s' for the prompt at %s.\n"
                            "Each line must be a finite number, or {\"%s\": NUMBER}. Print all else to standard error.",
                            line.data, response->prompt->place, judge->key);
}

/* A line too many would shift every later reward to the wrong response. */
static bool check_silent(const Judge *judge, Error *err) {
    Bytes line;
    Error silence;
    if (!child_receive(judge->child, 0, &line, &silence)) return true;
    return user_error(err,
                      "--reward-command answered more lines than it was asked, such as '%.200s'.\n"
                      "Print one line for each that it reads, and all else to standard error.",
                      line.data);
}

static bool read_answers(Judge *judge, Response *responses, int64_t count, Error *err) {
    const double deadline = seconds_now() + judge->seconds;
    for (int64_t i = 0; i < count; i++) {
        Bytes line;
        if (child_receive(judge->child, fmax(deadline - seconds_now(), 0), &line, err)) {
            if (!read_answer(judge, line, &responses[i], err)) return false;
        } else if (seconds_now() < deadline) {
            return error_context(err, "after %lld of %lld rewards", (long long)i, (long long)count);
        } else {
            return user_error(
                err,
                "--reward-command gave %lld of %lld rewards in %g seconds.\n"
                "It must flush a line for each that it reads. If it is only slow, raise --reward-timeout.",
                (long long)i, (long long)count, judge->seconds);
        }
    }
    return check_silent(judge, err);
}

static bool start_command(Judge *judge, Error *err) {
    const char *const arguments[] = {"sh", "-c", judge->command, NULL};
    const char *const settings[] = {"PYTHONUNBUFFERED=1", NULL};
    if (!judge->child) judge->child = child_start(judge->arena, "--reward-command", arguments, settings, err);
    return judge->child != NULL;
}

bool judge_rewards(Judge *judge, Response *responses, int64_t count, Error *err) {
    if (judge->command && !start_command(judge, err)) return false;
    for (Response *response = responses; response < responses + count; response++) {
        Arena *arena = arena_new();
        const Bytes text = response_text(judge, arena, response);
        if (judge->command) {
            ask(judge, response, text);
        } else {
            response->reward = reward_rule_apply(response->prompt->rule, text, response->prompt->label_text);
        }
        arena_free(arena);
    }
    return !judge->command || read_answers(judge, responses, count, err);
}

void judge_report(Judge *judge, Json *metrics) {
    if (!judge->sums) return;
    json_object_object_foreach(judge->sums, key, sum) {
        const double count = json_object_get_double(json_get(judge->counts, key));
        json_set_number(metrics, key, json_object_get_double(sum) / count);
    }
    forget_numbers(judge);
}
