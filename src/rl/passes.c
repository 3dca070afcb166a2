#include "rl/passes.h"

#include "base/interrupt.h"
#include "model/lockstep.h"

typedef struct Packer {
    Model *model;
    const SamplePasses *passes;
    const SampleObjective *objective; /* NULL when scoring */
    Totals *totals;

    /* The micro-batch in hand. */
    Arena *arena;
    Sample *samples;
    int64_t count; /* 0 on a rank that only keeps the others company */
    bool is_last;
    Pass *pass;
    Row *row;
    float *logprobs; /* [depths + 1, the row's length] */
} Packer;

/* It divides in fp32, where a smaller one would overflow the logits, or round to the 0 that means 1. */
bool samples_read_temperature(const Options *options, SamplePasses *passes, Error *err) {
    const double temperature = passes->temperature = options_number(options, "rollout-temperature");
    return temperature == 0 || (temperature >= 1e-6 && temperature <= 1e6) ||
           user_error(err, "--rollout-temperature is %g, but must be 0 or from 1e-6 to 1e6.", temperature);
}

static Pass *pass_for(Model *model, const SamplePasses *passes, PassKind kind, bool whole_step, int64_t tokens) {
    const int64_t capacity = pass_capacity(tokens);
    const BatchShape shape = {
        .tokens = capacity,
        .longest = capacity,
        .max_positions = capacity,
        .training = whole_step,
        .without_dropout = true,
        .layer_statistics = whole_step && model->layer_statistics,
        .slots = whole_step && model->layer_statistics,
        .max_logits = whole_step && model->max_logits,
    };
    const PassSpec spec = {kind, shape, whole_step ? MTP_TRAINED : MTP_UNUSED,
                           .temperature = (float)passes->temperature, .without_adapters = passes->without_adapters};
    const bool replayed_before = model->replays_routes;
    model->replays_routes = passes->replays_routes && route_width(model->config->routes) > 0;
    Pass *pass = model_pass(model, &spec);
    model->replays_routes = replayed_before;
    return pass;
}

Pass *samples_training_pass(Model *model, const SamplePasses *passes, int64_t tokens) {
    return pass_for(model, passes, PASS_GRADIENT, true, tokens);
}

void samples_add_counts(const Model *model, const Sample *samples, int64_t count, Totals *totals) {
    for (const Sample *s = samples; s < samples + count; s++) {
        totals->real_tokens += sample_length(s);
        totals->squared_lengths += (double)sample_length(s) * (double)sample_length(s);
        for (int depth = 0; depth <= model->config->mtp.depths; depth++) {
            for (int64_t t = max_i64(depth + 1 - s->prompt_length, 0); t < s->response_length; t++)
                totals->losses[depth].tokens += sample_learns(s, t);
        }
    }
}

/* Takes as many of the `left` samples as make a micro-batch, and returns their tokens. */
static int64_t choose_samples(Packer *p, int64_t left) {
    const SamplePasses *passes = p->passes;
    if (passes->max_samples > 0) left = min_i64(left, passes->max_samples);
    int64_t tokens = 0;
    for (p->count = 0; p->count < left; p->count++) {
        const Sample *next = &p->samples[p->count];
        const bool parted = passes->groups_apart && next->group != p->samples->group;
        if (p->count > 0 && (parted || tokens + sample_length(next) > passes->max_tokens)) break;
        tokens += sample_length(next);
    }
    return tokens;
}

static void pack_row(Packer *p) {
    Row *row = p->row = row_new(p->arena, (int32_t)p->pass->spec.shape.tokens);
    if (p->pass->batch->replayed) row_keep_routes(p->arena, row, route_width(p->model->config->routes));
    for (const Sample *s = p->samples; s < p->samples + p->count; s++) {
        uint8_t *mask = ARENA_ARRAY(p->arena, uint8_t, sample_length(s));
        for (int64_t t = 0; t < s->response_length; t++) mask[s->prompt_length + t] = sample_learns(s, t);
        const int32_t start = row->real_tokens;
        row_add(row, &(Record){sample_length(s), (int32_t *)s->ids, mask});
        row_copy_routes(row, start, s->routes, sample_length(s) - 1);
    }
    row->length = row->real_tokens; /* the pass pads it */
}

/* Where in the row a sample's first response token is predicted. */
static int64_t first_prediction(const Packer *p, int64_t sample) {
    return p->row->starts[sample] + p->samples[sample].prompt_length - 1;
}

static bool record_routes(const Packer *p, Error *err) {
    const int64_t width = route_width(p->model->config->routes);
    int32_t *routes = ARENA_ARRAY(p->arena, int32_t, p->row->length * width);
    if (!pass_read_routes(p->model, p->pass, routes, p->row->length, err)) return false;
    for (int64_t i = 0; i < p->count; i++) {
        const size_t bytes = (size_t)((sample_length(&p->samples[i]) - 1) * width) * sizeof *routes;
        memcpy(p->samples[i].routes, routes + p->row->starts[i] * width, bytes);
    }
    return true;
}

static bool run_forward(Packer *p, Error *err) {
    const Row *rows[] = {p->row};
    const int64_t tokens = p->row->length;
    Feed feed = {rows, p->count > 0};
    const Totals *step = p->objective ? p->objective->step : NULL;
    if (step) {
        const Mtp *mtp = &p->model->config->mtp;
        const double scale = p->objective->loss_scale;
        feed.auxiliary_scale = (float)(scale * (double)tokens / (double)step->real_tokens);
        for (int depth = 1; depth <= mtp->depths; depth++) {
            const double learnt = (double)max_i64(step->losses[depth].tokens, 1);
            feed.loss_scales[depth] = (float)(scale * mtp->loss_factor / mtp->depths / learnt);
        }
    }
    if (!pass_feed(p->model, p->pass, &feed, err)) return false;
    program_run(p->pass->program, FORWARD);
    p->logprobs = ARENA_ARRAY(p->arena, float, p->pass->prediction_count *tokens);
    float *entropies = ARENA_ARRAY(p->arena, float, tokens);
    pass_download_logprobs(p->pass, p->logprobs, tokens, tokens);
    program_download(p->pass->program, entropies, p->pass->predictions[0].entropy, (size_t)tokens * sizeof(float));
    if (!p->model->device->wait(p->model->device, err)) return false;
    for (int64_t i = 0; i < p->count; i++) {
        const Sample *s = &p->samples[i];
        const size_t bytes = (size_t)s->response_length * sizeof(float);
        memcpy(s->logprobs, p->logprobs + first_prediction(p, i), bytes);
        if (s->entropies) memcpy(s->entropies, entropies + first_prediction(p, i), bytes);
    }
    return p->objective || !p->passes->records_routes || record_routes(p, err);
}

static void run_backward(const Packer *p) {
    const Prediction *next_token = &p->pass->predictions[0];
    const int64_t capacity = width(next_token->d_logprob);
    float *d_logprobs = ARENA_ARRAY(p->arena, float, capacity), *d_entropies = ARENA_ARRAY(p->arena, float, capacity);
    for (int64_t i = 0; i < p->count; i++) {
        const int64_t first = first_prediction(p, i);
        p->objective->loss(&p->samples[i], d_logprobs + first, d_entropies + first, p->objective->context);
    }
    for (int64_t t = 0; t < capacity; t++) {
        d_logprobs[t] *= (float)p->objective->loss_scale;
        d_entropies[t] *= (float)p->objective->loss_scale;
    }
    program_upload(p->pass->program, next_token->d_logprob, d_logprobs, (size_t)capacity * sizeof(float));
    program_upload(p->pass->program, next_token->d_entropy, d_entropies, (size_t)capacity * sizeof(float));
    p->model->params->last_gradients = p->objective->ends_step && p->is_last && p->model->mesh->layout.ranks > 1;
    program_run(p->pass->program, BACKWARD);
}

static void add_totals(const Packer *p) {
    Totals counted = {0};
    samples_add_counts(p->model, p->samples, p->count, &counted);
    p->totals->real_tokens += counted.real_tokens;
    p->totals->squared_lengths += counted.squared_lengths;
    for (int64_t depth = 0; depth < p->pass->prediction_count; depth++)
        row_add_loss(p->row, (int)depth, p->logprobs + depth * p->row->length, &p->totals->losses[depth]);
}

static bool run_micro_batch(Packer *p, int64_t tokens, Error *err) {
    const SampleObjective *objective = p->objective;
    p->pass =
        pass_for(p->model, p->passes, objective ? PASS_GRADIENT : PASS_SCORE, objective && objective->step, tokens);
    p->arena = arena_new();
    pack_row(p);
    const bool ok = run_forward(p, err);
    if (ok && objective) run_backward(p);
    if (ok && p->totals) add_totals(p);
    arena_free(p->arena);
    return ok;
}

static bool run_samples(Packer *p, Sample *samples, int64_t count, Error *err) {
    for (p->samples = samples;; p->samples += p->count) {
        const int64_t left = samples + count - p->samples, tokens = choose_samples(p, left);
        int64_t sizes[] = {tokens, left - p->count};
        lockstep_agree(p->model, p->objective != NULL, sizes, COUNT(sizes));
        if (sizes[0] == 0) return true;
        p->is_last = sizes[1] == 0;
        if (interrupted(err) || !run_micro_batch(p, sizes[0], err)) return false;
    }
}

bool samples_score(Model *model, const SamplePasses *passes, Sample *samples, int64_t count, Error *err) {
    return run_samples(&(Packer){model, passes}, samples, count, err);
}

bool samples_backward(Model *model, const SamplePasses *passes, const SampleObjective *objective, Sample *samples,
                      int64_t count, Totals *totals, Error *err) {
    return run_samples(&(Packer){model, passes, objective, totals}, samples, count, err);
}
