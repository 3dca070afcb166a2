#include "rl/rules.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "rl/math_answers.h"

typedef struct RewardKind {
    const char *name;
    double (*apply)(Patterns *patterns, const char *response, const char *label);
    bool (*check_label)(const char *label, Error *err); /* optional */
} RewardKind;

static double exact_reward(Patterns *patterns, const char *response, const char *label) {
    return strcmp(text_trimmed(patterns, response), text_trimmed(patterns, label)) == 0;
}

static double regex_reward(Patterns *patterns, const char *response, const char *label) {
    return pattern_find(patterns, label, response) != NULL;
}

static double math_reward(Patterns *patterns, const char *response, const char *label) {
    const char *answer = boxed_answer(patterns->arena, response);
    const char *truth = strstr(label, "\\boxed") ? boxed_answer(patterns->arena, label) : label;
    return *label && answer && truth && math_answers_match(patterns, answer, truth);
}

static double deepscaler_reward(Patterns *patterns, const char *response, const char *label) {
    const char *solution = text_after_last(response, "</think>");
    if (!solution) solution = pattern_find(patterns, "(?s)###Response(.*?)(?:###Response|\\z)", response);
    return solution ? math_reward(patterns, solution, label) : 0;
}

static double gemma_reward(Patterns *patterns, const char *response, const char *label) {
    const char *solution = text_after_last(response, "<channel|>");
    return math_reward(patterns, solution ? solution : response, label);
}

/* NULL unless the label is a number. */
static const char *dapo_truth(Patterns *patterns, const char *label) {
    const char *text = dapo_normal_form(patterns, label);
    char *end;
    const double value = strtod(text, &end);
    return end == text || *end || !isfinite(value) ? NULL : arena_printf(patterns->arena, "%.0f", trunc(value) + 0.0);
}

static bool check_dapo_label(const char *label, Error *err) {
    Patterns patterns = {arena_new()};
    const bool ok = dapo_truth(&patterns, label) != NULL;
    arena_free(patterns.arena);
    return ok || user_error(err, "the reward dapo takes integers, but the label is '%.100s'.\nUse math for it.", label);
}

static double dapo_reward(Patterns *patterns, const char *response, const char *label) {
    enum { LAST_CHARACTERS = 300 };
    const char *tail = response + strlen(response);
    for (int characters = 0; tail > response && characters < LAST_CHARACTERS;) characters += (*--tail & 0xc0) != 0x80;
    const char *answer = pattern_find_last(patterns, "(?i)answer\\s*:\\s*([^\n]+)", tail);
    return answer && strcmp(dapo_normal_form(patterns, answer), dapo_truth(patterns, label)) == 0 ? 1 : -1;
}

static int in_byte_order(const void *left, const void *right) {
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

static StringList bag_of_words(Patterns *patterns, const char *text) {
    static const Rewrite rules[] = {{"[!-/:-@[-`{-~]", ""}, {"\\b(?:an?|the)\\b|\\s", " "}};
    const StringList words =
        words_of(patterns->arena, REWRITE(patterns, rules, text_in_lower_case(patterns->arena, text)));
    if (words.count > 0) qsort((void *)words.items, (size_t)words.count, sizeof *words.items, in_byte_order);
    return words;
}

static bool is_verdict(StringList words) {
    return words.count == 1 && words_include("yes no noanswer", words.items[0]);
}

static double f1_reward(Patterns *patterns, const char *response, const char *label) {
    const StringList given = bag_of_words(patterns, response), wanted = bag_of_words(patterns, label);
    int64_t common = 0;
    for (int64_t i = 0, j = 0; i < given.count && j < wanted.count;) {
        const int order = strcmp(given.items[i], wanted.items[j]);
        common += order == 0;
        i += order <= 0;
        j += order >= 0;
    }
    if (common == 0 || ((is_verdict(given) || is_verdict(wanted)) && given.count != wanted.count)) return 0;
    return 2.0 * (double)common / (double)(given.count + wanted.count);
}

static bool is_choice(const char *letter) {
    return letter && letter[0] && !letter[1] && strchr("ABCDEFGHabcdefgh", letter[0]);
}

static bool check_choice_label(const char *label, Error *err) {
    return is_choice(label) || user_error(err, "the reward gpqa takes a letter from A to H, not '%.100s'.", label);
}

static double gpqa_reward(Patterns *patterns, const char *response, const char *label) {
    const char *solution = text_after_last(response, "</think>"), *text = solution ? solution : response;
    const char *letter = pattern_find(patterns, "(?i)(?:answer|option|choice)\\s*(?:is|:)?\\s*([a-z])", text);
    if (!is_choice(letter)) letter = pattern_find(patterns, "(?i)([a-z])\\s*is\\s*(?:the)?\\s*correct", text);
    if (!is_choice(letter)) letter = pattern_find_last(patterns, "\\b([A-H])\\b", text);
    return letter && toupper((unsigned char)letter[0]) == toupper((unsigned char)label[0]);
}

static const RewardKind kinds[] = {
    {"exact", exact_reward},
    {"regex", regex_reward, pattern_check},
    {"math", math_reward},
    {"deepscaler", deepscaler_reward},
    {"gemma_math", gemma_reward},
    {"dapo", dapo_reward, check_dapo_label},
    {"f1", f1_reward},
    {"gpqa", gpqa_reward, check_choice_label},
};

bool reward_rule_find(const char *name, RewardRule *rule, Error *err) {
    static const char prefix[] = "boxed_";
    *rule = (RewardRule){.boxed = text_starts_with(name, prefix)};
    Arena *arena = arena_new();
    StringList names = {0};
    for (size_t i = 0; i < COUNT(kinds); i++) {
        LIST_PUSH(arena, names, kinds[i].name);
        if (strcmp(kinds[i].name, name + (rule->boxed ? strlen(prefix) : 0)) == 0) rule->kind = &kinds[i];
    }
    if (!rule->kind) {
        error_set(err, ERROR_USER,
                  "there is no reward '%.100s'.\nChoose from: %s; or give your own as --reward-command.", name,
                  words_joined(arena, names, ", "));
    }
    arena_free(arena);
    return rule->kind != NULL;
}

bool reward_rule_check_label(RewardRule rule, const char *label, Error *err) {
    return !rule.kind->check_label || rule.kind->check_label(label, err);
}

double reward_rule_apply(RewardRule rule, Bytes response, const char *label) {
    enum { SUBSTITUTE = 0x1a }; /* ASCII's, for a NUL that would end the text early */
    Patterns patterns = {arena_new()};
    char *whole = arena_alloc(patterns.arena, response.size + 1);
    for (size_t i = 0; i < response.size; i++) whole[i] = (char)(response.data[i] ? response.data[i] : SUBSTITUTE);
    const char *text = rule.boxed ? boxed_answer(patterns.arena, whole) : whole;
    const double reward = rule.kind->apply(&patterns, text ? text : "", label);
    arena_free(patterns.arena);
    return reward;
}
