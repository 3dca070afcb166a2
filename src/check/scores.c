/* The checks that need only forward passes, and so can afford the largest models. */
#include "check/probe.h"
#include "check/weights.h"
#include "generate/generator.h"

enum { STAGE_SECONDS = 25, COMPLETIONS = 4, SLOTS = 3, NEW_TOKENS = 12, REWRITES = 3 };

static Cost cost_of(const Subjects *subjects, const Subject *subject, int64_t length) {
    const double passes = 2 * (1 + NUDGES) + DOCUMENTS + REWRITES + 1;
    const double flops = row_flops(subject, length);
    const bool on_host = strcmp(subjects->device_kind, "cpu") == 0;
    const double bytes = subject->parameters * (double)dtype_size(on_host ? DTYPE_F32 : subjects->precision);
    const double loading = subject->parameters * (on_host ? 2e-8 : 2e-9);
    return (Cost){passes * flops / subjects->flops_per_second + loading, bytes};
}

static bool check_separate(const Probe *plain, const Row *row, Report *report) {
    Probe probe = *plain;
    probe.choices = &(Choices){probe.arena};
    const Scores packed = probe_run(&probe, row);
    Gaps noise = {0}, gaps = {0};
    if (!packed.logprobs || !probe_noise(&probe, row, packed, &noise)) return false;
    const Scores apart = probe_run_apart(&probe, row);
    if (!apart.logprobs) return false;
    gaps_add_scores(probe.arena, &gaps, packed, apart);
    report_gaps(report, "packed equals separate", probe.model, gaps, noise, 0);
    return true;
}

/* What changing the inputs of some tokens did. The labels stay, so that the token just before them counts too. */
typedef struct Leak {
    int64_t changed;   /* log-probabilities that must not */
    const char *where; /* the first of them */
    bool had_effect;
} Leak;

static bool rewrite(const Probe *probe, const Row *row, Scores before, Extent tokens, Extent free, Leak *leak) {
    Row other = *row;
    other.input_ids = arena_copy(probe->arena, row->input_ids, (size_t)row->length * sizeof *row->input_ids);
    for (int64_t t = tokens.first; t < tokens.first + tokens.count; t++)
        other.input_ids[t] = (int32_t)((other.input_ids[t] + 1L) % probe->model->config->vocabulary);
    const Scores after = probe_run(probe, &other);
    if (!after.logprobs) return false;
    for (int64_t depth = 0; depth < after.depths; depth++) {
        for (int64_t t = 0; t < after.tokens; t++) {
            const int64_t i = depth * after.tokens + t;
            if (after.logprobs[i] == before.logprobs[i]) continue;
            const bool reads_them = t >= free.first && t < free.first + free.count && t + depth >= tokens.first;
            leak->had_effect |= reads_them;
            if (reads_them || leak->changed++ > 0) continue;
            leak->where = arena_printf(probe->arena, "token %lld at depth %lld, after a change from token %lld on",
                                       (long long)t, (long long)depth, (long long)tokens.first);
        }
    }
    return true;
}

static void report_leak(Report *report, const char *claim, const char *measure, Leak leak) {
    if (!leak.had_effect) leak = (Leak){.changed = 1, .where = "the change had no effect even where it should"};
    report_add(report, (Finding){claim, measure, (double)leak.changed, 0, leak.where});
}

static bool check_leaks(const Probe *probe, const Row *row, Report *report) {
    const Scores before = probe_run(probe, row);
    const int64_t start = row->starts[DOCUMENTS - 1];
    const Extent earlier = {0, start}, last = {start, row->length - start};
    Leak across = {0}, backwards = {0};
    if (!before.logprobs || !rewrite(probe, row, before, earlier, earlier, &across)) return false;

    /* The second falls on the last token of a run of four, which closes a compressed entry. */
    const int64_t places[REWRITES - 1] = {last.count / 3, (2 * last.count / 3) | 3};
    for (size_t i = 0; i < COUNT(places); i++) {
        const Extent tail = {start + places[i], last.count - places[i]};
        if (!rewrite(probe, row, before, tail, last, &backwards)) return false;
    }
    report_leak(report, "packed equals separate", "scores that other documents change", across);
    report_leak(report, "no token sees a later one", "scores that later tokens change", backwards);
    return true;
}

/* Two share a prompt, and the last has to wait for a used slot. */
static Completion *sample(const Probe *probe, int64_t length, int64_t new_tokens) {
    Arena *arena = probe->arena;
    const int64_t room = length - new_tokens, shared = min_i64(room, 9);
    const int64_t lengths[COMPLETIONS] = {shared, shared, max_i64(room - new_tokens, 1), 1};
    Completion *completions = ARENA_ARRAY(arena, Completion, COMPLETIONS);
    for (int i = 0; i < COMPLETIONS; i++) {
        completions[i].prompt = random_document(arena, probe->model, lengths[i], (uint64_t)lengths[i]).ids;
        completions[i].prompt_length = lengths[i];
    }
    completions_number(completions, COMPLETIONS);
    const Generation generation = {.sampling = {.temperature = 1, .top_p = 1},
                                   .seed = probe->model->seed,
                                   .max_new_tokens = new_tokens,
                                   .max_slots = SLOTS,
                                   .returns_routes = probe->model->config->routes.layers > 0};
    return generate(arena, probe->model, &generation, completions, COMPLETIONS, probe->err) ? completions : NULL;
}

static Row *pack_completions(Arena *arena, const Model *model, const Completion *completions) {
    const int64_t width = route_width(model->config->routes);
    int64_t tokens = 0;
    for (int i = 0; i < COMPLETIONS; i++) tokens += completions[i].prompt_length + completions[i].tokens.count;
    Row *row = row_new(arena, (int32_t)tokens);
    if (width > 0) row_keep_routes(arena, row, width);
    for (const Completion *c = completions; c < completions + COMPLETIONS; c++) {
        Record record = {c->prompt_length + c->tokens.count};
        record.ids = ARENA_ARRAY(arena, int32_t, record.length);
        memcpy(record.ids, c->prompt, (size_t)c->prompt_length * sizeof *c->prompt);
        memcpy(record.ids + c->prompt_length, c->tokens.items, (size_t)c->tokens.count * sizeof *c->prompt);
        const int64_t first = row->real_tokens;
        row_add(row, &record);
        row_copy_routes(row, first, c->routes.items, record.length - 1);
    }
    return row;
}

static bool check_sampling(const Probe *plain, int64_t length, Report *report) {
    Model *model = plain->model;
    const Completion *completions = sample(plain, length, min_i64(NEW_TOKENS, length / 2));
    if (!completions) return false;
    const Row *row = pack_completions(plain->arena, model, completions);
    model->replays_routes = row->routes != NULL;
    const Probe probe = probe_new(plain->arena, model, false, row->length, plain->err);
    Scores scored = probe_run(&probe, row);
    scored.depths = 1;
    Gaps noise = {0}, gaps = {0};
    if (!scored.logprobs || !probe_noise(&probe, row, scored, &noise)) return false;
    for (int i = 0; i < COMPLETIONS; i++) {
        const Completion *c = &completions[i];
        const float *own = scored.logprobs + row->starts[i] + c->prompt_length - 1;
        gaps_add(probe.arena, &gaps, c->logprobs.items, own, c->logprobs.count);
    }
    /* A sampler's indexer cannot be replayed, and in 16 bits it turns a few choices. */
    const bool has_outliers = strchr(model->config->pattern, 'C') && model->params->activations != DTYPE_F32;
    report_gaps(report, "sampling equals scoring", model, gaps, noise, has_outliers ? 0.15 : 0);
    return true;
}

bool check_scores(Arena *arena, Subjects *subjects, Report *report, Error *err) {
    const Choice choice = subjects_choose(subjects, cost_of, STAGE_SECONDS);
    const Options *options = subject_options(arena, &choice.subject, subjects->device_kind, subjects->precision);
    Model *model = subject_place(arena, options, NEED_WEIGHTS, err);
    if (!model) return false;
    const Row *row = random_row(arena, model, choice.length, 0);
    report->model = choice.subject.title;
    report->tokens = row_text(report->arena, row);
    report->weights = weights_prepare(report->arena, subjects, &choice.subject, model, STIR_FRESH, err);
    if (!report->weights) return false;
    const Probe probe = probe_new(arena, model, false, row->length, err);
    return check_separate(&probe, row, report) && check_leaks(&probe, row, report) &&
           check_sampling(&probe, choice.length, report);
}
