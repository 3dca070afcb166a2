/* Scoring whole documents, and the gradients of losses over them. Each is a Sample whose prompt is its first token. */
#include <math.h>

#include "api/api.h"
#include "graph/buckets.h"
#include "rl/loss.h"
#include "rl/passes.h"

#define SCORING_FLAGS "rollout-temperature max-tokens-per-gpu"

static const char policy_flags[] =
    SCORING_FLAGS " eps-clip eps-clip-high eps-clip-c entropy-coef use-kl-loss kl-loss-coef kl-loss-type "
                  "use-unbiased-kl use-tis tis-clip tis-clip-low custom-tis-function-path use-rollout-logprobs "
                  "use-opsm opsm-delta calculate-per-token-loss";

typedef struct Call {
    Arena *arena;
    braid_model *handle;
    const braid_document *documents;
    int64_t count;
    const Options *options;
    SamplePasses passes;
    Sample *samples;

    bool named; /* the loss is `policy`, and not the caller's own */
    PolicyLoss policy;
    PolicyMetrics metrics;
    double divisor;
} Call;

static bool check_routes(RouteShape shape, const int32_t *routes, int64_t tokens, Error *err) {
    if (shape.layers == 0) return user_error(err, "it has routed_experts, but the decoder has no E layer.");
    for (int64_t choice = 0; choice < tokens * shape.layers; choice++) {
        const int32_t *experts = routes + choice * shape.top_k;
        const bool may_repeat = experts[0] < 0 || choice % shape.layers < shape.hashed_layers;
        for (int j = 0; j < shape.top_k; j++) {
            bool valid = experts[0] < 0 ? experts[j] == NO_EXPERT : experts[j] >= 0 && experts[j] < shape.experts;
            for (int i = 0; i < j && !may_repeat; i++) valid &= experts[i] != experts[j];
            if (valid) continue;
            return user_error(err, "routed_experts[%lld][%lld] must be %d different experts of 0 to %d, or only -1.",
                              (long long)(choice / shape.layers), (long long)(choice % shape.layers), shape.top_k,
                              shape.experts - 1);
        }
    }
    return true;
}

static bool check_document(const Model *model, const braid_document *d, Error *err) {
    if (d->count < 1 || d->count > INT32_MAX / 2 || !d->ids) return user_error(err, "it needs 1 to 2^30 ids.");
    return model_check_ids(model, d->ids, d->count, err) && model_check_length(model, d->count, err) &&
           (!d->routed_experts || check_routes(model->config->routes, d->routed_experts, d->count - 1, err));
}

static const float *after_first(const float *values) {
    return values ? values + 1 : NULL;
}

static float *result_after_first(Arena *arena, float *values, int64_t count) {
    if (!values) return ARENA_ARRAY(arena, float, count);
    values[0] = 0;
    return values + 1;
}

static Sample sample_of(const Call *call, const braid_document *d) {
    const int64_t entries = (d->count - 1) * route_width(call->handle->model->config->routes);
    Sample sample = {
        .ids = d->ids,
        .prompt_length = 1,
        .response_length = d->count - 1,
        .mask = d->loss_mask ? d->loss_mask + 1 : NULL,
        .logprobs = result_after_first(call->arena, d->logprobs, d->count),
        .entropies = result_after_first(call->arena, d->entropies, d->count),
        .old_logprobs = after_first(d->old_logprobs),
        .sampler_logprobs = after_first(d->sampler_logprobs),
        .reference_logprobs = after_first(d->reference_logprobs),
        .advantages = (float *)after_first(d->advantages),
    };
    if (!call->passes.replays_routes && !call->passes.records_routes) return sample;
    sample.routes = ARENA_ARRAY(call->arena, int32_t, entries);
    routes_clear(sample.routes, entries);
    if (d->routed_experts) memcpy(sample.routes, d->routed_experts, (size_t)entries * sizeof *sample.routes);
    return sample;
}

static int64_t micro_batch_tokens(const Model *model, const Options *options) {
    enum { HOST_TOKENS = 2048, GPU_TOKENS = 8192 };
    if (options_has(options, "max-tokens-per-gpu")) return options_int(options, "max-tokens-per-gpu");
    return model->device->is_host ? HOST_TOKENS : GPU_TOKENS;
}

static bool prepare(Call *call, const braid_flags *flags, const char *allowed, Error *err) {
    const Model *model = call->handle->model;
    call->options = api_call_options(call->arena, call->handle, flags, allowed, NULL, err);
    if (!call->options) return false;
    if (call->count < 0) return user_error(err, "the count of documents is negative.");
    if (!samples_read_temperature(call->options, &call->passes, err)) return false;
    call->passes.max_tokens = micro_batch_tokens(model, call->options);
    for (int64_t i = 0; i < call->count; i++) {
        const braid_document *d = &call->documents[i];
        if (!check_document(model, d, err)) return error_context(err, "document %lld", (long long)i);
        call->passes.replays_routes |= d->routed_experts != NULL;
        call->passes.records_routes |= d->chosen_experts && model->config->routes.layers > 0;
    }
    call->samples = ARENA_ARRAY(call->arena, Sample, call->count);
    for (int64_t i = 0; i < call->count; i++) call->samples[i] = sample_of(call, &call->documents[i]);
    call->handle->forward = NULL;
    return true;
}

bool braid_score_documents(braid_model *model, const braid_document *documents, int64_t count, bool without_adapters,
                           const braid_flags *flags, braid_error *error) {
    Error err;
    Call call = {arena_new(), model, documents, count, .passes.without_adapters = without_adapters};
    const bool ok = (!without_adapters || model->model->lora ||
                     user_error(&err, "this model has no adapters to leave out.\nOpen it with --lora-rank.")) &&
                    prepare(&call, flags, SCORING_FLAGS, &err) &&
                    samples_score(model->model, &call.passes, call.samples, count, &err);
    const size_t token_bytes = (size_t)route_width(model->model->config->routes) * sizeof(int32_t);
    for (int64_t i = 0; ok && call.passes.records_routes && i < count; i++) {
        const braid_document *d = &documents[i];
        if (d->chosen_experts) memcpy(d->chosen_experts, call.samples[i].routes, (size_t)(d->count - 1) * token_bytes);
    }
    arena_free(call.arena);
    return api_result(ok, &err, error);
}

/* The first array that the loss needs and the document lacks, or NULL. */
static const char *missing_array(const Call *call, const braid_document *d) {
    const PolicyLoss *loss = &call->policy;
    if (!call->named) return d->d_logprobs || d->d_entropies ? NULL : "d_logprobs";
    if (loss->supervised) return NULL;
    if (!d->advantages) return "advantages";
    if (loss->has_kl && !d->reference_logprobs) return "reference_logprobs";
    const bool weighs = loss->sampler_as_old || loss->importance != IMPORTANCE_IGNORED;
    return weighs && !d->sampler_logprobs ? "sampler_logprobs" : NULL;
}

static bool resolve_loss(Call *call, const char *loss, const braid_flags *flags, Error *err) {
    const bool is_policy = loss && words_include("grpo gspo", loss);
    if (loss && !is_policy && strcmp(loss, "cross_entropy") != 0)
        return user_error(err, "there is no loss '%s'.\nChoose from: cross_entropy, grpo, gspo.", loss);
    if (!prepare(call, flags, is_policy ? policy_flags : SCORING_FLAGS, err)) return false;
    if (is_policy && !policy_loss_resolve(call->options, &call->policy, err)) return false;
    call->named = loss != NULL;
    call->policy.supervised = !is_policy;
    call->policy.per_token |= !is_policy;
    call->policy.sequence_ratios = is_policy && strcmp(loss, "gspo") == 0;
    for (int64_t i = 0; i < call->count; i++) {
        const char *missing = missing_array(call, &call->documents[i]);
        if (missing) return user_error(err, "document %lld has no %s, which this loss needs.", (long long)i, missing);
    }
    call->divisor = policy_divisor(&call->policy, call->samples, call->count);
    return true;
}

static void add_loss(const Sample *sample, float *d_logprobs, float *d_entropies, void *context) {
    Call *call = context;
    if (call->named) {
        policy_loss_add(&call->policy, sample, call->divisor, d_logprobs, d_entropies, &call->metrics);
        return;
    }
    const braid_document *d = &call->documents[sample - call->samples];
    for (int64_t t = 0; t < sample->response_length; t++) {
        if (d->d_logprobs && sample_learns(sample, t)) d_logprobs[t] = d->d_logprobs[t + 1];
        if (d->d_entropies && sample_learns(sample, t)) d_entropies[t] = d->d_entropies[t + 1];
    }
}

static const char *report(const Call *call) {
    static const char *const of_sampler[] = {"logprob_gap_mean", "logprob_gap_max", "train_rollout_kl"};
    Json *line = json_owned(call->arena, json_object_new_object());
    int64_t learnt = 0;
    bool compared = false;
    for (int64_t i = 0; i < call->count; i++) {
        learnt += sample_learnt_count(&call->samples[i]);
        compared |= call->samples[i].sampler_logprobs != NULL;
    }
    if (call->named) policy_metrics_report(&call->policy, &call->metrics, line);
    for (size_t i = 0; i < COUNT(of_sampler) && !compared; i++) json_object_object_del(line, of_sampler[i]);
    json_set_int(line, "tokens", learnt);
    return json_line(line);
}

static void clear_gradients(const ParamStore *params) {
    for (int64_t i = 0; i < params->buckets.count; i++) {
        const Bucket *bucket = params->buckets.items[i];
        const size_t bytes = (size_t)bucket_held(bucket, ARRAY_GRADIENT).count * sizeof(float);
        if (bucket->arrays[ARRAY_GRADIENT])
            params->device->clear(params->device, bucket->arrays[ARRAY_GRADIENT], bytes);
    }
}

static bool add_gradients(Call *call, double weight, Error *err) {
    Model *model = call->handle->model;
    const SampleObjective objective = {add_loss, call, weight * call->handle->optimiser->state.loss_scale};
    if (samples_backward(model, &call->passes, &objective, call->samples, call->count, NULL, err))
        return model->device->wait(model->device, err);
    clear_gradients(model->params);
    return false;
}

const char *braid_forward_backward(braid_model *model, const braid_document *documents, int64_t count, const char *loss,
                                   double weight, const braid_flags *flags, braid_error *error) {
    Error err;
    Call call = {arena_new(), model, documents, count};
    const bool ok = api_is_trainable(model, &err) &&
                    (isfinite(weight) || user_error(&err, "the weight is not finite.")) &&
                    resolve_loss(&call, loss, flags, &err) && add_gradients(&call, weight, &err);
    const char *metrics = ok ? report(&call) : NULL;
    api_keep_results(model, call.arena, ok, &err, error);
    return metrics;
}
