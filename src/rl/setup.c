#include "base/log.h"
#include "comm/exchange.h"
#include "generate/caches.h"
#include "rl/examples.h"
#include "rl/reference.h"
#include "rl/trainer.h"

enum { HOST_TOKENS = 2048, GPU_TOKENS = 16384, HOST_SLOTS = 256, GPU_SLOTS = 512 };

static int64_t longest_sample(const Source *source) {
    const Generation *g = &source->generation;
    const int64_t tokens = source->prompts->longest + g->max_new_tokens;
    return g->max_tokens > 0 ? min_i64(tokens, g->max_tokens) : tokens;
}

/* Ranks must agree on whatever they derive from their memory. */
static double largest_of_ranks(const Model *model, double value) {
    host_max(mesh_group(model->mesh, AXES_ALL), &value, 1);
    return value;
}

/* All that is on the device beside the caches, with micro-batches of up to `tokens`. */
static size_t training_bytes(const Trainer *t, int64_t tokens) {
    Model *model = t->run->model, *reference = t->reference;
    const int64_t longest = longest_sample(&t->source);
    tokens = max_i64(min_i64(tokens, t->step_samples * longest), longest);
    size_t bytes = training_peak_bytes(model, samples_training_pass(model, &t->passes, tokens), t->run->options);
    if (reference && reference != model) {
        bytes += params_bytes(reference->params, NEED_WEIGHTS) +
                 model_pass_for_tokens(reference, PASS_SCORE, MTP_UNUSED, tokens)->program->workspace_bytes;
    }
    return (size_t)largest_of_ranks(model, (double)bytes);
}

/* By default micro-batches leave half of what the shortest leave, for the caches. */
static bool fit_micro_batches(Trainer *t, size_t room, Error *err) {
    SamplePasses *passes = &t->passes;
    const int64_t longest = longest_sample(&t->source);
    const size_t least = t->run->peak_bytes = training_bytes(t, longest);
    if (least > room) {
        return run_report_no_room(
            t->run, room, "Lower --rollout-max-response-len, or pass --recompute-granularity full or --lora-rank.",
            err);
    }
    if (passes->max_tokens == 0 && passes->max_samples > 0)
        passes->max_tokens = min_i64(passes->max_samples * longest, INT32_MAX / 2);
    if (passes->max_tokens == 0) {
        passes->max_tokens = t->run->model->device->is_host ? HOST_TOKENS : GPU_TOKENS;
        while (passes->max_tokens > longest && training_bytes(t, passes->max_tokens) > least + (room - least) / 2)
            passes->max_tokens /= 2;
    }
    t->run->peak_bytes = training_bytes(t, passes->max_tokens);
    return t->run->peak_bytes <= room ||
           run_report_no_room(t->run, room, "Lower --max-tokens-per-gpu or --micro-batch-size.", err);
}

/* Sets how many responses are sampled at a time, and returns the memory of their caches. */
static size_t fit_slots(const Trainer *t, Source *source, int64_t groups, size_t spare) {
    static const double usable_share = 0.8; /* the rest is for logits, and for the libraries */
    Model *model = t->run->model;
    const size_t slot_bytes = caches_bytes(model, (CacheShape){1, longest_sample(source)});
    const int64_t fitting = (int64_t)(usable_share * (double)spare / ((double)slot_bytes + 1));
    int64_t slots = max_i64(min_i64(fitting, model->device->is_host ? HOST_SLOTS : GPU_SLOTS), 1);
    if (options_given(t->run->options, "max-batch-size")) slots = options_int(t->run->options, "max-batch-size");
    const int64_t own_groups = ceil_div(groups, mesh_group(model->mesh, AXIS_DATA)->size);
    source->generation.max_slots = min_i64(slots, own_groups * source->group_size);
    return slot_bytes * (size_t)source->generation.max_slots;
}

static bool fit_memory(Trainer *t, Error *err) {
    const size_t room = (size_t)-largest_of_ranks(t->run->model, -(double)t->run->model->device->memory_bytes);
    if (!fit_micro_batches(t, room, err)) return false;
    const size_t spare = room - t->run->peak_bytes;
    size_t caches = fit_slots(t, &t->source, t->round_size > 0 ? t->round_size : t->groups, spare);
    for (Source *source = t->evaluations.items; source < t->evaluations.items + t->evaluations.count; source++) {
        const size_t bytes = fit_slots(t, source, source->prompts->list.count, spare);
        if (bytes > caches) caches = bytes;
    }
    t->run->peak_bytes += caches;
    return caches <= spare ||
           run_report_no_room(t->run, room, "Lower --max-batch-size or --rollout-max-response-len.", err);
}

static void announce(const Trainer *t) {
    const Run *run = t->run;
    run_announce_model(run);
    log_info("Data:   %lld prompts of up to %lld tokens, and responses of up to %lld",
             (long long)t->source.prompts->list.count, (long long)t->source.prompts->longest,
             (long long)t->source.generation.max_new_tokens);
    log_info("Run:    %lld rollouts of %lld prompts x %lld responses, %lld sampled at a time; %lld step%s on each, "
             "peak rate %g",
             (long long)t->rollouts, (long long)t->groups, (long long)t->source.group_size,
             (long long)t->source.generation.max_slots, (long long)t->steps, t->steps == 1 ? "" : "s",
             run->schedule.peak);
}

/* Rollouts are counted from the steps. */
static bool check_whole_rollouts(const Trainer *t, Error *err) {
    const int64_t done = t->run->position.iteration;
    if (done % t->steps == 0) return true;
    return user_error(err,
                      "the checkpoint has had %lld steps, which are not whole rollouts of %lld.\n"
                      "Take only its weights, with --model and another --save.",
                      (long long)done, (long long)t->steps);
}

static bool check_required(Options *options, Error *err) {
    if (!options_has(options, "prompt-data")) return user_error(err, "rl needs prompts.\nPass --prompt-data FILE.");
    const bool has_start = options_has(options, "model") || options_has(options, "hybrid-layer-pattern");
    if (!has_start && options_has(options, "ref-load"))
        options_derive_text(options, "model", options_text(options, "ref-load"));
    return generation_check_layout(options, err);
}

Trainer *trainer_open(Arena *arena, Options *options, Error *err) {
    static const double usual_rate = 1e-6, adapter_rate = 1e-5;
    Trainer *t = ARENA_NEW(arena, Trainer);
    Run *run = t->run = check_required(options, err) ? run_open_model(arena, options, err) : NULL;
    if (!run || !trainer_resolve(arena, t, options, err) || !model_place(run->model, options, false, err)) return NULL;
    options_derive_number(options, "lr", run->model->params->adapted ? adapter_rate : usual_rate);
    if (!schedule_resolve(options, &run->data.length, &run->schedule, err) ||
        !run_identify(arena, run, t->source.prompts->fingerprint, err) || !check_whole_rollouts(t, err)) {
        return NULL;
    }
    if (t->loss.has_kl || t->advantages.kl_weight != 0) {
        t->reference = reference_open(arena, run, err);
        if (!t->reference) return NULL;
    } else if (options_given(options, "ref-update-interval")) {
        log_warning("--ref-update-interval has no effect without --use-kl-loss or --kl-coef.");
    }
    if (!fit_memory(t, err)) return NULL;
    announce(t);
    const bool ok = run_load_state(arena, run, err) && (!t->reference || reference_load(run, t->reference, err)) &&
                    run_open_outputs(arena, run, err) && examples_open(arena, t, err);
    return ok ? t : NULL;
}
