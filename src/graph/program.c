#include "graph/program.h"

#include "base/log.h"
#include "graph/adjoint.h"
#include "graph/fuse.h"
#include "graph/overwrite.h"
#include "graph/plan.h"
#include "graph/sharding.h"

static void release_workspace(void *resource) {
    Workspace *workspace = resource;
    if (workspace->memory) workspace->device->release(workspace->device, workspace->memory);
    workspace->memory = NULL;
    workspace->bytes = 0;
}

Workspace *workspace_new(Arena *arena, Device *device) {
    Workspace *workspace = ARENA_NEW(arena, Workspace);
    workspace->device = device;
    arena_defer(arena, release_workspace, workspace);
    return workspace;
}

bool workspace_reserve(Workspace *workspace, size_t bytes, Error *err) {
    if (bytes <= workspace->bytes) return true;
    Device *device = workspace->device;
    if (!device->wait(device, err)) return false;
    release_workspace(workspace);
    workspace->memory = bytes <= device->memory_bytes ? device->allocate(device, bytes) : NULL;
    if (!workspace->memory) {
        return user_error(err, "%s has no room for %s of activations.\nUse fewer tokens at a time.",
                          device->description, human_bytes((double)bytes).text);
    }
    workspace->bytes = bytes;
    return true;
}

static Device *device_of(const Program *program) {
    return program->graph->params->device;
}

static void release_replay(Device *device, Replay *replay) {
    if (replay->recording) device->release_recording(device, replay->recording);
    replay->recording = NULL;
}

static void release_recordings(void *resource) {
    Program *program = resource;
    for (Direction direction = 0; direction < DIRECTIONS; direction++) {
        for (size_t i = 0; i < COUNT(program->replays[direction]); i++)
            release_replay(device_of(program), &program->replays[direction][i]);
    }
}

static size_t buffer_bytes(const Graph *graph) {
    size_t total = 0;
    for (int64_t b = 0; b < graph->buffers->list.count; b++) {
        const Buffer *buffer = graph->buffers->list.items[b];
        bool used = false;
        for (int64_t i = 0; i < graph->tensors.count && !used; i++) used = graph->tensors.items[i]->buffer == buffer;
        if (used) total += buffer->bytes;
    }
    return total;
}

Program *program_compile(Graph *graph) {
    graph_finish(graph);
    graph_fuse(graph);
    graph_add_sharding(graph);
    const MemoryPlan plan = graph_plan(graph);
    Program *program = ARENA_NEW(graph->arena, Program);
    *program = (Program){.graph = graph,
                         .workspace_bytes = plan.passing_bytes + plan.slot_bytes,
                         .slot_bytes = plan.slot_bytes,
                         .slot_offset = plan.passing_bytes,
                         .buffer_bytes = buffer_bytes(graph)};
    arena_defer(graph->arena, release_recordings, program);
    return program;
}

static char *base_address(const Program *program, const Tensor *base) {
    const Tensor *planned = base->container ? base->container : base;
    char *address = program->memory + (planned->in_slot ? program->slot_offset : 0) + planned->offset;
    if (base->container) address += base->offset;
    if (base->storage == STORAGE_PARAM) address = base->param->arrays[base->array];
    if (base->storage == STORAGE_BUFFER) address = base->buffer->memory;
    REQUIRE(address);
    return address;
}

static void bind_nodes(const Program *program) {
    const Graph *graph = program->graph;
    for (int64_t i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph->nodes.items[i];
        for (int64_t b = 0; b < node->bindings.count; b++) {
            const Binding *binding = &node->bindings.items[b];
            binding_set(node, binding, base_address(program, binding->tensor->base));
        }
    }
}

void program_use_slot(Program *program, size_t offset) {
    if (offset == program->slot_offset) return;
    program->slot_offset = offset;
    bind_nodes(program);
}

bool program_load(Program *program, Workspace *workspace, Error *err) {
    if (!workspace_reserve(workspace, program->workspace_bytes, err)) return false;
    if (program->memory == workspace->memory) return true;
    const Graph *graph = program->graph;
    for (int64_t i = 0; i < graph->tensors.count; i++) {
        Buffer *buffer = graph->tensors.items[i]->buffer;
        if (buffer && !buffer_allocate(graph->buffers, buffer, err)) return false;
    }
    release_recordings(program);
    program->memory = workspace->memory;
    bind_nodes(program);
    return true;
}

void program_unload(Program *program) {
    release_recordings(program);
    program->memory = NULL;
}

static _Thread_local Inspector inspector;
static _Thread_local void *inspector_context;

void program_set_inspector(Inspector inspect, void *context) {
    inspector = inspect;
    inspector_context = context;
}

static void launch_nodes(const Program *program, int64_t first, int64_t end) {
    device_of(program)->rows_apart = program->graph->rows_apart;
    for (int64_t i = first; i < end; i = node_loop_end(program->graph, i)) {
        const Node *node = program->graph->nodes.items[i];
        if (inspector) inspector(inspector_context, program, i);
        if (node->op->repeats) {
            while (node->op->repeats(node->operands))
                launch_nodes(program, i + 1, node_loop_end(program->graph, i) - 1);
            continue;
        }
        Launch launch = {.device = device_of(program)};
        if (node->scratch) launch.scratch = base_address(program, node->scratch);
        node->op->run(&launch, node->operands);
        REQUIRE(launch.scratch_used <= (node->scratch ? tensor_bytes(node->scratch) : 0));
    }
    device_of(program)->rows_apart = false;
}

static void time_nodes(const Program *program, int64_t first, int64_t end) {
    Device *device = device_of(program);
    if (device->is_host) {
        for (int64_t i = first; i < end; i = node_loop_end(program->graph, i)) {
            const double started = seconds_now();
            launch_nodes(program, i, i + 1);
            program->node_seconds[i] += seconds_now() - started;
        }
        return;
    }
    device->mark_time(device, first);
    for (int64_t i = first, next = first; i < end; i++) {
        if (i == next) { /* a loop's time is all its first node's */
            next = node_loop_end(program->graph, i);
            launch_nodes(program, i, next);
        }
        device->mark_time(device, i + 1);
    }
    Error stays; /* for the caller's own wait */
    if (!device->wait(device, &stays)) return;
    for (int64_t i = first; i < end; i++) program->node_seconds[i] += device->seconds_between(device, i, i + 1);
}

void program_run(Program *program, Direction direction) {
    REQUIRE(program->memory);
    Device *device = device_of(program);
    const Graph *graph = program->graph;
    const int64_t first = direction == FORWARD ? 0 : graph->forward_nodes;
    const int64_t end = direction == FORWARD ? graph->forward_nodes : graph->nodes.count;
    const uint64_t overwriting = choose_overwriting_nodes(graph, first, end);
    const bool varies = graph->exchanges || graph->has_slots || graph->params->last_gradients;
    if (program->node_seconds || !device->record || varies || inspector) {
        (program->node_seconds ? time_nodes : launch_nodes)(program, first, end);
        return;
    }
    Replay *replay = &program->replays[direction][overwriting != 0];
    if (replay->overwriting != overwriting) release_replay(device, replay);
    if (!replay->recording) {
        device->record(device);
        launch_nodes(program, first, end);
        *replay = (Replay){device->finish_recording(device), overwriting};
    }
    if (replay->recording) device->replay(device, replay->recording);
}

void *program_address(const Program *program, const Tensor *x) {
    REQUIRE(program->memory && x->storage == STORAGE_PINNED);
    return base_address(program, x);
}

void program_upload(const Program *program, const Tensor *x, const void *host, size_t bytes) {
    REQUIRE(bytes <= tensor_bytes(x));
    device_of(program)->upload(device_of(program), program_address(program, x), host, bytes);
}

void program_download(const Program *program, void *host, const Tensor *x, size_t bytes) {
    REQUIRE(bytes <= tensor_bytes(x));
    device_of(program)->download(device_of(program), host, program_address(program, x), bytes);
}
