/* The built-in rewards, against miles' own results and cases that were worked out from its rules. */
#include <string.h>

#include "base/json.h"
#include "rl/rules.h"
#include "support/check.h"

static void check_reward(const char *why, const char *name, const char *response, const char *label, double expected) {
    RewardRule rule;
    Error err;
    assert_ok(reward_rule_find(name, &rule, &err) && reward_rule_check_label(rule, label, &err), &err);
    assert_near(why, reward_rule_apply(rule, (Bytes){response, strlen(response)}, label), expected, 1e-12);
}

static void rewards_match_miles(void **state) {
    Arena *arena = arena_new();
    Error err;
    const Json *file = json_read_object(arena, "tests/data/megatron/rl_rewards.json", &err);
    assert_ok(file, &err);
    const Json *cases = json_get(file, "cases");
    assert_true(json_object_array_length(cases) > 0);
    for (size_t i = 0; i < json_object_array_length(cases); i++) {
        Json *c = json_object_array_get_idx(cases, i);
        check_reward(json_line(c), json_get_string(c, "type"), json_get_string(c, "response"),
                     json_get_string(c, "label"), json_object_get_double(json_get(c, "reward")));
    }
    arena_free(arena);
}

static const struct {
    const char *why, *name, *response, *label;
    double reward;
} cases[] = {
    {"white space around it", "exact", " \n42\u00a0\t", "42", 1},
    {"more than the label", "exact", "42.", "42", 0},
    {"another case", "exact", "paris", "Paris", 0},
    {"only the boxed answer", "boxed_exact", "so \\boxed{a{b}}", "a{b}", 1},
    {"a pattern anywhere", "regex", "it is 1234, then", "\\b\\d{4}\\b", 1},
    {"an anchored pattern", "regex", "it is 1234", "^\\d+$", 0},
    {"a pattern that matches nothing at all", "regex", "abc", "x*", 1},
    {"a group that takes no part", "regex", "b", "(a)?(b)", 1},
    {"a character beyond ASCII", "regex", "é", "^\\w$", 1},
    {"a pattern that backtracks without end", "regex", "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa!", "^(a+)+$", 0},
    {"nested fractions and roots", "math", "\\boxed{\\frac{\\sqrt{12}}{4}}", "\\frac{\\sqrt3}{2}", 1},
    {"a product without a sign", "math", "\\boxed{2(x+y)}", "2y+2x", 1},
    {"pi", "math", "\\boxed{\\pi \\cdot 3}", "3\\pi", 1},
    {"a rounded value", "math", "\\boxed{0.333333}", "\\frac{1}{3}", 0},
    {"a mixed number", "math", "\\boxed{1\\frac{1}{4}}", "1.25", 1},
    {"a root that holds only for positive x", "math", "\\boxed{\\sqrt{x^2}}", "x", 0},
    {"an anagram", "math", "\\boxed{listen}", "silent", 0},
    {"a tuple by its parts", "math", "\\boxed{(0.25, x+1)}", "(\\frac{1}{4}, 1+x)", 1},
    {"integers beyond a double", "math", "\\boxed{12345678901234567891}", "12345678901234567890", 0},
    {"a division by zero", "math", "\\boxed{1/0}", "x/0", 0},
    {"an empty box", "math", "\\boxed{}", "1", 0},
    {"a label of zero", "math", "\\boxed{0}", "0", 1},
    {"a negative integer", "dapo", "Answer: -7", "-7", 1},
    {"case beyond ASCII", "f1", "ÉCOLE", "école", 1},
};

static void rewards_follow_their_rules(void **state) {
    for (size_t i = 0; i < COUNT(cases); i++)
        check_reward(cases[i].why, cases[i].name, cases[i].response, cases[i].label, cases[i].reward);
}

static void deep_nesting_earns_nothing(void **state) {
    enum { DEPTH = 50000 };
    static const char *const openers[] = {"(", "-", "\\sqrt{", "sqrt"};
    for (size_t i = 0; i < COUNT(openers); i++) {
        Arena *arena = arena_new();
        char *response = arena_alloc(arena, (size_t)DEPTH * 8), *end = stpcpy(response, "\\boxed{");
        for (int level = 0; level < DEPTH; level++) end = stpcpy(end, openers[i]);
        end = stpcpy(end, "2");
        memset(end, '}', strchr(openers[i], '{') ? DEPTH + 1 : 1);
        check_reward(openers[i], "math", response, "x", 0);
        arena_free(arena);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(rewards_match_miles),
                                       cmocka_unit_test(rewards_follow_their_rules),
                                       cmocka_unit_test(deep_nesting_earns_nothing)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
