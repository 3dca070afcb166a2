/* Continuing prompts. */
#include "api/api.h"
#include "generate/generator.h"

static const char sampling_flags[] = "max-new-tokens temperature rollout-temperature top-k top-p stop stop-token-ids "
                                     "ignore-eos seed return-routed-experts max-batch-size";

static bool check_prompt(const braid_model *handle, const int32_t *ids, int64_t count, Error *err) {
    return (count > 0 || user_error(err, "the prompt is empty.")) && model_check_ids(handle->model, ids, count, err);
}

bool braid_generate(braid_model *model, const int32_t *prompt, int64_t count, uint64_t seed, braid_tokens *tokens,
                    braid_error *error) {
    Error err;
    Arena *results = arena_new();
    Completion completion = {.prompt = prompt, .prompt_length = count};
    Generation generation;
    bool ok = check_prompt(model, prompt, count, &err) &&
              generation_resolve(results, model->model, model->options, &generation, &err);
    generation.seed = seed;
    model->forward = NULL;
    ok = ok && generate(results, model->model, &generation, &completion, 1, &err);
    *tokens = (braid_tokens){completion.tokens.items, completion.logprobs.items, completion.tokens.count};
    return api_keep_results(model, results, ok, &err, error);
}

static bool resolve_generation(Arena *arena, braid_model *handle, const braid_flags *flags, Generation *generation,
                               Error *err) {
    const Options *own, *options = api_call_options(arena, handle, flags, sampling_flags, &own, err);
    if (!options || !generation_resolve(arena, handle->model, options, generation, err)) return false;
    if (options_given(own, "temperature") && options_given(own, "rollout-temperature"))
        return user_error(err, "--temperature and --rollout-temperature both set the temperature.\nKeep one.");
    if (options_given(options, "rollout-temperature") && !options_given(own, "temperature")) {
        generation->sampling.temperature = options_number(options, "rollout-temperature");
        generation->tempered_logprobs = true;
    }
    if (!options_given(own, "seed")) generation->seed = random_bits(generation->seed, handle->sampling_calls++);
    return true;
}

static Completion *complete(Arena *arena, braid_model *handle, const braid_tokens *prompts, int64_t count,
                            int64_t samples, const braid_flags *flags, Error *err) {
    enum { MOST_COMPLETIONS = 1 << 24 };
    Generation generation;
    if (count < 0 || samples < 1 || count > MOST_COMPLETIONS / samples) {
        error_set(err, ERROR_USER, "%lld samples of each of %lld prompts: ask for 1 or more, and 2^24 at most in all.",
                  (long long)samples, (long long)count);
        return NULL;
    }
    if (!resolve_generation(arena, handle, flags, &generation, err)) return NULL;
    Completion *completions = ARENA_ARRAY(arena, Completion, count * samples);
    for (int64_t p = 0; p < count; p++) {
        if (!check_prompt(handle, prompts[p].ids, prompts[p].count, err)) {
            error_prefix(err, "prompt %lld", (long long)p);
            return NULL;
        }
        for (int64_t s = 0; s < samples; s++)
            completions[p * samples + s] = (Completion){prompts[p].ids, prompts[p].count};
    }
    completions_number(completions, count * samples);
    handle->forward = NULL;
    return generate(arena, handle->model, &generation, completions, count * samples, err) ? completions : NULL;
}

const braid_completion *braid_sample(braid_model *model, const braid_tokens *prompts, int64_t count, int64_t samples,
                                     const braid_flags *flags, braid_error *error) {
    Error err;
    Arena *results = arena_new();
    const Completion *done = complete(results, model, prompts, count, samples, flags, &err);
    braid_completion *completions = done ? ARENA_ARRAY(results, braid_completion, count * samples) : NULL;
    for (int64_t i = 0; done && i < count * samples; i++) {
        const Completion *c = &done[i];
        const char *empty = model->model->tokenizer ? "" : NULL;
        completions[i] = (braid_completion){
            .tokens = {c->tokens.items, c->logprobs.items, c->tokens.count},
            .finish = finish_name(c->finish),
            .text = c->text.items ? c->text.items : empty,
            .text_size = (size_t)c->text.count,
            .routed_experts = c->routes.items,
        };
    }
    api_keep_results(model, results, done != NULL, &err, error);
    return completions;
}
