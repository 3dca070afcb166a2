#include "train/pipeline.h"

static Group *stages_of(const Pipeline *pipeline) {
    return mesh_group(pipeline->model->mesh, AXIS_PIPELINE);
}

Pipeline *pipeline_new(Model *model, const PassSpec *spec) {
    const int stages = model->mesh->layout.pipeline, chunks = model->segments.count / stages;
    Pipeline *pipeline = ARENA_NEW(model->arena, Pipeline);
    *pipeline =
        (Pipeline){model, ARENA_ARRAY(model->arena, Pass *, chunks), {stages, chunks, .group = model->segments.group}};
    PassSpec own = *spec;
    for (own.chunk = 0; own.chunk < chunks; own.chunk++) pipeline->passes[own.chunk] = model_pass(model, &own);
    pipeline->shape.backward = pipeline->passes[0]->program->graph->differentiable;
    return pipeline;
}

Pass *pipeline_last_pass(const Pipeline *pipeline) {
    return pipeline->passes[pipeline->shape.chunks - 1];
}

bool pipeline_has_results(const Pipeline *pipeline) {
    return stages_of(pipeline)->rank == pipeline->shape.stages - 1;
}

size_t pipeline_buffer_bytes(const Pipeline *pipeline) {
    size_t bytes = 0;
    for (int chunk = 0; chunk < pipeline->shape.chunks; chunk++)
        bytes += pipeline->passes[chunk]->program->buffer_bytes;
    return bytes;
}

/* The workspace has what the chunks' passes take turns in, then each chunk's slots, then the buffers. */
typedef struct Running {
    const Pipeline *pipeline;
    Timetable table;
    size_t *slot_offsets; /* by chunk; then that of the buffers */
    size_t border_bytes, buffer_stride, workspace_bytes;
} Running;

static Running prepare(Arena *arena, const Pipeline *pipeline, int64_t micro_batches) {
    PipelineShape shape = pipeline->shape;
    shape.micro_batches = micro_batches;
    Running run = {pipeline, timetable_new(arena, &shape, stages_of(pipeline)->rank),
                   ARENA_ARRAY(arena, size_t, shape.chunks + 1)};
    for (int chunk = 0; chunk < shape.chunks; chunk++) {
        const Program *program = pipeline->passes[chunk]->program;
        run.slot_offsets[0] =
            (size_t)max_i64((int64_t)run.slot_offsets[0], (int64_t)(program->workspace_bytes - program->slot_bytes));
    }
    for (int chunk = 0; chunk < shape.chunks; chunk++) {
        run.slot_offsets[chunk + 1] =
            run.slot_offsets[chunk] + (size_t)run.table.slots[chunk] * pipeline->passes[chunk]->program->slot_bytes;
    }
    const Border *border = &pipeline->passes[0]->border;
    const Tensor *crossing = border->inputs[FORWARD] ? border->inputs[FORWARD] : border->outputs[FORWARD];
    run.border_bytes = crossing ? tensor_bytes(crossing) : 0;
    run.buffer_stride = (size_t)round_up((int64_t)run.border_bytes, DEVICE_ALIGNMENT);
    run.workspace_bytes = run.slot_offsets[shape.chunks] + (size_t)run.table.buffers * run.buffer_stride;
    return run;
}

size_t pipeline_workspace_bytes(const Pipeline *pipeline, int64_t micro_batches) {
    Arena *arena = arena_new();
    const size_t bytes = prepare(arena, pipeline, micro_batches).workspace_bytes;
    arena_free(arena);
    return bytes;
}

/* Its address, once its last transfer is over. */
static char *free_buffer(const Running *run, int buffer) {
    const Pipeline *pipeline = run->pipeline;
    ticket_await(&pipeline->tickets.items[buffer]);
    return pipeline->model->workspace->memory + run->slot_offsets[pipeline->shape.chunks] +
           (size_t)buffer * run->buffer_stride;
}

static void start_transfers(const Running *run, Transfers batch) {
    if (batch.count == 0) return;
    Message messages[batch.count];
    for (int64_t i = 0; i < batch.count; i++) {
        const Transfer *transfer = &batch.items[i];
        messages[i] = (Message){transfer->sends, transfer->peer, free_buffer(run, transfer->buffer), run->border_bytes,
                                &run->pipeline->tickets.items[transfer->buffer]};
    }
    exchange_messages(stages_of(run->pipeline), messages, batch.count);
}

static bool take_turn(const Running *run, const Turn *turn, const PipelineWork *work, Error *err) {
    Model *model = run->pipeline->model;
    Device *device = model->device;
    Pass *pass = run->pipeline->passes[turn->chunk];
    Program *program = pass->program;
    start_transfers(run, turn->awaited);
    if (!program_load(program, model->workspace, err)) return false;
    if (program->graph->has_slots)
        program_use_slot(program, run->slot_offsets[turn->chunk] + (size_t)turn->slot * program->slot_bytes);
    if (turn->direction == FORWARD && !pass_feed(model, pass, &work->feeds[turn->micro_batch], err)) return false;
    if (turn->input != NO_BUFFER) {
        device->copy(device, program_address(program, pass->border.inputs[turn->direction]),
                     free_buffer(run, turn->input), run->border_bytes);
    }
    model->params->last_gradients = work->last_gradients && model->mesh->layout.ranks > 1 &&
                                    turn->direction == BACKWARD && turn->micro_batch == work->count - 1;
    program_run(program, turn->direction);
    if (turn->output != NO_BUFFER) {
        device->copy(device, free_buffer(run, turn->output),
                     program_address(program, pass->border.outputs[turn->direction]), run->border_bytes);
    }
    start_transfers(run, turn->then);
    return turn->direction == BACKWARD || work->after_forward(work->context, pass, turn->micro_batch, err);
}

bool pipeline_run(Pipeline *pipeline, const PipelineWork *work, Error *err) {
    Model *model = pipeline->model;
    Arena *arena = arena_new();
    const Running run = prepare(arena, pipeline, work->count);
    while (pipeline->tickets.count < run.table.buffers)
        LIST_PUSH(model->arena, pipeline->tickets, (Ticket){LANE_PIPELINE});
    group_connect(stages_of(pipeline), LANE_PIPELINE);
    bool ok = workspace_reserve(model->workspace, run.workspace_bytes, err);
    for (int64_t i = 0; i < run.table.count && ok; i++) ok = take_turn(&run, &run.table.turns[i], work, err);
    for (int buffer = 0; buffer < run.table.buffers && ok; buffer++) free_buffer(&run, buffer);
    arena_free(arena);
    return ok;
}
