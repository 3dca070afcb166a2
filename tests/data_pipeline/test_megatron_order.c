/* Pretraining rows against those of Megatron's own dataset builder. */
#include <stdlib.h>
#include <string.h>

#include "data/blend.h"
#include "data/twister.h"
#include "data_pipeline/fixture.h"

#define GOLDEN "tests/data/megatron/"

/* A case's flags, less those about steps, which give the numbers of rows. */
typedef struct Run {
    const char *flags;
    int64_t train_rows, validation_rows;
} Run;

static Run read_run(Arena *arena, const Json *words) {
    enum { ITERS, BATCH, INTERVAL, EVAL_ITERS, MICRO_BATCH, STEP_FLAGS };
    static const char *const names[STEP_FLAGS] = {"--train-iters", "--global-batch-size", "--eval-interval",
                                                  "--eval-iters", "--micro-batch-size"};
    int64_t values[STEP_FLAGS] = {1, 1, 1, 1, 1};
    const char *flags = "";
    for (size_t i = 0; i < json_object_array_length(words); i++) {
        const char *word = json_object_get_string(json_object_array_get_idx(words, i));
        int n = 0;
        while (n < STEP_FLAGS && strcmp(word, names[n]) != 0) n++;
        if (n < STEP_FLAGS) {
            values[n] = strtoll(json_object_get_string(json_object_array_get_idx(words, ++i)), NULL, 10);
        } else {
            flags = arena_printf(arena, "%s %s%s", flags, text_starts_with(word, "data/") ? GOLDEN : "", word);
        }
    }
    const int64_t evaluations = values[ITERS] / values[INTERVAL] + 1;
    return (Run){flags, values[ITERS] * values[BATCH], evaluations * values[EVAL_ITERS] * values[BATCH]};
}

static void check_numbers(const char *name, const Json *expected, const char *key, const int32_t *found,
                          int32_t count) {
    const Json *list = json_get(expected, key);
    if ((int32_t)json_object_array_length(list) != count) fail_msg("%s: %s has %d entries", name, key, count);
    for (int32_t i = 0; i < count; i++) {
        const int32_t value = json_object_get_int(json_object_array_get_idx(list, i));
        if (found[i] != value) fail_msg("%s: %s[%d] is %d, expected %d", name, key, i, found[i], value);
    }
}

static void check_row(DataFixture *f, const char *name, Dataset *dataset, DataPart part, int64_t index,
                      const Json *expected) {
    const Row *row = read_row(f, dataset, part, index);
    name = arena_printf(f->arena, "%s, part %d, row %lld", name, part, (long long)index);
    int32_t *mask = ARENA_ARRAY(f->arena, int32_t, row->length);
    for (int32_t i = 0; i < row->length; i++) mask[i] = row->loss_mask[i];
    check_numbers(name, expected, "input_ids", row->input_ids, row->length);
    check_numbers(name, expected, "labels", row->labels, row->length);
    check_numbers(name, expected, "loss_mask", mask, row->length);
    if (json_get(expected, "cu_seqlens")) {
        check_numbers(name, expected, "cu_seqlens", row->starts, row->segments + 1);
        check_numbers(name, expected, "position_ids", row->positions, row->length);
    } else {
        assert_int_equal(row->segments, 1);
        for (int32_t i = 0; i < row->length; i++) assert_int_equal(row->positions[i], i);
    }
}

static void rows_equal_megatrons(void **state) {
    DataFixture *f = *state;
    const Json *golden = json_read_object(f->arena, GOLDEN "order.json", &f->err);
    assert_ok(golden, &f->err);
    const Json *cases = json_get(golden, "cases");
    assert_int_equal(json_object_array_length(cases), 11);
    for (size_t c = 0; c < json_object_array_length(cases); c++) {
        const Json *test = json_object_array_get_idx(cases, c);
        const char *name = json_get_string(test, "name");
        const Run run = read_run(f->arena, json_get(test, "flags"));
        Dataset *dataset = ordered_dataset(f, run.flags, run.train_rows);
        assert_ok(dataset_order(dataset, PART_VALIDATION, run.validation_rows, &f->err), &f->err);
        check_row(f, name, dataset, PART_TRAIN, run.train_rows - 1, json_get(test, "last_row")); /* out of turn */
        for (DataPart part = PART_TRAIN; part <= PART_VALIDATION; part++) {
            const Json *rows = json_get(test, part == PART_TRAIN ? "rows" : "validation_rows");
            for (size_t r = 0; r < json_object_array_length(rows); r++) {
                check_row(f, name, dataset, part, (int64_t)r, json_object_array_get_idx(rows, r));
            }
        }
    }
}

static void twister_equals_numpys(void **state) {
    Twister twister;
    twister_seed(&twister, 1234);
    assert_int_equal(twister_word(&twister), 822569775);
    uint32_t items[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9};
    const uint32_t shuffled[] = {7, 2, 9, 1, 0, 8, 4, 5, 6, 3};
    twister_seed(&twister, 1234);
    twister_shuffle(&twister, items, COUNT(items));
    assert_memory_equal(items, shuffled, sizeof items);
}

static void a_blend_gives_the_same_rows_in_any_order(void **state) {
    const DataFixture *f = *state;
    enum { ROWS = 5000, STRIDE = 1777 };
    const double weights[] = {0.5, 0.3, 0.2};
    Blend *blend = blend_new(f->arena, weights, COUNT(weights), ROWS);
    int64_t sources[ROWS], source_rows[ROWS], used[COUNT(weights)] = {0};
    for (int64_t r = 0; r < ROWS; r++) {
        sources[r] = blend_find(blend, r, &source_rows[r]);
        assert_int_equal(source_rows[r], used[sources[r]]++);
    }
    for (size_t s = 0; s < COUNT(weights); s++) assert_near("rows", (double)used[s], weights[s] * ROWS, 1);
    for (int64_t i = 0; i < ROWS; i++) {
        int64_t r = i * STRIDE % ROWS, source_row;
        assert_int_equal(blend_find(blend, r, &source_row), sources[r]);
        assert_int_equal(source_row, source_rows[r]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {DATA_TEST(rows_equal_megatrons), cmocka_unit_test(twister_equals_numpys),
                                       DATA_TEST(a_blend_gives_the_same_rows_in_any_order)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
