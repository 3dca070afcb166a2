#include "train/score.h"

#include "train/optimiser.h"

typedef struct Scorer {
    Model *model;
    PassKind kind;
    Row *row;
    float *logprobs; /* [depths + 1, the row's length] */
    bool returns_routes;
    int32_t *routes; /* those taken: [the row's length, route width] */
    ScoreObserver observer;
    void *context;
    ScoreSummary *summary;
} Scorer;

static void make_room(Scorer *scorer, int64_t tokens) {
    scorer->row = row_new(scorer->model->arena, (int32_t)tokens);
    scorer->logprobs = ARENA_ARRAY(scorer->model->arena, float, (scorer->model->config->mtp.depths + 1) * tokens);
    const int64_t entries = tokens * route_width(scorer->model->config->routes);
    if (scorer->returns_routes) scorer->routes = ARENA_ARRAY(scorer->model->arena, int32_t, entries);
}

static void report_row(const Scorer *scorer) {
    const Row *row = scorer->row;
    for (int32_t d = 0; d < row->segments; d++) {
        const int64_t start = row->starts[d];
        ScoredRecord record = {row->starts[d + 1] - start, scorer->logprobs + start};
        if (scorer->returns_routes) record.routes = scorer->routes + start * route_width(scorer->model->config->routes);
        scorer->observer(&record, scorer->context);
    }
    for (int depth = 0; depth <= scorer->model->config->mtp.depths; depth++) {
        row_add_loss(row, depth, scorer->logprobs + (int64_t)depth * row->length, &scorer->summary->losses[depth]);
    }
}

/* Scores the records in the row, and empties it. */
static bool flush(Scorer *scorer, Error *err) {
    Model *model = scorer->model;
    Row filled = *scorer->row;
    filled.length = filled.real_tokens;
    if (filled.length == 0) return true;
    const Row *rows[] = {&filled};
    Pass *pass = model_pass_for_tokens(model, scorer->kind, MTP_SCORED, filled.length);
    if (!pass_feed(model, pass, &(Feed){.rows = rows, .count = 1, .loss_scales = {1}}, err)) return false;
    program_run(pass->program, FORWARD);
    if (scorer->kind == PASS_CROSS_ENTROPY) program_run(pass->program, BACKWARD);
    pass_download_logprobs(pass, scorer->logprobs, filled.length, scorer->row->length);
    if (!model->device->wait(model->device, err)) return false;
    if (scorer->returns_routes && !pass_read_routes(model, pass, scorer->routes, filled.length, err)) return false;
    report_row(scorer);
    row_clear(scorer->row);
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
    const bool fits = record->length > 0 && record->length <= scorer->row->length - scorer->row->real_tokens;
    if (!fits && !flush(scorer, err)) return false;
    if (record->length == 0) scorer->observer(&(ScoredRecord){.routes = scorer->routes}, scorer->context);
    if (record->length > scorer->row->length) make_room(scorer, pass_capacity(record->length));
    if (record->routes && !scorer->row->routes) {
        scorer->model->replays_routes = true;
        row_keep_routes(scorer->model->arena, scorer->row, route_width(scorer->model->config->routes));
    }
    row_add(scorer->row, record);
    return true;
}

bool score_records(Model *model, const Options *options, RecordReader *reader, bool gradient, ScoreObserver observer,
                   void *context, ScoreSummary *summary, Error *err) {
    *summary = (ScoreSummary){0};
    Scorer scorer = {model,
                     gradient ? PASS_CROSS_ENTROPY : PASS_SCORE,
                     .observer = observer,
                     .context = context,
                     .summary = summary,
                     .returns_routes = options_switch(options, "return-routed-experts")};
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
