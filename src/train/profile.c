#include "train/profile.h"

#include <math.h>
#include <stdlib.h>

#include "base/log.h"

typedef struct Cost {
    const char *name;
    int64_t calls;
    double seconds, flops, bytes;
    double bound; /* seconds: for each call, the longer of its FLOPs and its bytes at the device's peak rates */
} Cost;

typedef LIST(Cost) Costs;

void profile_start(const Stepper *stepper) {
    Program *program = stepper->training->passes[0]->program;
    program->node_seconds = ARENA_ARRAY(stepper->model->arena, double, program->graph->nodes.count);
}

double node_bytes_moved(const Node *node) {
    double bytes = 0;
    for (int64_t i = 0; i < node->bindings.count; i++) {
        const Binding *binding = &node->bindings.items[i];
        const Tensor *x = binding->tensor;
        if (x->base->storage == STORAGE_PARAM && node->flops.per_token == 0) continue;
        bytes +=
            (double)(x->rows * x->cols) * (double)dtype_size(x->dtype) * (binding->access == ACCESS_UPDATE ? 2 : 1);
    }
    return bytes;
}

static Cost *cost_named(Arena *arena, Costs *costs, const char *name) {
    for (int64_t i = 0; i < costs->count; i++) {
        if (strcmp(costs->items[i].name, name) == 0) return &costs->items[i];
    }
    LIST_PUSH(arena, *costs, (Cost){name});
    return &costs->items[costs->count - 1];
}

static Costs gather_costs(Arena *arena, const Stepper *stepper, const Totals *totals, double step_seconds) {
    const Program *program = stepper->training->passes[0]->program;
    const Device *device = stepper->model->device;
    const int64_t passes = ceil_div(stepper->count, stepper->micro_rows);
    const double tokens = (double)(passes * stepper->training->passes[0]->spec.shape.tokens);
    Costs costs = {0};
    double elsewhere = step_seconds;
    for (int64_t i = 0; i < program->graph->nodes.count; i++) {
        const Node *node = program->graph->nodes.items[i];
        const double flops = node->flops.per_token * tokens + node->flops.per_pair * totals->squared_lengths;
        const double bytes = (double)passes * node_bytes_moved(node);
        Cost *cost = cost_named(arena, &costs, node->op->name);
        cost->calls += passes;
        cost->seconds += program->node_seconds[i];
        cost->flops += flops;
        cost->bytes += bytes;
        if (device->peak_flops > 0 && device->peak_bandwidth > 0) {
            cost->bound += fmax(flops / device->peak_flops, bytes / device->peak_bandwidth);
        }
        elsewhere -= program->node_seconds[i];
    }
    LIST_PUSH(arena, costs, (Cost){"optimiser_and_host", 1, fmax(elsewhere, 0)});
    return costs;
}

static int slowest_first(const void *left, const void *right) {
    const Cost *a = left, *b = right;
    return (a->seconds < b->seconds) - (a->seconds > b->seconds);
}

void profile_finish(const Stepper *stepper, const Totals *totals, double step_seconds) {
    Arena *arena = arena_new();
    const Costs costs = gather_costs(arena, stepper, totals, step_seconds);
    stepper->training->passes[0]->program->node_seconds = NULL;
    qsort(costs.items, (size_t)costs.count, sizeof(Cost), slowest_first);
    log_info("A step of %.1f ms, run operation by operation:", 1e3 * step_seconds);
    log_info("  %-28s %6s %9s %6s %9s %7s %9s", "operation", "calls", "ms", "share", "TFLOP/s", "GB/s", "of bound");
    for (int64_t i = 0; i < costs.count; i++) {
        const Cost *c = &costs.items[i];
        const double seconds = fmax(c->seconds, 1e-9);
        log_info("  %-28s %6lld %9.2f %5.1f%% %9.3g %7.0f %9s", c->name, (long long)c->calls, 1e3 * c->seconds,
                 100 * c->seconds / step_seconds, c->flops / seconds / 1e12, c->bytes / seconds / 1e9,
                 c->bound > 0 ? arena_printf(arena, "%.0f%%", 100 * c->bound / seconds) : "");
    }
    arena_free(arena);
}
