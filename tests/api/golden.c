#include "api/golden.h"

#include <string.h>

#include "support/check.h"

const int32_t real_sums[DOCUMENTS + 1] = {0, 45, 48, REAL};

static double number_at(const Json *array, size_t index) {
    return json_object_get_double(json_object_array_get_idx(array, index));
}

int read_golden(void **state) {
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

int free_golden(void **state) {
    arena_free(((Golden *)*state)->arena);
    return 0;
}

braid_model *open_golden_model(bool trainable, const char *const *more) {
    const char *flags[32] = {
        "--model",        MODEL, "--fp32",           "--clip-grad", "0",           "--adam-beta2", "0.95",
        "--weight-decay", "0",   "--max-new-tokens", "9",           "--ignore-eos"};
    int count = 0;
    while (flags[count]) count++;
    while (more && *more) flags[count++] = *more++;
    braid_error error;
    braid_model *model = braid_open(flags, count, trainable, &error);
    assert_ok(model, &error);
    return model;
}

double mean_of(const float *values) {
    double sum = 0;
    for (int t = 0; t < REAL; t++) sum += values[t];
    return sum / (REAL - DOCUMENTS);
}

void check_border_case(const Golden *golden, braid_model *model, const BorderCase *row) {
    const int32_t documents = row->first_alone ? 1 : DOCUMENTS;
    const bool padded = row->slots[documents] > 0;
    const int32_t *starts = padded && !row->refusal ? row->slots : real_sums;
    int32_t ids[SLOTS];
    float expected[SLOTS] = {0}, found[SLOTS];
    for (int t = 0; t < SLOTS; t++) ids[t] = -7; /* padding may hold anything */
    for (int d = 0; d < documents; d++) {
        const size_t length = (size_t)(real_sums[d + 1] - real_sums[d]);
        memcpy(ids + starts[d], golden->ids + real_sums[d], length * sizeof(int32_t));
        memcpy(expected + starts[d], golden->logprobs + real_sums[d], length * sizeof(float));
    }
    const braid_batch batch = {ids, row->tokens, documents, row->lengths, padded ? row->slots : NULL};
    braid_error error = {0};
    const bool ok = braid_score(model, &batch, found, NULL, &error);
    if (row->refusal) {
        if (ok || error.status != 2 || !strstr(error.message, row->refusal))
            fail_msg("%s: %s", row->why, error.message);
        return;
    }
    assert_ok(ok, &error);
    for (int t = 0; t < row->tokens; t++) assert_near(row->why, found[t], expected[t], 2e-4);
}

void check_adamw_steps(const Golden *golden, braid_model *model) {
    const Json *adamw = json_get(golden->expected, "adamw");
    const braid_batch batch = {golden->ids, REAL, DOCUMENTS, real_sums};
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
}
