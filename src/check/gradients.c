/* A training pass on the device against the same pass on the float64 reference kernels, tensor by tensor. */
#include "check/probe.h"
#include "check/weights.h"

enum { STAGE_SECONDS = 20, MOST_LAYERS = 12 };
static const float loss_scale = 8; /* keeps fp16's gradients clear of underflow */

static Cost cost_of(const Subjects *subjects, const Subject *subject, int64_t length) {
    const double passes = 2 + NUDGES + DOCUMENTS;
    const double flops = 3 * row_flops(subject, length);
    const double seconds = flops / subjects->reference_flops_per_second + passes * flops / subjects->flops_per_second;
    /* The edges of long windows would go unchecked, and the noise of a deep stack would drown a fault. */
    if (subject->reaches_far || (subject->layers > MOST_LAYERS && !subject->description)) return (Cost){INFINITY};
    return (Cost){seconds + subject->parameters * 8e-8, 8 * subject->parameters, 24 * subject->parameters};
}

/* A parameter's gradient, or one section of it: a query's is far smaller than a value's, and would drown in it. */
typedef struct Part {
    const char *name;
    int64_t param;
    Extent rows;         /* of each expert */
    double count, size;  /* its elements, and their squares in the first run */
    double noise, error; /* squared distances from that run: the nudged runs' mean, and the latest run's */
} Part;

typedef struct Comparison {
    Arena *arena;
    const Model *model;
    LIST(Part) parts;
    float **first; /* by parameter: the gradient of the first run, or NULL if it has none */
} Comparison;

static void list_parts(Comparison *c) {
    const ParamStore *params = c->model->params;
    c->first = ARENA_ARRAY(c->arena, float *, params->list.count);
    for (int64_t i = 0; i < params->list.count; i++) {
        const Param *param = params->list.items[i];
        if (param->frozen) continue;
        c->first[i] = ARENA_ARRAY(c->arena, float, param->count);
        const Sections sections = param->spec.rows;
        if (sections.count == 0) LIST_PUSH(c->arena, c->parts, (Part){param->name, i, {0, param->spec.shape[0]}});
        int64_t row = 0;
        for (const Section *s = sections.items; s < sections.items + sections.count; row += s++->size) {
            const char *name = arena_printf(c->arena, "%s (%s)", param->name, s->name);
            if (s->size > 0) LIST_PUSH(c->arena, c->parts, (Part){name, i, {row, s->size}});
        }
    }
}

static void measure_part(Part *part, const Param *param, const float *first, const float *latest) {
    const int64_t each = param->count / max_i64(1, param->spec.stacked), columns = each / param->spec.shape[0];
    part->count = part->size = part->error = 0;
    for (int64_t start = part->rows.first * columns; start < param->count; start += each) {
        for (int64_t i = start; i < start + part->rows.count * columns; i++) {
            const double difference = (double)latest[i] - first[i];
            part->size += (double)first[i] * first[i];
            part->error += difference * difference;
        }
        part->count += (double)(part->rows.count * columns);
    }
}

/* Measures the gradients that `model` has against the first run's, or makes them that; then clears them. */
static bool take_gradients(Comparison *c, const Model *model, bool as_first, Error *err) {
    bool ok = true;
    for (int64_t p = 0; p < c->parts.count && ok;) {
        const int64_t number = c->parts.items[p].param;
        const Param *param = model->params->list.items[number];
        const size_t bytes = (size_t)param->count * sizeof(float);
        Arena *arena = arena_new();
        const float *latest = weights_read(arena, model, param, ARRAY_GRADIENT, err);
        ok = latest != NULL;
        if (ok && as_first) memcpy(c->first[number], latest, bytes);
        for (; ok && p < c->parts.count && c->parts.items[p].param == number; p++)
            measure_part(&c->parts.items[p], param, c->first[number], latest);
        model->device->clear(model->device, param->arrays[ARRAY_GRADIENT], bytes);
        arena_free(arena);
    }
    return ok;
}

/* Some gradients are 0 in exact arithmetic, as a key's bias has. Their size counts as this much of the usual. */
static double least_mean_square(const Comparison *c) {
    double size = 0, count = 0;
    for (const Part *part = c->parts.items; part < c->parts.items + c->parts.count; part++) {
        size += part->size;
        count += part->count;
    }
    return 1e-6 * size / count;
}

static void report_gradients(Report *report, const char *claim, const Comparison *c) {
    const CheckLimits *limits = limits_of(c->model);
    const double least = least_mean_square(c);
    Finding worst = {claim, "gradient, worst tensor", .limit = 1};
    Gaps errors = {0};
    for (const Part *part = c->parts.items; part < c->parts.items + c->parts.count; part++) {
        const double size = fmax(part->size, least * part->count), noise = sqrt(part->noise / size);
        const double relative = sqrt(part->error / size), error = isfinite(relative) ? relative : INFINITY;
        /* The noise of a few numbers is itself a noisy figure. */
        const double limit = limits->gradient + NOISE_FACTOR * (1 + 4 / part->count) * (isfinite(noise) ? noise : 0);
        if (error / limit >= worst.error / worst.limit)
            worst = (Finding){claim, worst.measure, error, limit, part->name};
        LIST_PUSH(c->arena, errors, (float)error);
    }
    report_add(report, worst);
    report_add(report,
               (Finding){claim, "gradient, median tensor", gaps_quantile(errors, 0.5), limits->median_gradient});
}

typedef struct Trial {
    Probe probe;
    const Row *row;
    Comparison comparison;
    Scores scores; /* of the first run */
    Gaps noise;
} Trial;

static bool run_first(Trial *t) {
    t->scores = probe_run(&t->probe, t->row);
    return t->scores.logprobs && take_gradients(&t->comparison, t->probe.model, true, t->probe.err);
}

static bool measure_noise(Trial *t) {
    Comparison *c = &t->comparison;
    for (uint64_t trial = 0; trial < NUDGES; trial++) {
        const Scores nudged = probe_run_nudged(&t->probe, t->row, trial);
        if (!nudged.logprobs || !take_gradients(c, t->probe.model, false, t->probe.err)) return false;
        gaps_add_scores(c->arena, &t->noise, t->scores, nudged);
        for (int64_t p = 0; p < c->parts.count; p++) c->parts.items[p].noise += c->parts.items[p].error / NUDGES;
    }
    return true;
}

/* The model on the CPU with the reference's kernels in place of the CPU's, and the same rounded weights. */
static Model *open_reference(Arena *arena, const Subject *subject, const Model *model, Error *err) {
    Model *twin =
        subject_place(arena, subject_options(arena, subject, "cpu", model->params->precision), NEED_GRADIENTS, err);
    if (!twin || !weights_copy(model, twin, true, err)) return NULL;
    Device *reference = reference_device_open(&(DeviceRequest){0}, err);
    twin->device->kernels = reference->kernels;
    reference->close(reference);
    return twin;
}

/* Of the choices replayed since the last call. */
static double take_differing_share(Choices *choices) {
    const double share = (double)choices->differed / (double)max_i64(choices->replayed, 1);
    choices->differed = choices->replayed = 0;
    return share;
}

static bool check_reference(Trial *t, const Subject *subject, Report *report) {
    static const char claim[] = "the kernels equal the reference";
    const Model *model = t->probe.model;
    Choices *choices = t->probe.choices;
    const double limit = fmin(limits_of(model)->choices + NOISE_FACTOR * take_differing_share(choices), 0.5);
    Probe probe = t->probe;
    probe.model = open_reference(probe.arena, subject, model, probe.err);
    if (!probe.model) return false;
    probe.pass = model_pass(probe.model, &t->probe.pass->spec);
    const Scores expected = probe_run(&probe, t->row);
    if (!expected.logprobs || !take_gradients(&t->comparison, probe.model, false, probe.err)) return false;

    Gaps gaps = {0};
    gaps_add_scores(probe.arena, &gaps, t->scores, expected);
    report_gaps(report, claim, model, gaps, t->noise, 0);
    if (choices->calls.count > 0)
        report_add(report, (Finding){claim, "share of choices that differ", take_differing_share(choices), limit});
    report_gradients(report, claim, &t->comparison);
    return true;
}

/* Without the routers' own losses, which are not sums over documents. */
static bool check_separate(Trial *t, Report *report) {
    t->probe.auxiliary_scale = 0;
    if (!run_first(t) || !probe_run_apart(&t->probe, t->row).logprobs ||
        !take_gradients(&t->comparison, t->probe.model, false, t->probe.err)) {
        return false;
    }
    report_gradients(report, "packed equals separate", &t->comparison);
    return true;
}

bool check_gradients(Arena *arena, Subjects *subjects, Report *report, Error *err) {
    const Choice choice = subjects_choose(subjects, cost_of, STAGE_SECONDS);
    const Options *options = subject_options(arena, &choice.subject, subjects->device_kind, subjects->precision);
    Model *model = subject_place(arena, options, NEED_GRADIENTS, err);
    if (!model) return false;
    Trial t = {.row = random_row(arena, model, choice.length, 0), .comparison = {arena, model}};
    report->model = choice.subject.title;
    report->tokens = row_text(report->arena, t.row);
    report->weights = weights_prepare(report->arena, subjects, &choice.subject, model, STIR_ALL, err);
    if (!report->weights) return false;

    t.probe = probe_new(arena, model, true, t.row->length, err);
    t.probe.choices = &(Choices){arena};
    t.probe.loss_scale = loss_scale;
    t.probe.auxiliary_scale = loss_scale * (float)t.row->length;
    list_parts(&t.comparison);
    return run_first(&t) && measure_noise(&t) && check_reference(&t, &choice.subject, report) &&
           check_separate(&t, report);
}
