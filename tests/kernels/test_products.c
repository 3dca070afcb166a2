/* The CPU's methods for large products, under every instruction set that this processor runs, against float64. */
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "kernels/kernels.h"
#include "support/check.h"

/* Of element k of a row of op(a), or of a column of op(b). `x` is uniform in (-1, 1). */
typedef float (*Values)(float x, int64_t line, int64_t k);

static float uniform(float x, int64_t line, int64_t k) {
    return x;
}

static float positive(float x, int64_t line, int64_t k) {
    return fabsf(x);
}

static float unlike_lines(float x, int64_t line, int64_t k) {
    return line % 7 == 3 ? 0 : ldexpf(x, (int)(line * 37 % 81) - 40);
}

static float huge(float x, int64_t line, int64_t k) {
    return x * 3e38F;
}

static float tiny(float x, int64_t line, int64_t k) {
    return x * 1e-25F;
}

static float one_peak(float x, int64_t line, int64_t k) {
    return k == line ? -1 : fabsf(x) * 1e-4F;
}

typedef struct ProductCase {
    const char *name;
    int64_t rows, cols, depth;
    bool transpose_a, transpose_b;
    Values a, b;
} ProductCase;

static const ProductCase cases[] = {
    {"forward, with edges each way", 301, 101, 99, false, true, uniform, uniform},
    {"an input gradient, in which a is shared", 97, 310, 130, false, false, uniform, uniform},
    {"a weight gradient of several stretches", 110, 99, 801, true, false, uniform, uniform},
    {"both transposed, and too small to divide", 97, 98, 99, true, true, uniform, uniform},
    {"terms that never cancel", 100, 100, 400, false, true, positive, positive},
    {"lines from 1e-12 to 1e12, and of zeros", 120, 100, 130, false, true, unlike_lines, unlike_lines},
    {"values whose squares overflow and underflow", 120, 100, 130, true, false, huge, tiny},
    {"the gradient of logits", 120, 100, 400, false, false, one_peak, uniform},
    {"a sum longer than a slab", 97, 96, 17001, false, true, uniform, uniform},
    {"more shared lines than a slab", 1601, 1550, 96, false, true, uniform, uniform},
};

enum { MOST_TERMS_CHECKED = 1 << 21, CHANGED_ROW = 5, GUARD_BYTES = 4096 };

static float *element(Matrix m, bool transposed, int64_t row, int64_t col) {
    return (float *)m.data + (transposed ? col * m.stride + row : row * m.stride + col);
}

/* The gaps between the rows hold NaN. */
static Matrix lines_new(Arena *arena, int64_t count, int64_t depth, bool transposed, Values values, uint64_t key) {
    Matrix m = {NULL, transposed ? depth : count, transposed ? count : depth, 0, DTYPE_F32};
    m.stride = m.cols + 3;
    m.data = ARENA_ARRAY(arena, float, m.rows *m.stride);
    memset(m.data, 0xff, (size_t)(m.rows * m.stride) * sizeof(float));
    for (int64_t line = 0; line < count; line++) {
        for (int64_t k = 0; k < depth; k++) {
            const float x = (float)(int32_t)random_bits(key, (uint64_t)(line * depth + k)) * 0x1p-31F;
            *element(m, transposed, line, k) = values(x, line, k);
        }
    }
    return m;
}

/* Within the scratch that it measured. */
static Matrix multiplied(Arena *arena, Device *device, int threads, Matmul op) {
    device->threads = threads;
    op.c = lines_new(arena, op.c.rows, op.c.cols, false, uniform, 3);
    Launch launch = {device, .measuring = true, .scratch = MEASURING_ADDRESS};
    device->kernels->matmul(&launch, &op);
    const size_t bytes = launch.scratch_used;
    launch = (Launch){device, .scratch = device->allocate(device, bytes + GUARD_BYTES)};
    memset(launch.scratch, 0xff, bytes);
    device->kernels->matmul(&launch, &op);
    for (size_t i = 0; i < GUARD_BYTES; i++) assert_int_equal(launch.scratch[bytes + i], 0);
    device->release(device, launch.scratch);
    return op.c;
}

/* A plain fp32 sum of terms that never cancel needs this bound too. Under it, a line of zeros gives exact zeros. */
static void check_values(const char *label, const ProductCase *row, const Matmul *op, Matrix c) {
    const int64_t step = ceil_div(row->rows * row->cols * row->depth, MOST_TERMS_CHECKED) | 1;
    for (int64_t place = row->rows * row->cols - 1; place >= 0; place -= step) {
        const int64_t i = place / row->cols, j = place % row->cols;
        double sum = 0, a_squares = 0, b_squares = 0;
        for (int64_t k = 0; k < row->depth; k++) {
            const double a = *element(op->a, op->transpose_a, i, k), b = *element(op->b, op->transpose_b, k, j);
            sum += a * b;
            a_squares += a * a;
            b_squares += b * b;
        }
        const double found = *element(c, false, i, j);
        const double roundings = row->a == positive ? 8 : 2.5;
        if (!(fabs(found - sum) <= roundings * FLT_EPSILON * sqrt(a_squares * b_squares)))
            fail_msg("%s: [%ld, %ld] is %.9g, not %.9g", label, (long)i, (long)j, found, sum);
    }
}

static void check_case(Device *device, const ProductCase *row) {
    Arena *arena = arena_new();
    const char *label = arena_printf(arena, "%s; %s", device->description, row->name);
    const Matmul op = {lines_new(arena, row->rows, row->depth, row->transpose_a, row->a, 1),
                       lines_new(arena, row->cols, row->depth, !row->transpose_b, row->b, 2),
                       {NULL, row->rows, row->cols},
                       row->transpose_a,
                       row->transpose_b};
    const Matrix c = multiplied(arena, device, 1, op);
    check_values(label, row, &op, c);

    *element(op.a, op.transpose_a, CHANGED_ROW, 0) = INFINITY;
    const Matrix again = multiplied(arena, device, 7, op);
    for (int64_t i = 0; i < c.rows; i++) {
        if (i != CHANGED_ROW && memcmp(matrix_row(c, i), matrix_row(again, i), (size_t)c.stride * sizeof(float)) != 0)
            fail_msg("%s: other threads, or another row, changed row %ld", label, (long)i);
    }
    for (int64_t j = 0; j < c.cols; j++) assert_false(isfinite(*element(again, false, CHANGED_ROW, j)));
    arena_free(arena);
}

static void check_method(const char *method) {
    static const char *const sets[] = {"avx512", "avx2", "baseline"};
    int ran = 0;
    setenv("BRAID_CPU_PRODUCTS", method, 1);
    for (size_t s = 0; s < COUNT(sets); s++) {
        Error err = {0};
        setenv("BRAID_CPU_ISA", sets[s], 1);
        Device *device = cpu_device_open(&(DeviceRequest){0}, &err);
        if (!device) continue;
        assert_non_null(strstr(device->description, method));
        for (size_t i = 0; i < COUNT(cases); i++) check_case(device, &cases[i]);
        device->close(device);
        ran++;
    }
    unsetenv("BRAID_CPU_ISA");
    unsetenv("BRAID_CPU_PRODUCTS");
    if (ran > 0) return;
    assert_string_equal(method, "amx");
    print_message("skipped: this processor has no AMX\n");
    skip();
}

static void plain_products_are_right(void **state) {
    check_method("plain");
}

static void paired_products_are_right(void **state) {
    check_method("paired");
}

static void amx_products_are_right(void **state) {
    check_method("amx");
}

static void an_unknown_method_is_refused(void **state) {
    Error err = {0};
    setenv("BRAID_CPU_PRODUCTS", "strassen", 1);
    assert_refused(cpu_device_open(&(DeviceRequest){0}, &err), &err, "BRAID_CPU_PRODUCTS is \"strassen\"");
    unsetenv("BRAID_CPU_PRODUCTS");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(plain_products_are_right),
        cmocka_unit_test(paired_products_are_right),
        cmocka_unit_test(amx_products_are_right),
        cmocka_unit_test(an_unknown_method_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
