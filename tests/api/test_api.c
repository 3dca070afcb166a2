/* The public API, against the golden model qwen3_5. */
#include <math.h>
#include <string.h>

#include "api/golden.h"
#include "support/check.h"

static void borders_are_resolved_or_refused(void **state) {
    static const BorderCase cases[] = {
        {"no padding", REAL, {0, 45, 48, REAL}},
        {"padding at the tail", SLOTS, {0, 45, 48, REAL}},
        {"padding between the documents", SLOTS, {0, 45, 48, REAL}, {0, 48, 56, SLOTS}},
        {"padded borders that end short", SLOTS, {0, 45, 48, REAL}, {0, 48, 56, 196}, "ends at 196"},
        {"a document longer than its slot", SLOTS, {0, 45, 48, REAL}, {0, 40, 56, SLOTS}, "padded slot has 40"},
        {"a first border other than 0", SLOTS, {1, 45, 48, REAL}, {0}, "starts at 1"},
        {"falling borders", SLOTS, {0, 48, 45, REAL}, {0}, "falls from 48"},
        {"an end beyond the tokens", 100, {0, 45, 48, REAL}, {0}, "beyond the 100"},
    };
    braid_model *model = open_golden_model(false, NULL);
    for (size_t i = 0; i < COUNT(cases); i++) check_border_case(*state, model, &cases[i]);
    braid_close(model);
}

static void an_own_loop_takes_the_golden_adamw_steps(void **state) {
    braid_model *model = open_golden_model(true, NULL);
    check_adamw_steps(*state, model);
    braid_close(model);
}

static void the_entropy_has_a_gradient_that_lowers_it(void **state) {
    const braid_batch batch = {((const Golden *)*state)->ids, REAL, DOCUMENTS, real_sums};
    braid_model *model = open_golden_model(true, NULL);
    braid_error error;
    float before[REAL], after[REAL], gradient[REAL];
    for (int t = 0; t < REAL; t++) gradient[t] = 1;
    assert_ok(braid_forward(model, &batch, NULL, before, &error) && braid_backward(model, NULL, gradient, &error) &&
                  braid_step(model, 1e-3, NULL, &error) && braid_score(model, &batch, NULL, after, &error),
              &error);
    assert_true(mean_of(before) > 0 && mean_of(before) < log(256));
    assert_true(mean_of(after) < mean_of(before) - 0.02);
    braid_close(model);
}

static void generated_tokens_score_as_they_were_sampled(void **state) {
    enum { PROMPT = 5, NEW = 9 };
    braid_model *model = open_golden_model(false, NULL);
    braid_error error;
    braid_tokens tokens;
    int32_t ids[PROMPT + NEW];
    float scores[PROMPT + NEW];
    assert_ok(braid_encode(model, "braid", PROMPT, &tokens, &error), &error);
    memcpy(ids, tokens.ids, PROMPT * sizeof(int32_t));
    assert_string_equal(braid_decode(model, tokens.ids, tokens.count, NULL, &error), "braid");
    assert_ok(braid_generate(model, ids, PROMPT, 7, &tokens, &error), &error);
    assert_int_equal(tokens.count, NEW);
    memcpy(ids + PROMPT, tokens.ids, NEW * sizeof(int32_t));
    assert_ok(
        braid_score(model, &(braid_batch){ids, PROMPT + NEW, 1, (int32_t[]){0, PROMPT + NEW}}, scores, NULL, &error),
        &error);
    for (int t = 0; t < NEW; t++) assert_near("logprob", tokens.logprobs[t], scores[PROMPT - 1 + t], 2e-4);
    braid_close(model);
}

static bool stop_at_the_second_step(const char *metrics, void *steps) {
    assert_non_null(strstr(metrics, "\"lm_loss\":"));
    return ++*(int *)steps != 2;
}

static void an_observer_can_stop_a_run_that_then_resumes(void **state) {
    const Golden *golden = *state;
    const char *save = temporary_directory(golden->arena);
    const char *const flags[] = {"--model", MODEL,    "--mock-data", "--seq-length", "32", "--train-iters",
                                 "3",       "--save", save};
    braid_error error;
    int steps = 0;
    for (int expected = 2; expected <= 3; expected++) {
        assert_ok(braid_train(flags, COUNT(flags), stop_at_the_second_step, &steps, &error), &error);
        assert_int_equal(steps, expected);
        assert_int_equal(path_exists(path_join(golden->arena, save, "hf/config.json")), expected == 3);
    }
    assert_null(braid_open((const char *[]){"--hiden-size", "8"}, 2, false, &error));
    assert_non_null(strstr(error.message, "hidden-size"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(borders_are_resolved_or_refused),
        cmocka_unit_test(an_own_loop_takes_the_golden_adamw_steps),
        cmocka_unit_test(the_entropy_has_a_gradient_that_lowers_it),
        cmocka_unit_test(generated_tokens_score_as_they_were_sampled),
        cmocka_unit_test(an_observer_can_stop_a_run_that_then_resumes),
    };
    return cmocka_run_group_tests(tests, read_golden, free_golden);
}
