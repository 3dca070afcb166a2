#include "kernels/case.h"

#include <stdlib.h>

#include "kernels/operand.h"

/* A NaN in every floating-point type; then a large finite number, since a maximum or a comparison can hide a NaN. */
enum { FIRST_POISON = 0xff, SECOND_POISON = 0x7b };

static const float nudge_size = 1e-3F;

/* Nudged runs retrace the first, so they would show a sanitiser nothing new, and take most of its time. */
#ifdef BRAID_SANITISED
static const bool checks_slopes = false;
#else
static const bool checks_slopes = true;
#endif

typedef struct Run {
    const Bench *bench;
    const Suite *suite;
    Trial plan; /* what the trials on the back end start from */
    bool failed, device_lost;
} Run;

bool device_is_real_gpu(const Device *device) {
    return !device->is_host && !strstr(device->description, "emulated");
}

static Trial new_trial(const Run *run, const char *remark) {
    Trial t = run->plan;
    t.arena = arena_new();
    if (remark) t.label = arena_printf(t.arena, "%s (%s)", t.label, remark);
    return t;
}

/* False if there are no results to compare. */
static bool execute(const Run *run, Trial *t) {
    run->suite->run(t, t->row);
    const bool launched = !t->failed;
    for (int64_t i = 0; launched && i < t->operands.count; i++) operand_collect(t, t->operands.items[i]);
    if (t->device_lost) return false;
    trial_release_memory(t);
    return launched;
}

static void end_trial(Run *run, Trial *t) {
    run->failed |= t->failed;
    run->device_lost |= t->device_lost;
    arena_free(t->arena);
}

static void check_repeat(Run *run, const Trial *first) {
    Device *device = run->bench->second_device;
    Trial t = new_trial(run, device->is_host ? "again, on other threads and poison" : "again, on other poison");
    t.device = device;
    t.poison = SECOND_POISON;
    t.recorded = device_is_real_gpu(device);
    if (execute(run, &t)) compare_bits(&t, first);
    end_trial(run, &t);
}

static void check_rewrite(Run *run, const Trial *first) {
    Trial t = new_trial(run, "with some tokens rewritten");
    t.rewritten = true;
    if (execute(run, &t)) compare_bits(&t, first);
    end_trial(run, &t);
}

static void check_each_misaligned(Run *run, const Trial *first) {
    for (int64_t i = 0; i < first->operands.count && !run->device_lost; i++) {
        const Operand *o = first->operands.items[i];
        if (o->matrix.dtype == DTYPE_U8) continue;
        Trial t = new_trial(run, arena_printf(first->arena, "%s misaligned", o->spec.name));
        t.misaligned_operand = i;
        if (execute(run, &t)) compare_with_oracle(&t);
        end_trial(run, &t);
    }
}

static bool run_nudged(const Run *run, Trial *t, const Operand *gradient, float nudge) {
    *t = new_trial(run, "nudged");
    t->nudged = gradient->primal->spec.name;
    t->nudge = nudge;
    return execute(run, t);
}

static void check_gradients(Run *run, Trial *first) {
    for (int64_t i = 0; i < first->operands.count; i++) {
        const Operand *gradient = first->operands.items[i];
        if (!gradient->spec.is_gradient || !operand_is_result(gradient)) continue;
        Trial above, below;
        const bool has_above = run_nudged(run, &above, gradient, nudge_size);
        const bool has_below = run_nudged(run, &below, gradient, -nudge_size);
        if (has_above && has_below) compare_slope(first, gradient, &above, &below);
        end_trial(run, &above);
        end_trial(run, &below);
    }
}

static void check_back_end(Run *run) {
    const Case *row = run->plan.row;
    Trial first = new_trial(run, NULL);
    if (execute(run, &first)) {
        compare_with_oracle(&first);
        if (!getenv("BRAID_TEST_SLOW")) check_repeat(run, &first);
        if (row->rewrite.end > 0 && !run->device_lost) check_rewrite(run, &first);
        if (row->layout == LAYOUT_EACH_MISALIGNED && !first.failed) check_each_misaligned(run, &first);
        const bool on_reference = first.device->kernels == run->bench->reference->kernels;
        if (checks_slopes && on_reference && !row->kinked) check_gradients(run, &first);
    }
    end_trial(run, &first);
}

Verdict run_case(const Bench *bench, const Suite *suite, const Case *row, const char *label) {
    Run run = {.bench = bench, .suite = suite};
    run.plan = (Trial){
        .row = row,
        .device = bench->device,
        .precision = bench->precision,
        .tokens = case_tokens(row),
        .label = label,
        .layout = row->layout,
        .misaligned_operand = -1,
        .poison = FIRST_POISON,
    };
    Trial oracle = new_trial(&run, "on the reference");
    oracle.device = bench->reference;
    oracle.layout = LAYOUT_DENSE;
    if (execute(&run, &oracle)) {
        run.plan.oracle = &oracle;
        check_back_end(&run);
    }
    end_trial(&run, &oracle);
    if (run.device_lost) return VERDICT_DEVICE_LOST;
    return run.failed ? VERDICT_FAILED : VERDICT_PASSED;
}
