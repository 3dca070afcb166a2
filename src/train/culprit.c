#include "train/culprit.h"

#include <math.h>

#include "graph/buckets.h"
#include "graph/node.h"
#include "train/tally.h"

enum { BLOCK_ELEMENTS = 1 << 20, NO_PART = -1 };

/* A layer, or what lies between layers. */
typedef struct Part {
    const char *name, *title;
} Part;

typedef struct Search {
    Model *model;
    LIST(Part) parts; /* in the order of the forward pass */
    int final_norm, head;
    void *stored;
    float *values;
    bool passed; /* the pass in hand has met such a value, so all that follows is only its effect */

    /* The earliest over all micro-batches. Moments count the parts forward, and then backward. */
    int moment;
} Search;

static void list_parts(Arena *arena, Search *search) {
    const ModelConfig *config = search->model->config;
    LIST_PUSH(arena, search->parts, (Part){"embedding", "the embedding"});
    for (int i = 0; i < config->layer_count; i++)
        LIST_PUSH(arena, search->parts, (Part){config->layers[i].place.name, config->layers[i].kind->title});
    search->final_norm = (int)search->parts.count;
    LIST_PUSH(arena, search->parts, (Part){"decoder", "the final norm"});
    search->head = (int)search->parts.count;
    LIST_PUSH(arena, search->parts, (Part){"output_layer", "the logits and the loss"});
    for (int i = config->layer_count; i < config->used_layer_count; i++) {
        const int place = i - config->layer_count, length = config->mtp.block_length;
        if (place % length == 0) {
            const char *block = arena_printf(arena, MTP_PREFIX "%d", place / length);
            LIST_PUSH(arena, search->parts, (Part){block, "its projection or norms"});
        }
        LIST_PUSH(arena, search->parts, (Part){config->layers[i].place.name, config->layers[i].kind->title});
    }
}

/* The innermost part that holds the node. The head has no scope of its own. */
static int part_of(const Search *search, const Node *node) {
    const char *prefix = node->scope->prefix;
    int part = search->head;
    size_t longest = 0;
    for (int i = 0; i < search->parts.count; i++) {
        const char *name = search->parts.items[i].name;
        const size_t length = strlen(name);
        if (length <= longest || strncmp(prefix, name, length) != 0 || prefix[length] != '.') continue;
        longest = length;
        part = i;
    }
    return part;
}

/* The number of the last node before `reader` that writes some of `x`, or -1. */
static int64_t find_writer(const Graph *graph, int64_t reader, const Tensor *x) {
    for (int64_t i = reader - 1; i >= max_i64(x->base->first_use, 0); i--) {
        const Node *node = graph->nodes.items[i];
        for (int64_t b = 0; b < node->bindings.count; b++) {
            const Binding *binding = &node->bindings.items[b];
            if (binding->access == ACCESS_WRITE && binding->tensor->base == x->base) return i;
        }
    }
    return -1;
}

static bool is_finite_matrix(const Search *search, Matrix m) {
    Device *device = search->model->device;
    const size_t size = dtype_size(m.dtype);
    const int64_t extent = (m.rows - 1) * m.stride + m.cols;
    for (int64_t first = 0; first < extent; first += BLOCK_ELEMENTS) {
        const int64_t count = min_i64(BLOCK_ELEMENTS, extent - first);
        Error stays; /* for the caller's own wait */
        device->download(device, search->stored, (const char *)m.data + (size_t)first * size, (size_t)count * size);
        if (!device->wait(device, &stays)) return true;
        floats_from(search->values, search->stored, m.dtype, count);
        for (int64_t i = 0; i < count; i++) {
            if (!isfinite(search->values[i]) && (first + i) % m.stride < m.cols) return false;
        }
    }
    return true;
}

static int moment_of(const Search *search, int part, bool backward) {
    return backward ? 2 * (int)search->parts.count - 1 - part : part;
}

/* Inside a layer a tensor may have rows that nothing writes, or an infinity that means something. What leaves it has
 * not. */
static void inspect_inputs(void *context, const Program *program, int64_t number) {
    Search *search = context;
    const Graph *graph = program->graph;
    const Node *node = graph->nodes.items[number];
    const bool backward = number >= graph->forward_nodes, staged = search->model->mesh->layout.pipeline > 1;
    if (number == 0 || number == graph->forward_nodes)
        search->passed = backward && search->moment < search->parts.count;
    for (int64_t b = 0; b < node->bindings.count && !search->passed; b++) {
        const Binding *binding = &node->bindings.items[b];
        const Tensor *x = binding->tensor;
        const bool is_activation = x->base->storage == STORAGE_PLANNED || x->base->storage == STORAGE_PINNED;
        if (binding->access != ACCESS_READ || binding->kind != FIELD_MATRIX || !is_activation || x->dtype > DTYPE_F16)
            continue;
        const int64_t writer = find_writer(graph, number, x);
        const int part = writer >= 0 ? part_of(search, graph->nodes.items[writer]) : NO_PART;
        if (part == NO_PART || part == part_of(search, node)) continue;
        search->passed = !is_finite_matrix(search, *(const Matrix *)((const char *)node->operands + binding->offset));
        /* The borders of pipeline stages share the final norm's scope, and only hand on what they were given. */
        const bool hands_on = staged && backward && part == search->final_norm;
        if (search->passed && !hands_on)
            search->moment = (int)min_i64(search->moment, moment_of(search, part, backward));
    }
}

/* Of those whose gradient is not finite, the one that the backward pass reaches first; or NULL. */
static bool find_parameter(ParamStore *params, const Param **found, Error *err) {
    buckets_sum_gradients(params);
    double last = -1;
    bool ok = true;
    for (int64_t i = params->list.count - 1; i >= 0 && ok && last < 0; i--) {
        const Param *param = params->list.items[i];
        ArrayTally tally = {0};
        ok = param->frozen || param->elsewhere || tally_own_part(params, param, ARRAY_GRADIENT, &tally, err);
        if (!isfinite(tally.squares)) last = (double)i;
    }
    Group *all = mesh_group(params->mesh, AXES_ALL);
    host_max(all, &last, 1);
    *found = last >= 0 ? params->list.items[(int64_t)last] : NULL;
    return host_agree(all, ok, err);
}

static bool describe(const Search *search, const Repetition *repetition, Culprit *culprit, Error *err) {
    const int parts = (int)search->parts.count;
    const int moment = repetition->bad_loss && search->moment >= parts ? search->head : search->moment;
    if (moment < 2 * parts) {
        const Part *part = &search->parts.items[moment_of(search, moment, moment >= parts)];
        snprintf(culprit->name, sizeof culprit->name, "%s", part->name);
        snprintf(culprit->description, sizeof culprit->description, "the %s pass of %s (%s)",
                 moment < parts ? "forward" : "backward", part->name, part->title);
        return true;
    }
    const Param *param = NULL;
    if (repetition->has_gradients && !find_parameter(search->model->params, &param, err)) return false;
    if (!param) return true;
    snprintf(culprit->name, sizeof culprit->name, "%s", param->name);
    snprintf(culprit->description, sizeof culprit->description, "the gradient of %s", param->name);
    return true;
}

bool culprit_find(Model *model, const Repetition *repetition, Culprit *culprit, Error *err) {
    Arena *arena = arena_new();
    Search search = {model, .stored = ARENA_ARRAY(arena, float, BLOCK_ELEMENTS),
                     .values = ARENA_ARRAY(arena, float, BLOCK_ELEMENTS)};
    list_parts(arena, &search);
    search.moment = 2 * (int)search.parts.count;
    *culprit = (Culprit){0};

    program_set_inspector(inspect_inputs, &search);
    bool ok = repetition->queue(repetition->context, err) && model->device->wait(model->device, err);
    program_set_inspector(NULL, NULL);
    if (ok) {
        double earliness = -search.moment;
        host_max(mesh_group(model->mesh, AXES_ALL), &earliness, 1);
        search.moment = (int)-earliness;
        ok = describe(&search, repetition, culprit, err);
    }
    arena_free(arena);
    return ok;
}
