#include "train/score.h"

#include "train/optimiser.h"
#include "train/pipeline.h"

/* Every rank reads all records, and packs them into a row for each data rank. Those are then scored side by side. */
typedef struct Scorer {
    Model *model;
    PassKind kind;
    const Group *data;
    Row **rows;
    int filling;
    int64_t length;  /* of a row */
    float *logprobs; /* [rows, depths + 1, length] */
    bool returns_routes;
    int32_t *routes; /* those taken: [rows, length, route width] */
    LIST(Pipeline *) pipelines;
    ScoreObserver observer;
    void *context;
    ScoreSummary *summary;
} Scorer;

static int64_t logprobs_per_row(const Scorer *scorer) {
    return (scorer->model->config->mtp.depths + 1) * scorer->length;
}

static int64_t routes_per_row(const Scorer *scorer) {
    return scorer->returns_routes ? scorer->length * route_width(scorer->model->config->routes) : 0;
}

static void make_room(Scorer *scorer, int64_t tokens) {
    Arena *arena = scorer->model->arena;
    scorer->length = tokens;
    scorer->rows = ARENA_ARRAY(arena, Row *, scorer->data->size);
    for (int r = 0; r < scorer->data->size; r++) scorer->rows[r] = row_new(arena, (int32_t)tokens);
    scorer->logprobs = ARENA_ARRAY(arena, float, scorer->data->size *logprobs_per_row(scorer));
    if (scorer->returns_routes)
        scorer->routes = ARENA_ARRAY(arena, int32_t, scorer->data->size * routes_per_row(scorer));
}

static void report_row(const Scorer *scorer, int r) {
    const Row *row = scorer->rows[r];
    const float *logprobs = scorer->logprobs + r * logprobs_per_row(scorer);
    for (int32_t d = 0; d < row->segments; d++) {
        const int64_t start = row->starts[d];
        ScoredRecord record = {row->starts[d + 1] - start, logprobs + start};
        if (scorer->returns_routes)
            record.routes = scorer->routes + (r * scorer->length + start) * route_width(scorer->model->config->routes);
        scorer->observer(&record, scorer->context);
    }
    for (int depth = 0; depth <= scorer->model->config->mtp.depths; depth++) {
        row_add_loss(row, depth, logprobs + depth * scorer->length, &scorer->summary->losses[depth]);
    }
}

static Pipeline *pipeline_for(Scorer *scorer, int64_t tokens) {
    const Pass *first = model_pass_for_tokens(scorer->model, scorer->kind, MTP_SCORED, tokens);
    for (int64_t i = 0; i < scorer->pipelines.count; i++) {
        if (scorer->pipelines.items[i]->passes[0] == first) return scorer->pipelines.items[i];
    }
    LIST_PUSH(scorer->model->arena, scorer->pipelines, pipeline_new(scorer->model, &first->spec));
    return scorer->pipelines.items[scorer->pipelines.count - 1];
}

static bool take_results(void *context, const Pass *pass, int64_t micro_batch, Error *err) {
    const Scorer *scorer = context;
    const int own = scorer->data->rank;
    const int64_t tokens = scorer->rows[own]->real_tokens;
    if (pass->predictions[0].logprob)
        pass_download_logprobs(pass, scorer->logprobs + own * logprobs_per_row(scorer), tokens, scorer->length);
    return !scorer->returns_routes ||
           pass_read_routes(scorer->model, pass, scorer->routes + own * routes_per_row(scorer), tokens, err);
}

/* Scores the records in the rows, and empties them. */
static bool flush(Scorer *scorer, Error *err) {
    Model *model = scorer->model;
    const int rows = scorer->data->size;
    int64_t most = 0;
    for (int r = 0; r < rows; r++) most = max_i64(most, scorer->rows[r]->real_tokens);
    scorer->filling = 0;
    if (most == 0) return true;
    Row filled = *scorer->rows[scorer->data->rank];
    filled.length = filled.real_tokens;
    const Feed feed = {.rows = (const Row *[]){&filled}, .count = filled.length > 0, .loss_scales = {1}};
    memset(scorer->logprobs, 0, (size_t)(rows * logprobs_per_row(scorer)) * sizeof(float));
    if (scorer->returns_routes) memset(scorer->routes, 0, (size_t)(rows * routes_per_row(scorer)) * sizeof(int32_t));
    if (!pipeline_run(pipeline_for(scorer, most), &(PipelineWork){&feed, 1, false, take_results, scorer}, err) ||
        !model->device->wait(model->device, err)) {
        return false;
    }
    Group *with_parts = mesh_group(model->mesh, AXIS_DATA | AXIS_PIPELINE);
    host_merge(with_parts, scorer->logprobs, rows * logprobs_per_row(scorer));
    host_merge(with_parts, scorer->routes, rows * routes_per_row(scorer));
    for (int r = 0; r < rows; r++) {
        report_row(scorer, r);
        row_clear(scorer->rows[r]);
    }
    return true;
}

static bool add_record(Scorer *scorer, const Options *options, const Record *record, Error *err) {
    const int64_t limit = options_given(options, "seq-length") ? options_int(options, "seq-length") : INT32_MAX / 2;
    if (record->length > limit) {
        return user_error(err,
                          "%s: this document has %lld tokens, but --seq-length is %lld.\n"
                          "Shorten it, or pass --seq-length %lld or more.",
                          record->place, (long long)record->length, (long long)limit, (long long)record->length);
    }
    if (!model_check_length(scorer->model, record->length, err)) return error_context(err, "%s", record->place);
    const bool ordinary = record->length > 0 && record->length <= scorer->length;
    if (record->length > scorer->length - scorer->rows[scorer->filling]->real_tokens) scorer->filling++;
    if ((!ordinary || scorer->filling == scorer->data->size) && !flush(scorer, err)) return false;
    if (record->length == 0) scorer->observer(&(ScoredRecord){.routes = scorer->routes}, scorer->context);
    if (record->length > scorer->length) make_room(scorer, pass_capacity(record->length));
    if (record->routes) scorer->model->replays_routes = true;
    for (int r = 0; r < scorer->data->size && scorer->model->replays_routes; r++) {
        if (!scorer->rows[r]->routes)
            row_keep_routes(scorer->model->arena, scorer->rows[r], route_width(scorer->model->config->routes));
    }
    row_add(scorer->rows[scorer->filling], record);
    return true;
}

bool score_records(Model *model, const Options *options, RecordReader *reader, bool gradient, ScoreObserver observer,
                   void *context, ScoreSummary *summary, Error *err) {
    *summary = (ScoreSummary){0};
    Scorer scorer = {
        .model = model,
        .kind = gradient ? PASS_CROSS_ENTROPY : PASS_SCORE,
        .data = mesh_group(model->mesh, AXIS_DATA),
        .returns_routes = options_switch(options, "return-routed-experts"),
        .observer = observer,
        .context = context,
        .summary = summary,
    };
    make_room(&scorer,
              min_i64(options_int(options, "seq-length") * options_int(options, "micro-batch-size"), INT32_MAX / 2));
    for (;;) {
        const Record *record;
        if (!records_next(reader, &record, err)) return false;
        if (!record) break;
        if (!add_record(&scorer, options, record, err)) return false;
    }
    if (!flush(&scorer, err)) return false;
    const int64_t tokens = summary->losses[0].tokens;
    if (tokens == 0) return user_error(err, "--data-path has no token to score: a document needs two or more.");
    if (!gradient) return true;

    /* Only now is the divisor known. */
    Optimiser *optimiser = optimiser_new(model->arena, model->params, model->workspace, options, err);
    return optimiser && optimiser_scale_gradients(optimiser, 1 / (double)tokens, &summary->grad_norm, err);
}
