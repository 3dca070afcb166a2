#include "train/step.h"

#include "train/optimiser.h"

static Pass *pass_for_rows(Model *model, PassKind kind, int64_t rows, int64_t seq_length) {
    const bool training = kind == PASS_CROSS_ENTROPY;
    const BatchShape shape = {
        .tokens = rows * seq_length,
        .longest = seq_length,
        .max_positions = seq_length,
        .training = training,
        .layer_statistics = training && model->layer_statistics,
        .slots = training && model->layer_statistics ? rows : 0,
        .max_logits = training && model->max_logits,
    };
    return model_pass(model, &(PassSpec){kind, shape, training ? MTP_TRAINED : MTP_UNUSED});
}

Pass *training_pass(Model *model, int64_t micro_rows, int64_t seq_length) {
    return pass_for_rows(model, PASS_CROSS_ENTROPY, micro_rows, seq_length);
}

size_t training_peak_bytes(const Model *model, const Pass *training, const Options *options) {
    const size_t activations = training->program->workspace_bytes;
    const size_t update = optimiser_workspace_bytes(model->params, options);
    return params_bytes(model->params, NEED_OPTIMISER) + training->program->buffer_bytes +
           (activations > update ? activations : update);
}

Stepper *stepper_new(Model *model, Dataset *dataset, int64_t micro_rows, int64_t seq_length, int64_t capacity) {
    Stepper *stepper = ARENA_NEW(model->arena, Stepper);
    *stepper = (Stepper){
        .model = model,
        .dataset = dataset,
        .training = training_pass(model, micro_rows, seq_length),
        .validation = pass_for_rows(model, PASS_SCORE, micro_rows, seq_length),
        .micro_rows = micro_rows,
        .seq_length = seq_length,
        .capacity = capacity,
        .rows = ARENA_ARRAY(model->arena, Row *, capacity),
        .logprobs = ARENA_ARRAY(model->arena, float, (model->config->mtp.depths + 1) * capacity * seq_length),
    };
    for (int64_t r = 0; r < capacity; r++) {
        stepper->rows[r] = row_new(model->arena, (int32_t)seq_length);
        if (model->replays_routes) row_keep_routes(model->arena, stepper->rows[r], route_width(model->config->routes));
    }
    return stepper;
}

static bool fetch_rows(Stepper *stepper, DataPart part, int64_t first, int64_t count, Error *err) {
    REQUIRE(count <= stepper->capacity);
    stepper->count = count;
    for (int64_t r = 0; r < count; r++) {
        if (!dataset_row(stepper->dataset, part, first + r, stepper->rows[r], err)) return false;
    }
    return true;
}

/* Each depth's loss is the mean over all its learnt tokens of the step, however the rows are cut into micro-batches. */
static void weigh_losses(const Stepper *stepper, double loss_scale, Feed *feed) {
    const Mtp *mtp = &stepper->model->config->mtp;
    for (int depth = 0; depth <= mtp->depths; depth++) {
        Loss counted = {0};
        for (int64_t r = 0; r < stepper->count; r++) row_add_loss(stepper->rows[r], depth, NULL, &counted);
        const double weight = depth == 0 ? 1 : mtp->loss_factor / mtp->depths;
        feed->loss_scales[depth] = (float)(loss_scale * weight / (double)max_i64(counted.tokens, 1));
    }
}

static double real_tokens(const Stepper *stepper, int64_t first, int64_t count) {
    int64_t tokens = 0;
    for (int64_t r = first; r < first + count; r++) tokens += stepper->rows[r]->real_tokens;
    return (double)tokens;
}

static bool queue_rows(Stepper *stepper, Pass *pass, int64_t first_row, double loss_scale, Error *err) {
    const int64_t length = stepper->seq_length;
    const double step_tokens = real_tokens(stepper, 0, stepper->count);
    Feed feed = {0};
    if (pass == stepper->training) weigh_losses(stepper, loss_scale, &feed);
    stepper->last_pass = pass;
    for (int64_t r = 0; r < stepper->count; r += stepper->micro_rows) {
        feed.rows = (const Row *const *)stepper->rows + r;
        feed.count = (int)min_i64(stepper->micro_rows, stepper->count - r);
        feed.first_token = (first_row + r) * length;
        feed.auxiliary_scale =
            step_tokens > 0 ? (float)(loss_scale * real_tokens(stepper, r, feed.count) / step_tokens) : 0;
        if (!pass_feed(stepper->model, pass, &feed, err)) return false;
        program_run(pass->program, FORWARD);
        if (pass == stepper->training) program_run(pass->program, BACKWARD);
        pass_download_logprobs(pass, stepper->logprobs + r * length, feed.count * length, stepper->capacity * length);
    }
    return true;
}

bool stepper_queue_gradient(Stepper *stepper, int64_t first, int64_t count, double loss_scale, Error *err) {
    if (!fetch_rows(stepper, PART_TRAIN, first, count, err) ||
        !queue_rows(stepper, stepper->training, first, loss_scale, err)) {
        return false;
    }
    buffers_collect_statistics(stepper->model->buffers);
    return true;
}

void stepper_add_totals(const Stepper *stepper, Totals *totals) {
    for (int64_t r = 0; r < stepper->count; r++) {
        const Row *row = stepper->rows[r];
        for (int depth = 0; depth < stepper->last_pass->prediction_count; depth++) {
            const float *logprobs = stepper->logprobs + (depth * stepper->capacity + r) * row->length;
            row_add_loss(row, depth, logprobs, &totals->losses[depth]);
        }
        for (int32_t d = 0; d < row->segments && row->starts[d] < row->real_tokens; d++) {
            const double length = row->starts[d + 1] - row->starts[d];
            totals->squared_lengths += length * length;
        }
        totals->real_tokens += row->real_tokens;
    }
}

bool stepper_validate(Stepper *stepper, int64_t first, int64_t count, Totals *totals, Error *err) {
    Device *device = stepper->model->device;
    for (int64_t done = 0; done < count; done += stepper->capacity) {
        if (!fetch_rows(stepper, PART_VALIDATION, first + done, min_i64(stepper->capacity, count - done), err) ||
            !queue_rows(stepper, stepper->validation, 0, 0, err) || !device->wait(device, err)) {
            return false;
        }
        stepper_add_totals(stepper, totals);
    }
    return true;
}

bool review_layers(Model *model, const Options *options, const Totals *totals, bool updated, Json *metrics,
                   Error *err) {
    Arena *arena = arena_new();
    Json *by_layer = json_owned(arena, json_object_new_object());
    Review review = {arena,
                     .options = options,
                     .params = model->params,
                     .buffers = model->buffers,
                     .updated = updated,
                     .real_tokens = totals->real_tokens,
                     .metrics = metrics};
    bool ok = true;
    for (int i = 0; i < model->config->used_layer_count && ok; i++) {
        const Layer *layer = &model->config->layers[i];
        if (!layer->kind->review) continue;
        review.place = layer->place;
        if (model->layer_statistics) {
            review.layer_metrics = json_object_new_object();
            json_object_object_add(by_layer, layer->place.name, review.layer_metrics);
        }
        ok = layer->kind->review(layer->config, &review, err);
    }
    if (model->layer_statistics) json_object_object_add(metrics, "layers", json_object_get(by_layer));
    arena_free(arena);
    return ok;
}

double step_flops(const Pass *training, double tokens, double squared_lengths) {
    const Flops forward = graph_flops(training->program->graph);
    /* The backward pass counts double, but has no product for the gradient of a frozen weight. */
    const double passes = training->program->graph->params->adapted ? 2 : 3;
    return passes * forward.per_token * tokens + 3 * forward.per_pair * squared_lengths;
}
