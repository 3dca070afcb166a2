#include "train/step.h"

#include <math.h>

#include "train/optimiser.h"

static PassSpec spec_for_rows(const Model *model, PassKind kind, int64_t rows, int64_t seq_length) {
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
    return (PassSpec){kind, shape, training ? MTP_TRAINED : MTP_UNUSED};
}

Pass *training_pass(Model *model, int64_t micro_rows, int64_t seq_length) {
    const PassSpec spec = spec_for_rows(model, PASS_CROSS_ENTROPY, micro_rows, seq_length);
    return model_pass(model, &spec);
}

/* Each data rank takes one micro-batch of every round. */
static int64_t count_rounds(const Model *model, int64_t rows, int64_t micro_rows) {
    return ceil_div(rows, micro_rows * model->mesh->layout.data);
}

/* A full pipeline repeats itself with each group, so a timetable of very many rounds need not be written out. */
static int64_t rounds_to_plan(int64_t rounds, int64_t filling, int64_t group) {
    enum { AMPLE_ROUNDS = 1024 };
    if (rounds == 0) return filling;
    return min_i64(rounds, round_up(max_i64(filling, AMPLE_ROUNDS), group) + rounds % group);
}

size_t training_peak_bytes(Model *model, const Pass *training, const Options *options) {
    const Pipeline *pipeline = pipeline_new(model, &training->spec);
    const BatchShape *shape = &training->spec.shape;
    const int64_t filling = 2 * (model->segments.group + pipeline->shape.stages); /* more would take no more memory */
    const int64_t rounds =
        count_rounds(model, options_int(options, "global-batch-size"), ceil_div(shape->tokens, shape->longest));
    const size_t activations =
        pipeline_workspace_bytes(pipeline, rounds_to_plan(rounds, filling, pipeline->shape.group));
    const size_t update = optimiser_workspace_bytes(model->params, options);
    return params_bytes(model->params, NEED_OPTIMISER) + pipeline_buffer_bytes(pipeline) +
           (activations > update ? activations : update);
}

double stepper_host_bytes(const Model *model, int64_t micro_rows, int64_t seq_length, int64_t step_rows) {
    /* A token has an id, a label, a position, perhaps routes, a log-probability for each depth, and a byte of mask. */
    const int64_t routes = model->replays_routes ? route_width(model->config->routes) : 0;
    const size_t token = (3 + routes) * sizeof(int32_t) + (model->config->mtp.depths + 1) * sizeof(float) + 1;
    const double rounds = (double)count_rounds(model, step_rows, micro_rows);
    return rounds * (sizeof(Feed) + (double)micro_rows * (sizeof(Row) + (double)seq_length * (double)token));
}

Stepper *stepper_new(Model *model, Dataset *dataset, int64_t micro_rows, int64_t seq_length, int64_t step_rows) {
    const PassSpec training = spec_for_rows(model, PASS_CROSS_ENTROPY, micro_rows, seq_length);
    const PassSpec validation = spec_for_rows(model, PASS_SCORE, micro_rows, seq_length);
    const int64_t rounds = count_rounds(model, step_rows, micro_rows), capacity = rounds * micro_rows;
    Stepper *stepper = ARENA_NEW(model->arena, Stepper);
    *stepper = (Stepper){
        .model = model,
        .dataset = dataset,
        .training = pipeline_new(model, &training),
        .validation = pipeline_new(model, &validation),
        .micro_rows = micro_rows,
        .seq_length = seq_length,
        .step_rows = step_rows,
        .capacity = capacity,
        .rows = ARENA_ARRAY(model->arena, Row *, capacity),
        .logprobs = ARENA_ARRAY(model->arena, float, (model->config->mtp.depths + 1) * capacity * seq_length),
        .feeds = ARENA_ARRAY(model->arena, Feed, rounds),
    };
    for (int64_t r = 0; r < capacity; r++) {
        stepper->rows[r] = row_new(model->arena, (int32_t)seq_length);
        if (model->replays_routes) row_keep_routes(model->arena, stepper->rows[r], route_width(model->config->routes));
    }
    return stepper;
}

/* Takes this rank's micro-batch of each round. One for which no row is left is all padding, and still runs, since
 * other ranks may need its share of the weights or its experts. */
static bool fetch_rows(Stepper *stepper, DataPart part, int64_t first, int64_t count, Error *err) {
    REQUIRE(count <= stepper->step_rows);
    const Group *data = mesh_group(stepper->model->mesh, AXIS_DATA);
    stepper->count = 0;
    for (int64_t round = 0; round < count_rounds(stepper->model, count, stepper->micro_rows); round++) {
        const int64_t start = (round * data->size + data->rank) * stepper->micro_rows;
        const int rows = (int)max_i64(0, min_i64(stepper->micro_rows, count - start));
        stepper->feeds[round] = (Feed){.rows = (const Row *const *)stepper->rows + stepper->count,
                                       .count = rows,
                                       .first_token = (first + start) * stepper->seq_length};
        for (int r = 0; r < rows; r++) {
            if (!dataset_row(stepper->dataset, part, first + start + r, stepper->rows[stepper->count++], err))
                return false;
        }
    }
    return true;
}

static double real_tokens(const Row *const *rows, int64_t count) {
    int64_t tokens = 0;
    for (int64_t r = 0; r < count; r++) tokens += rows[r]->real_tokens;
    return (double)tokens;
}

/* Each depth's loss is the mean over all its learnt tokens of the step, however the rows are cut into micro-batches
 * and dealt to ranks. */
static void weigh_losses(const Stepper *stepper, int64_t rounds, double loss_scale) {
    const Mtp *mtp = &stepper->model->config->mtp;
    double counts[1 + MAX_PREDICTIONS] = {real_tokens((const Row *const *)stepper->rows, stepper->count)};
    for (int depth = 0; depth <= mtp->depths; depth++) {
        Loss counted = {0};
        for (int64_t r = 0; r < stepper->count; r++) row_add_loss(stepper->rows[r], depth, NULL, &counted);
        counts[1 + depth] = (double)counted.tokens;
    }
    host_sum(mesh_group(stepper->model->mesh, AXIS_DATA), counts, 2 + mtp->depths);
    for (Feed *feed = stepper->feeds; feed < stepper->feeds + rounds; feed++) {
        feed->auxiliary_scale = (float)(loss_scale * real_tokens(feed->rows, feed->count) / fmax(counts[0], 1));
        for (int depth = 0; depth <= mtp->depths; depth++) {
            const double weight = depth == 0 ? 1 : mtp->loss_factor / mtp->depths;
            feed->loss_scales[depth] = (float)(loss_scale * weight / fmax(counts[1 + depth], 1));
        }
    }
}

static bool download_logprobs(void *context, const Pass *pass, int64_t round, Error *err) {
    const Stepper *stepper = context;
    const int64_t length = stepper->seq_length;
    if (!pass->predictions[0].logprob) return true;
    pass_download_logprobs(pass, stepper->logprobs + round * stepper->micro_rows * length,
                           stepper->feeds[round].count * length, stepper->capacity * length);
    return true;
}

static bool queue_rounds(Stepper *stepper, Pipeline *pipeline, int64_t rounds, Error *err) {
    stepper->last_used = pipeline;
    return pipeline_run(pipeline, &(PipelineWork){stepper->feeds, rounds, true, download_logprobs, stepper}, err);
}

bool stepper_queue_gradient(Stepper *stepper, int64_t first, int64_t count, double loss_scale, Error *err) {
    const int64_t rounds = count_rounds(stepper->model, count, stepper->micro_rows);
    if (!fetch_rows(stepper, PART_TRAIN, first, count, err)) return false;
    weigh_losses(stepper, rounds, loss_scale);
    if (!queue_rounds(stepper, stepper->training, rounds, err)) return false;
    buffers_collect_statistics(stepper->model->buffers);
    return true;
}

static void add_row(const Stepper *stepper, int64_t r, Totals *totals) {
    const Row *row = stepper->rows[r];
    for (int depth = 0; depth < pipeline_last_pass(stepper->last_used)->prediction_count; depth++) {
        const float *logprobs = stepper->logprobs + (depth * stepper->capacity + r) * row->length;
        row_add_loss(row, depth, logprobs, &totals->losses[depth]);
    }
    for (int32_t d = 0; d < row->segments && row->starts[d] < row->real_tokens; d++) {
        const double length = row->starts[d + 1] - row->starts[d];
        totals->squared_lengths += length * length;
    }
    totals->real_tokens += row->real_tokens;
}

void stepper_add_totals(const Stepper *stepper, Totals *totals) {
    Mesh *mesh = stepper->model->mesh;
    const bool counts =
        pipeline_has_results(stepper->last_used) && mesh_group(mesh, AXIS_TENSOR | AXIS_CONTEXT)->rank == 0;
    if (mesh->rank > 0) *totals = (Totals){0}; /* what it held before is counted once */
    for (int64_t r = 0; r < stepper->count && counts; r++) add_row(stepper, r, totals);

    double sums[2 + 2 * MAX_PREDICTIONS] = {(double)totals->real_tokens, totals->squared_lengths};
    for (int depth = 0; depth < MAX_PREDICTIONS; depth++) {
        sums[2 + 2 * depth] = totals->losses[depth].sum;
        sums[3 + 2 * depth] = (double)totals->losses[depth].tokens;
    }
    host_sum(mesh_group(mesh, AXES_ALL), sums, COUNT(sums));
    totals->real_tokens = (int64_t)sums[0];
    totals->squared_lengths = sums[1];
    for (int depth = 0; depth < MAX_PREDICTIONS; depth++) {
        totals->losses[depth] = (Loss){.sum = sums[2 + 2 * depth], .tokens = (int64_t)sums[3 + 2 * depth]};
    }
}

bool stepper_name_documents(const Stepper *stepper, int64_t first, int64_t count, Arena *arena, StringList *places,
                            Error *err) {
    Mesh *mesh = stepper->model->mesh;
    const Group *data = mesh_group(mesh, AXIS_DATA);
    double *suspect = ARENA_ARRAY(arena, double, count);
    for (int64_t r = 0; r < stepper->count && pipeline_has_results(stepper->last_used); r++) {
        Totals totals = {0};
        add_row(stepper, r, &totals);
        const int64_t round = r / stepper->micro_rows;
        suspect[(round * data->size + data->rank) * stepper->micro_rows + r % stepper->micro_rows] =
            !isfinite(totals.losses[0].sum);
    }
    host_max(mesh_group(mesh, AXES_ALL), suspect, count);

    Row *row = row_new(arena, (int32_t)stepper->seq_length);
    row->sources = &(RowSources){arena, places};
    for (int wanted = 1; wanted >= 0; wanted--) {
        for (int64_t r = 0; r < count; r++) {
            if (suspect[r] == wanted && !dataset_row(stepper->dataset, PART_TRAIN, first + r, row, err)) return false;
        }
    }
    return true;
}

bool stepper_validate(Stepper *stepper, DataPart part, int64_t first, int64_t count, Totals *totals, Error *err) {
    Device *device = stepper->model->device;
    for (int64_t done = 0; done < count; done += stepper->step_rows) {
        const int64_t rows = min_i64(stepper->step_rows, count - done);
        if (!fetch_rows(stepper, part, first + done, rows, err) ||
            !queue_rounds(stepper, stepper->validation, count_rounds(stepper->model, rows, stepper->micro_rows), err) ||
            !device->wait(device, err)) {
            return false;
        }
        stepper_add_totals(stepper, totals);
    }
    return true;
}

/* The backward pass counts double. */
static double both_passes(Flops forward, double tokens, double squared_lengths) {
    return 3 * (forward.per_token * tokens + forward.per_pair * squared_lengths);
}

double step_flops(const Pass *training, double tokens, double squared_lengths) {
    return both_passes(training->flops, tokens, squared_lengths);
}

double training_flops(const Model *model, int64_t rows, int64_t seq_length) {
    const PassSpec spec = spec_for_rows(model, PASS_CROSS_ENTROPY, 1, seq_length);
    const double tokens = (double)(rows * seq_length);
    return both_passes(model_flops(model, &spec), tokens, tokens * (double)seq_length);
}
