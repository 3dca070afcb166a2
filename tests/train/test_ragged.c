/* Rows whose documents change every step never plan, allocate or record again, and bring no new shape of product,
 * which is what cuBLASLt chooses its algorithms by. It runs on the GPU if there is one. */
#include <stdio.h>

#include "base/file.h"
#include "base/random.h"
#include "support/check.h"
#include "train/run.h"

enum { STEPS = 50, DOCUMENTS = 1000, MOST_SHAPES = 256 };

typedef struct Counts {
    int64_t measured, allocated, recorded, shapes, passes;
} Counts;

static struct {
    Device device; /* with its own functions */
    Kernels kernels;
    Counts now, after_first_step;
    uint64_t shapes[MOST_SHAPES];
    int64_t steps, changes, last_squares;
} spy;

static void spy_matmul(Launch *launch, const Matmul *op) {
    const uint64_t shape =
        random_bits(random_bits((uint64_t)op->c.rows, (uint64_t)op->c.cols), (uint64_t)(op->a.rows * op->a.cols));
    int64_t known = 0;
    while (known < spy.now.shapes && spy.shapes[known] != shape) known++;
    assert_true(known < MOST_SHAPES);
    if (known == spy.now.shapes) spy.shapes[spy.now.shapes++] = shape;
    spy.now.measured += launch->measuring;
    spy.device.kernels->matmul(launch, op);
}

static void *spy_allocate(Device *device, size_t bytes) {
    spy.now.allocated++;
    return spy.device.allocate(device, bytes);
}

static void spy_record(Device *device) {
    spy.now.recorded++;
    spy.device.record(device);
}

static void spy_on(Device *device) {
    spy.device = *device;
    spy.kernels = *device->kernels;
    spy.kernels.matmul = spy_matmul;
    device->kernels = &spy.kernels;
    device->allocate = spy_allocate;
    if (device->record) device->record = spy_record;
}

static bool note_step(Json *metrics, void *context) {
    const Run *run = context;
    Totals totals = {0};
    stepper_add_totals(run->stepper, &totals);
    spy.changes += (int64_t)totals.squared_lengths != spy.last_squares;
    spy.last_squares = (int64_t)totals.squared_lengths;
    spy.now.passes = run->model->passes.count;
    if (spy.steps++ == 0) spy.after_first_step = spy.now;
    return true;
}

static void write_pairs(const char *path) {
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    for (uint64_t d = 0; d < DOCUMENTS; d++) {
        fprintf(file, "{\"prompt\": \"%0*d\", \"completion\": \"%0*d\"}\n", (int)(1 + random_bits(1, d) % 40), 1,
                (int)(1 + random_bits(2, d) % 50), 2);
    }
    assert_int_equal(fclose(file), 0);
}

static void ragged_rows_reuse_everything(void **state) {
    Error err;
    Arena *arena = arena_new();
    const char *path = path_join(arena, temporary_directory(arena), "pairs.jsonl");
    write_pairs(path);
    /* clang-format off */
    const char *const flags[] = {
        "--preset", "modern", "--hybrid-layer-pattern", "G-K+M*E", "--hidden-size", "32", "--ffn-hidden-size", "32",
        "--moe-ffn-hidden-size", "16", "--num-attention-heads", "1", "--linear-num-key-heads", "1",
        "--linear-num-value-heads", "1", "--sft", "--data-path", path, "--seq-length", "96", "--micro-batch-size", "1",
        "--global-batch-size", "2", "--train-iters", "50", "--eval-iters", "0", "--threads", "1"};
    /* clang-format on */
    Options *options = options_new(arena);
    Run *run = options_parse(options, COMMAND_TRAIN, COUNT(flags), flags, &err) ? run_open(arena, options, &err) : NULL;
    if (run) spy_on(run->model->device);
    assert_ok(run && run_train(run, note_step, run, &err), &err);

    assert_int_equal(spy.steps, STEPS);
    assert_true(spy.changes >= STEPS - 2);
    assert_true(spy.now.shapes > 0);
    assert_memory_equal(&spy.now, &spy.after_first_step, sizeof spy.now);
    arena_free(arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(ragged_rows_reuse_everything)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
