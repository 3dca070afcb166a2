/* The verdicts: results against the reference's, bits against an earlier trial's, gradients against slopes. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels/operand.h"

/* One element may be off by this many tolerances of the largest of: itself, its row's size and the operand's. */
enum { WORST_ELEMENT_FACTOR = 10 };

static bool verbose(void) {
    return getenv("BRAID_TEST_VERBOSE") != NULL;
}

/* Of the relative L2 error. */
static double tolerance_of(const Trial *t, const Spec *spec) {
    if (spec->accuracy == ACCURATE_EXACTLY) return 0;
    if (spec->accuracy == ACCURATE_TO_FP32 || t->precision == DTYPE_F32) return 2e-5;
    return t->precision == DTYPE_BF16 ? 1e-2 : 2e-3;
}

/* The root mean square of what was written in elements [first, first + count). */
static double size_of(const float *values, const bool *unwritten, int64_t first, int64_t count) {
    double squares = 0;
    int64_t written = 0;
    for (int64_t i = first; i < first + count; i++) {
        if (unwritten[i]) continue;
        squares += (double)values[i] * values[i];
        written++;
    }
    return written > 0 ? sqrt(squares / (double)written) : 0;
}

static double floor_of(const Trial *t, const Spec *spec) {
    if (!spec->floor_of) return 0;
    const Operand *other = trial_operand_named(t->oracle, trial_operand_at(t, spec->floor_of)->spec.name);
    return spec->floor_share * size_of(other->after, other->unwritten, 0, operand_count(other));
}

typedef struct Discrepancy {
    double relative_l2, worst; /* both relative; a NaN is infinitely wrong, and is left out of the first */
    int64_t worst_index;
    int64_t not_finite, bad, first_bad_row, last_bad_row;
} Discrepancy;

static void note_element(Discrepancy *d, const Operand *o, int64_t index, double relative, double bound) {
    if (relative > d->worst) {
        d->worst = relative;
        d->worst_index = index;
    }
    if (relative <= bound) return;
    if (d->bad++ == 0) d->first_bad_row = index / o->matrix.cols;
    d->last_bad_row = index / o->matrix.cols;
}

static Discrepancy measure(const Operand *o, const float *expected, const bool *unwritten, double floor, double bound) {
    const int64_t cols = o->matrix.cols;
    const double size = fmax(fmax(floor, 1e-30), size_of(expected, unwritten, 0, operand_count(o)));
    Discrepancy d = {0};
    double squares = 0;
    int64_t compared = 0;
    for (int64_t r = 0; r < o->matrix.rows; r++) {
        const double row_size = fmax(size, size_of(expected, unwritten, r * cols, cols));
        for (int64_t i = r * cols; i < (r + 1) * cols; i++) {
            const double error = fabs((double)o->after[i] - expected[i]);
            if (unwritten[i]) {
                note_element(&d, o, i, o->unwritten[i] ? 0 : INFINITY, bound);
            } else if (!isfinite(error)) {
                d.not_finite++;
                note_element(&d, o, i, INFINITY, bound);
            } else {
                squares += error * error;
                compared++;
                note_element(&d, o, i, error / fmax(row_size, fabsf(expected[i])), bound);
            }
        }
    }
    d.relative_l2 = sqrt(squares / (double)max_i64(compared, 1)) / size;
    return d;
}

static void compare_result(Trial *t, const Operand *o) {
    const Operand *oracle = trial_operand_named(t->oracle, o->spec.name);
    const float *expected = o->spec.expected ? o->spec.expected : oracle->after;
    if (o->spec.same_as) expected = trial_operand_at(t, o->spec.same_as)->after;
    const double tolerance = tolerance_of(t, &o->spec), bound = WORST_ELEMENT_FACTOR * tolerance;
    const Discrepancy d = measure(o, expected, oracle->unwritten, floor_of(t, &o->spec), bound);

    const int64_t i = d.worst_index, cols = o->matrix.cols;
    const char *figures =
        arena_printf(t->arena, "%s: L2 %.2e of %.0e; worst %.2e of %.0e at [%ld, %ld]: found %.8g, expected %.8g%s",
                     o->spec.name, d.relative_l2, tolerance, d.worst, bound, (long)(i / cols), (long)(i % cols),
                     o->after[i], expected[i], oracle->unwritten[i] ? " (unwritten)" : "");
    if (d.bad > 0) {
        trial_fail(t, "%s; %ld of %ld x %ld are bad (%ld not finite), in rows %ld to %ld", figures, (long)d.bad,
                   (long)o->matrix.rows, (long)cols, (long)d.not_finite, (long)d.first_bad_row, (long)d.last_bad_row);
    } else if (!(d.relative_l2 <= tolerance)) {
        trial_fail(t, "%s", figures);
    } else if (verbose()) {
        printf("  ok %s: %s: L2 %.2e, worst %.2e\n", t->label, o->spec.name, d.relative_l2, d.worst);
    }
}

void compare_with_oracle(Trial *t) {
    int64_t results = 0;
    for (int64_t i = 0; i < t->operands.count; i++) {
        if (!operand_is_result(t->operands.items[i]) || t->operands.items[i]->spec.unchecked) continue;
        compare_result(t, t->operands.items[i]);
        results++;
    }
    REQUIRE(results > 0);
}

static uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static void compare_result_bits(Trial *t, const Operand *o, const Operand *earlier) {
    int64_t free_first = 0, free_end = 0; /* the rows that may differ */
    if (t->rewritten) {
        if (!operand_is_by_token(t, o)) return;
        case_rewritten_documents(t->row, &free_first, &free_end);
        if (!o->spec.is_gradient) free_first = t->row->rewrite.first;
    }
    const int64_t cols = o->matrix.cols;
    int64_t differing = 0, first = 0, free_differing = 0;
    for (int64_t i = 0; i < operand_count(o); i++) {
        if (earlier->unwritten[i] || bits_of(o->after[i]) == bits_of(earlier->after[i])) continue;
        if (i >= free_first * cols && i < free_end * cols) {
            free_differing++;
        } else if (differing++ == 0) {
            first = i;
        }
    }
    if (differing > 0) {
        trial_fail(t, "%s: other bits in %ld elements, first at [%ld, %ld]: found %.9g, earlier %.9g", o->spec.name,
                   (long)differing, (long)(first / cols), (long)(first % cols), o->after[first], earlier->after[first]);
    }
    if (t->rewritten && free_differing == 0) trial_fail(t, "%s: other inputs changed nothing", o->spec.name);
}

void compare_bits(Trial *t, const Trial *first) {
    for (int64_t i = 0; i < t->operands.count; i++) {
        const Operand *o = t->operands.items[i];
        if (operand_is_result(o)) compare_result_bits(t, o, trial_operand_named(first, o->spec.name));
    }
}

typedef struct Sum {
    double total, squares;
} Sum;

static void add_term(Sum *sum, double term) {
    sum->total += term;
    sum->squares += term * term;
}

/* The function whose gradients a backward pass gives: the sum of the outputs times the gradients that reach them. */
static Sum objective(const Trial *t) {
    Sum sum = {0};
    for (int64_t i = 0; i < t->operands.count; i++) {
        const Operand *upstream = t->operands.items[i], *output = upstream->primal;
        if (!upstream->spec.is_gradient || upstream->spec.role != ROLE_INPUT) continue;
        for (int64_t j = 0; j < operand_count(output); j++) {
            if (!output->unwritten[j]) add_term(&sum, (double)output->after[j] * upstream->before[j]);
        }
    }
    return sum;
}

void compare_slope(Trial *t, const Operand *gradient, const Trial *above, const Trial *below) {
    const float *high = trial_operand_named(above, above->nudged)->before;
    const float *low = trial_operand_named(below, below->nudged)->before;
    Sum predicted = {0};
    for (int64_t i = 0; i < operand_count(gradient); i++) {
        if (gradient->unwritten[i]) continue;
        const double start = gradient->spec.role == ROLE_UPDATED ? gradient->before[i] : 0;
        add_term(&predicted, (gradient->after[i] - start) * ((double)high[i] - low[i]));
    }
    const Sum top = objective(above);
    const double found = top.total - objective(below).total;
    const double allowed = 1e-3 * sqrt(predicted.squares) + 3e-7 * sqrt(top.squares); /* curvature; fp32 outputs */
    const char *figures = arena_printf(t->arena, "%s: the finite difference is %.6g, and the gradient gives %.6g",
                                       gradient->spec.name, found, predicted.total);
    if (!(fabs(found - predicted.total) <= allowed)) {
        trial_fail(t, "%s, not within %.2g", figures, allowed);
    } else if (verbose()) {
        printf("  ok %s: %s\n", t->label, figures);
    }
}
