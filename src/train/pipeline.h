/* Micro-batches through all the model's stages. With one stage that is a forward and a backward pass for each. */
#pragma once

#include "comm/exchange.h"
#include "model/pass.h"
#include "train/timetable.h"

typedef struct Pipeline {
    Model *model;
    Pass **passes; /* of this stage, by chunk */
    PipelineShape shape;
    LIST(Ticket) tickets; /* of the buffers */
} Pipeline;

/* Compiles the passes. It lives as long as the model. */
Pipeline *pipeline_new(Model *model, const PassSpec *spec);

/* The pass of this stage's last chunk. On the last stage it has the results. */
Pass *pipeline_last_pass(const Pipeline *pipeline);
bool pipeline_has_results(const Pipeline *pipeline);

size_t pipeline_workspace_bytes(const Pipeline *pipeline, int64_t micro_batches);
size_t pipeline_buffer_bytes(const Pipeline *pipeline);

typedef struct PipelineWork {
    const Feed *feeds;
    int64_t count;
    bool last_gradients; /* no more will be added before the update, so their sum over the ranks may start */

    /* Called when a micro-batch's forward pass through a chunk has been queued, to queue downloads. */
    bool (*after_forward)(void *context, const Pass *pass, int64_t micro_batch, Error *err);
    void *context;
} PipelineWork;

/* Queues all the passes. */
bool pipeline_run(Pipeline *pipeline, const PipelineWork *work, Error *err);
