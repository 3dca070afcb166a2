/* The public API, against the golden model qwen3_5. */
#include <math.h>
#include <string.h>

#include "base/json.h"
#include "braid.h"
#include "support/check.h"

#define MODEL "tests/data/models/qwen3_5"

enum { DOCUMENTS = 3, REAL = 45 + 3 + 140, SLOTS = 200 };
static const int32_t real_sums[] = {0, 45, 48, REAL};

typedef struct Golden {
    Arena *arena;
    const Json *expected;
    int32_t ids[REAL];
    float logprobs[REAL]; /* by place, 0 at a document's end */
} Golden;

static double number_at(const Json *array, size_t index) {
    return json_object_get_double(json_object_array_get_idx(array, index));
}

static int read_golden(void **state) {
    Error err;
    Arena *arena = arena_new();
    Golden *golden = *state = ARENA_NEW(arena, Golden);
    golden->arena = arena;
    golden->expected = json_read_object(arena, MODEL "/expected.json", &err);
    const Json *batch = json_read_object(arena, MODEL "/batch.json", &err);
    if (!golden->expected || !batch) return 1;
    for (size_t d = 0; d < DOCUMENTS; d++) {
        const Json *ids = json_object_array_get_idx(json_get(batch, "documents"), d);
        const Json *scores =
            json_get(json_object_array_get_idx(json_get(golden->expected, "documents"), d), "logprobs");
        for (size_t t = 0; t < json_object_array_length(ids); t++) {
            golden->ids[real_sums[d] + t] = (int32_t)number_at(ids, t);
            golden->logprobs[real_sums[d] + t] = (float)number_at(scores, t);
        }
    }
    return 0;
}

static int free_golden(void **state) {
    arena_free(((Golden *)*state)->arena);
    return 0;
}

static braid_model *open_model(bool trainable) {
    static const char *const flags[] = {
        "--model",        MODEL, "--fp32",           "--clip-grad", "0",           "--adam-beta2", "0.95",
        "--weight-decay", "0",   "--max-new-tokens", "9",           "--ignore-eos"};
    braid_error error;
    braid_model *model = braid_open(flags, COUNT(flags), trainable, &error);
    assert_ok(model, &error);
    return model;
}

static void borders_are_resolved_or_refused(void **state) {
    static const struct {
        const char *why;
        int32_t tokens, lengths[DOCUMENTS + 1], slots[DOCUMENTS + 1];
        const char *refusal;
    } cases[] = {
        {"no padding", REAL, {0, 45, 48, REAL}},
        {"padding at the tail", SLOTS, {0, 45, 48, REAL}},
        {"padding between the documents", SLOTS, {0, 45, 48, REAL}, {0, 48, 56, SLOTS}},
        {"padded borders that end short", SLOTS, {0, 45, 48, REAL}, {0, 48, 56, 196}, "ends at 196"},
        {"a document longer than its slot", SLOTS, {0, 45, 48, REAL}, {0, 40, 56, SLOTS}, "padded slot has 40"},
        {"a first border other than 0", SLOTS, {1, 45, 48, REAL}, {0}, "starts at 1"},
        {"falling borders", SLOTS, {0, 48, 45, REAL}, {0}, "falls from 48"},
        {"an end beyond the tokens", 100, {0, 45, 48, REAL}, {0}, "beyond the 100"},
    };
    const Golden *golden = *state;
    braid_model *model = open_model(false);
    for (size_t i = 0; i < COUNT(cases); i++) {
        const bool padded = cases[i].slots[DOCUMENTS] > 0;
        const int32_t *starts = padded && !cases[i].refusal ? cases[i].slots : real_sums;
        int32_t ids[SLOTS];
        float expected[SLOTS] = {0}, found[SLOTS];
        for (int t = 0; t < SLOTS; t++) ids[t] = -7; /* padding may hold anything */
        for (int d = 0; d < DOCUMENTS; d++) {
            const size_t length = (size_t)(real_sums[d + 1] - real_sums[d]);
            memcpy(ids + starts[d], golden->ids + real_sums[d], length * sizeof(int32_t));
            memcpy(expected + starts[d], golden->logprobs + real_sums[d], length * sizeof(float));
        }
        const braid_batch batch = {ids, cases[i].tokens, DOCUMENTS, cases[i].lengths, padded ? cases[i].slots : NULL};
        braid_error error = {0};
        const bool ok = braid_score(model, &batch, found, NULL, &error);
        if (cases[i].refusal) {
            if (ok || error.status != 2 || !strstr(error.message, cases[i].refusal))
                fail_msg("%s: %s", cases[i].why, error.message);
            continue;
        }
        assert_ok(ok, &error);
        for (int t = 0; t < cases[i].tokens; t++) assert_near(cases[i].why, found[t], expected[t], 2e-4);
    }
    braid_close(model);
}

static double mean_of(const float *values) {
    double sum = 0;
    for (int t = 0; t < REAL; t++) sum += values[t];
    return sum / (REAL - DOCUMENTS);
}

static void an_own_loop_takes_the_golden_adamw_steps(void **state) {
    const Golden *golden = *state;
    const Json *adamw = json_get(golden->expected, "adamw");
    const braid_batch batch = {golden->ids, REAL, DOCUMENTS, real_sums};
    braid_model *model = open_model(true);
    braid_error error;
    float logprobs[REAL], gradient[REAL];
    for (int t = 0; t < REAL; t++) gradient[t] = -1.0F / (REAL - DOCUMENTS);
    for (size_t step = 0; step < 5; step++) {
        double norm = 0;
        assert_ok(braid_forward(model, &batch, logprobs, NULL, &error) &&
                      braid_backward(model, gradient, NULL, &error) && braid_step(model, 1e-3, &norm, &error),
                  &error);
        assert_near("loss", -mean_of(logprobs), number_at(json_get(adamw, "losses"), step), 3e-4);
        assert_near("gradient norm", norm / number_at(json_get(adamw, "grad_norms"), step), 1, 1e-3);
    }
    assert_false(braid_backward(model, gradient, NULL, &error));
    braid_close(model);
}

static void the_entropy_has_a_gradient_that_lowers_it(void **state) {
    const braid_batch batch = {((const Golden *)*state)->ids, REAL, DOCUMENTS, real_sums};
    braid_model *model = open_model(true);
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
    braid_model *model = open_model(false);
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
