/* What a case's function calls: the making of operands, and launches. */
#include <math.h>
#include <stdarg.h>

#include "base/file.h"
#include "kernels/operand.h"

void trial_fail(Trial *t, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    printf("FAIL %s: ", t->label);
    vprintf(format, arguments);
    printf("\n");
    va_end(arguments);
    t->failed = true;
}

bool trial_wait(Trial *t, const char *doing) {
    Error err;
    if (t->device_lost) return false;
    if (t->device->wait(t->device, &err)) return true;
    trial_fail(t, "%s: %s", doing, err.message);
    t->device_lost = true;
    return false;
}

const Operand *trial_operand_named(const Trial *t, const char *name) {
    for (int64_t i = 0; i < t->operands.count; i++) {
        if (strcmp(t->operands.items[i]->spec.name, name) == 0) return t->operands.items[i];
    }
    requirement_failed("an operand has this name", __FILE__, __LINE__);
}

const Operand *trial_operand_at(const Trial *t, const void *address) {
    for (int64_t i = 0; i < t->operands.count; i++) {
        if (t->operands.items[i]->matrix.data == address) return t->operands.items[i];
    }
    requirement_failed("an operand has this address", __FILE__, __LINE__);
}

static float draw(const Trial *t, const Spec *spec, uint64_t key, int64_t r, int64_t c) {
    const int64_t index = r * spec->cols + c;
    if (spec->values) return spec->values[index];
    if (spec->fill) return spec->fill(t->row, key, r, c);
    const float value = spec->mean + (spec->spread > 0 ? spec->spread : 1) * random_normal(key, (uint64_t)index);
    return spec->on_grid ? (floorf(value * 16) + 0.5F) / 16 : value;
}

static void draw_rows(const Trial *t, const Spec *spec, uint64_t seed, int64_t first, int64_t end, float *values) {
    const uint64_t key = random_key(random_key(seed, t->row->name), spec->name);
    const DType dtype = spec->storage == STORED_AS_PRECISION ? t->precision : DTYPE_F32;
#pragma omp parallel for collapse(2) if ((end - first) * spec->cols > 100000)
    for (int64_t r = first; r < end; r++) {
        for (int64_t c = 0; c < spec->cols; c++) {
            values[r * spec->cols + c] = round_to_dtype(draw(t, spec, key, r, c), dtype);
        }
    }
}

/* Moves the values along a random direction, by a step that is small beside them. */
static void nudge(const Trial *t, float *values, int64_t count) {
    double squares = 0;
    for (int64_t i = 0; i < count; i++) squares += (double)values[i] * values[i];
    const double step = t->nudge * fmin(1, sqrt(squares / (double)count));
    for (int64_t i = 0; i < count; i++) values[i] += (float)(step * (2 * random_uniform(3, (uint64_t)i) - 1));
}

static const float *starting_values(const Trial *t, const Operand *o) {
    if (o->spec.overwrites_primal) return o->primal->before;
    if (o->spec.role == ROLE_OUTPUT) return NULL;
    float *values = ARENA_ARRAY(t->arena, float, operand_count(o));
    if (!t->oracle) {
        draw_rows(t, &o->spec, 1, 0, o->spec.rows, values);
        return values;
    }
    memcpy(values, trial_operand_named(t->oracle, o->spec.name)->before, (size_t)operand_count(o) * sizeof(float));
    if (t->rewritten && operand_is_by_token(t, o)) {
        draw_rows(t, &o->spec, 2, t->row->rewrite.first, t->row->rewrite.end, values);
    }
    if (t->nudged && strcmp(t->nudged, o->spec.name) == 0) nudge(t, values, operand_count(o));
    return values;
}

static void add_operand(Trial *t, Operand *o, const void *bytes) {
    operand_place(t, o, bytes);
    LIST_PUSH(t->arena, t->operands, o); /* NOLINT(bugprone-sizeof-expression): the items are pointers */
}

Matrix trial_operand(Trial *t, const Spec *spec) {
    if (spec->absent || (spec->is_gradient && !spec->primal)) return (Matrix){0};
    Operand *o = ARENA_NEW(t->arena, Operand);
    o->spec = *spec;
    if (spec->is_gradient) {
        o->primal = trial_operand_at(t, spec->primal);
        o->spec.rows = o->primal->spec.rows;
        o->spec.cols = o->primal->spec.cols;
        o->spec.array = o->primal->spec.array;
        if (spec->storage == STORED_AS_PRECISION) o->spec.storage = o->primal->spec.storage;
    }
    DType dtype = o->spec.storage != STORED_AS_PRECISION || t->device->is_host ? DTYPE_F32 : t->precision;
    if (o->spec.storage == STORED_INT32) dtype = DTYPE_I32;
    o->matrix = matrix_dense(NULL, o->spec.rows, o->spec.cols, dtype);
    o->element_bytes = o->spec.storage == STORED_FP64 ? sizeof(double) : dtype_size(dtype);
    o->before = starting_values(t, o);
    add_operand(t, o, NULL);
    return o->matrix;
}

static void *add_bytes(Trial *t, const char *name, Role role, const void *host, size_t bytes) {
    Operand *o = ARENA_NEW(t->arena, Operand);
    o->spec = (Spec){.name = name, .role = role, .array = true};
    o->matrix = matrix_dense(NULL, 1, (int64_t)bytes, DTYPE_U8);
    o->element_bytes = 1;
    add_operand(t, o, host);
    return o->matrix.data;
}

const void *trial_table(Trial *t, const char *name, const void *host, size_t bytes) {
    return add_bytes(t, name, ROLE_TABLE, host, bytes);
}

void *trial_opaque(Trial *t, const char *name, size_t bytes) {
    return add_bytes(t, name, ROLE_OPAQUE, NULL, bytes);
}

const int32_t *trial_ids(Trial *t, const char *name, int32_t limit) {
    int32_t *ids = ARENA_ARRAY(t->arena, int32_t, t->tokens);
    ids[0] = limit - 1;
    for (int64_t i = 2; i < t->tokens; i++) {
        ids[i] = (int32_t)(random_bits(random_key(1, name), (uint64_t)i) % (uint64_t)limit);
    }
    return trial_table(t, name, ids, (size_t)t->tokens * sizeof *ids);
}

DropoutSite trial_dropout(Trial *t, float rate) {
    if (rate == 0) return (DropoutSite){0};
    const DropoutClock clock = {.seed = 0x123456789abcdefULL, .first_token = 5000000000ULL}; /* past 32 bits */
    return (DropoutSite){rate, 0xfedcba987654321ULL, trial_table(t, "dropout clock", &clock, sizeof clock)};
}

void *trial_scan_kept(Trial *t, const Scan *scan) {
    if (!t->device->kernels->scan_kept_bytes) {
        trial_fail(t, "the back end has no scan_kept_bytes");
        return NULL;
    }
    trial_hide_operands(t, true);
    const size_t bytes = t->device->kernels->scan_kept_bytes(scan);
    trial_hide_operands(t, false);
    return trial_opaque(t, "kept", bytes);
}

enum { STAGE_NEW, STAGE_MEASURING };

static bool begin_measuring(Trial *t, Call *call, bool kernel_exists) {
    if (t->failed || (t->nudged && text_ends_with(call->kernel, "_backward"))) return false;
    if (!kernel_exists) {
        trial_fail(t, "the back end has no %s", call->kernel);
        return false;
    }
    trial_hide_operands(t, true); /* while the planner measures, they point nowhere */
    call->launch = (Launch){.device = t->device, .measuring = true, .scratch = MEASURING_ADDRESS};
    return true;
}

static void begin_running(Trial *t, Call *call) {
    trial_hide_operands(t, false);
    call->measured = call->launch.scratch_used;
    const char *name = arena_printf(t->arena, "the scratch of %s", call->kernel);
    call->launch = (Launch){.device = t->device, .scratch = trial_opaque(t, name, call->measured)};
    if (t->recorded) t->device->record(t->device);
}

static void finish_running(Trial *t, const Call *call) {
    Recording *recording = t->recorded ? t->device->finish_recording(t->device) : NULL;
    if (recording) t->device->replay(t->device, recording);
    trial_wait(t, call->kernel);
    if (recording) t->device->release_recording(t->device, recording);
    if (call->launch.scratch_used > call->measured) {
        trial_fail(t, "%s took %zu bytes of scratch, but %zu when measured", call->kernel, call->launch.scratch_used,
                   call->measured);
    }
}

bool trial_advance(Trial *t, Call *call, bool kernel_exists) {
    switch (call->stage++) {
    case STAGE_NEW: return begin_measuring(t, call, kernel_exists);
    case STAGE_MEASURING: begin_running(t, call); return true;
    default: finish_running(t, call); return false;
    }
}
