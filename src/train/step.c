#include "train/step.h"

static Pass *pass_for_rows(Model *model, PassKind kind, int64_t rows, int64_t seq_length) {
    const BatchShape shape = {
        .tokens = rows * seq_length,
        .longest = seq_length,
        .max_positions = seq_length,
        .dropout = kind == PASS_CROSS_ENTROPY,
    };
    return model_pass(model, &(PassSpec){kind, shape});
}

Pass *training_pass(Model *model, int64_t micro_rows, int64_t seq_length) {
    return pass_for_rows(model, PASS_CROSS_ENTROPY, micro_rows, seq_length);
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
        .logprobs = ARENA_ARRAY(model->arena, float, capacity *seq_length),
    };
    for (int64_t r = 0; r < capacity; r++) stepper->rows[r] = row_new(model->arena, (int32_t)seq_length);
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

static bool queue_rows(Stepper *stepper, Pass *pass, int64_t first_row, float loss_scale, Error *err) {
    for (int64_t r = 0; r < stepper->count; r += stepper->micro_rows) {
        const Feed feed = {
            .rows = (const Row *const *)stepper->rows + r,
            .count = (int)min_i64(stepper->micro_rows, stepper->count - r),
            .loss_scale = loss_scale,
            .first_token = (first_row + r) * stepper->seq_length,
        };
        if (!pass_feed(stepper->model, pass, &feed, err)) return false;
        program_run(pass->program, FORWARD);
        if (pass == stepper->training) program_run(pass->program, BACKWARD);
        const size_t bytes = (size_t)(feed.count * stepper->seq_length) * sizeof(float);
        program_download(pass->program, stepper->logprobs + r * stepper->seq_length, pass->logprob, bytes);
    }
    return true;
}

bool stepper_queue_gradient(Stepper *stepper, int64_t first, int64_t count, double loss_scale, Error *err) {
    if (!fetch_rows(stepper, PART_TRAIN, first, count, err)) return false;
    int64_t learnt = 0;
    for (int64_t r = 0; r < count; r++) {
        for (int64_t t = 0; t < stepper->seq_length; t++) learnt += stepper->rows[r]->loss_mask[t];
    }
    return queue_rows(stepper, stepper->training, first, (float)(loss_scale / (double)max_i64(learnt, 1)), err);
}

void stepper_add_totals(const Stepper *stepper, Totals *totals) {
    for (int64_t r = 0; r < stepper->count; r++) {
        const Row *row = stepper->rows[r];
        for (int32_t t = 0; t < row->length; t++) {
            if (row->loss_mask[t]) totals->loss -= stepper->logprobs[r * row->length + t];
            totals->learnt_tokens += row->loss_mask[t];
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

double step_flops(const Pass *training, double tokens, double squared_lengths) {
    const Flops forward = graph_flops(training->program->graph);
    return 3 * (forward.per_token * tokens + forward.per_pair * squared_lengths); /* the backward pass counts double */
}
