#include "rl/rollout.h"

#include "base/log.h"
#include "comm/exchange.h"
#include "rl/advantages.h"
#include "rl/passes.h"
#include "train/culprit.h"

/* One call of the sampler. */
typedef struct Round {
    Arena *arena;
    Model *model;
    const Source *source;
    Group *ranks;
    int64_t first, count;    /* its first prompt's position, and its responses */
    Completion *completions; /* this rank's */
    int64_t own_count;
    Response *responses; /* all */
} Round;

static int rank_of(const Round *round, int64_t response) {
    return (int)(response / round->source->group_size % round->ranks->size);
}

typedef struct Rescoring {
    Model *model;
    Sample sample;
} Rescoring;

static bool score_again(void *context, Error *err) {
    Rescoring *rescoring = context;
    return samples_score(rescoring->model, &(SamplePasses){0}, &rescoring->sample, 1, err);
}

/* Other ranks may not have failed, and so cannot be asked to run the model again. */
static bool report_not_finite(const Round *round, const Completion *c, Error *err) {
    const Prompt *prompt = prompts_at(round->source->prompts, c->sample / round->source->group_size);
    const int64_t length = c->tokens.count + 1; /* any id stands for the token that could not be drawn */
    int32_t *ids = ARENA_ARRAY(round->arena, int32_t, c->prompt_length + length);
    memcpy(ids, c->prompt, (size_t)c->prompt_length * sizeof *ids);
    for (int64_t t = 0; t < c->tokens.count; t++) ids[c->prompt_length + t] = c->tokens.items[t];
    Rescoring rescoring = {round->model,
                           {ids, c->prompt_length, length, .logprobs = ARENA_ARRAY(round->arena, float, length)}};
    Culprit culprit;
    Error ignored;
    if (round->model->mesh->layout.ranks > 1 ||
        !culprit_find(round->model, &(Repetition){score_again, &rescoring, .bad_loss = true}, &culprit, &ignored)) {
        return error_context(err, "%s", prompt->place);
    }
    const Error cause = *err;
    return system_error(err, "%s: %s The first such value came from %s.", prompt->place, cause.message,
                        culprit.description);
}

static bool sample_own(Round *round, Error *err) {
    const Source *source = round->source;
    for (int64_t i = 0; i < round->count; i++) {
        const Prompt *prompt = prompts_at(source->prompts, round->first + i / source->group_size);
        round->responses[i].prompt = prompt;
        if (rank_of(round, i) != round->ranks->rank) continue;
        round->completions[round->own_count++] =
            (Completion){prompt->ids.items, prompt->ids.count, .sample = round->first * source->group_size + i};
    }
    if (generate(round->arena, round->model, &source->generation, round->completions, round->own_count, err))
        return true;
    for (const Completion *c = round->completions; c < round->completions + round->own_count; c++) {
        if (c->not_finite) return report_not_finite(round, c, err);
    }
    return false;
}

/* A response travels as its length, its finish and its tokens. */
static void share_responses(const Round *round) {
    TokenList own = {0};
    for (const Completion *c = round->completions; c < round->completions + round->own_count; c++) {
        LIST_PUSH(round->arena, own, (int32_t)c->tokens.count);
        LIST_PUSH(round->arena, own, (int32_t)c->finish);
        for (int64_t t = 0; t < c->tokens.count; t++) LIST_PUSH(round->arena, own, c->tokens.items[t]);
    }
    const Bytes message = {own.count > 0 ? (const char *)own.items : "", (size_t)own.count * sizeof *own.items};
    Bytes *unread = host_gather_bytes(round->arena, round->ranks, message);
    for (int64_t i = 0; i < round->count; i++) {
        Bytes *from = &unread[rank_of(round, i)];
        int32_t head[2];
        memcpy(head, from->data, sizeof head);
        Response *response = &round->responses[i];
        response->length = head[0];
        response->finish = (Finish)head[1];
        const size_t bytes = (size_t)response->length * sizeof(int32_t);
        response->ids = arena_copy(round->arena, from->data + sizeof head, bytes);
        from->data += sizeof head + bytes;
    }
}

/* The user's command runs once, beside rank 0. */
static bool share_rewards(const Round *round, Judge *judge, Error *err) {
    Group *all = mesh_group(round->model->mesh, AXES_ALL);
    if (!host_agree(all, all->rank > 0 || judge_rewards(judge, round->responses, round->count, err), err)) return false;
    double *rewards = ARENA_ARRAY(round->arena, double, round->count);
    for (int64_t i = 0; i < round->count; i++) rewards[i] = round->responses[i].reward;
    host_broadcast(all, rewards, (size_t)round->count * sizeof *rewards, 0);
    for (int64_t i = 0; i < round->count; i++) round->responses[i].reward = rewards[i];
    return true;
}

/* The ids are those that were sampled. They never pass through text. */
static Sample sample_of(Arena *arena, const Response *response, const Completion *own) {
    const TokenList prompt = response->prompt->ids;
    int32_t *ids = ARENA_ARRAY(arena, int32_t, prompt.count + response->length);
    memcpy(ids, prompt.items, (size_t)prompt.count * sizeof *ids);
    memcpy(ids + prompt.count, response->ids, (size_t)response->length * sizeof *ids);
    Sample sample = {ids, prompt.count, response->length, .reward = response->reward};
    if (!own) return sample;
    sample.routes = own->routes.items;
    sample.sampler_logprobs = own->logprobs.items;
    sample.logprobs = ARENA_ARRAY(arena, float, response->length);
    sample.entropies = ARENA_ARRAY(arena, float, response->length);
    sample.advantages = ARENA_ARRAY(arena, float, response->length);
    return sample;
}

bool rollout_extend(Arena *arena, Model *model, Judge *judge, const Source *source, int64_t first, int64_t count,
                    Rollout *rollout, Error *err) {
    Round round = {
        .arena = arena,
        .model = model,
        .source = source,
        .ranks = mesh_group(model->mesh, AXIS_DATA),
        .first = first + rollout->prompts_used,
        .count = count * source->group_size,
    };
    round.completions = ARENA_ARRAY(arena, Completion, round.count);
    round.responses = ARENA_ARRAY(arena, Response, round.count);
    if (!sample_own(&round, err)) return false;
    share_responses(&round);
    rollout->unrewarded = !share_rewards(&round, judge, err);
    if (rollout->unrewarded) return false;

    const Completion *next_own = round.completions;
    for (int64_t i = 0; i < round.count; i++) {
        const Response *response = &round.responses[i];
        Sample sample = sample_of(arena, response, rank_of(&round, i) == round.ranks->rank ? next_own++ : NULL);
        sample.group = round.first + i / source->group_size;
        LIST_PUSH(arena, rollout->samples, sample);
        rollout->response_tokens += response->length;
        rollout->truncated += response->finish == FINISH_LENGTH;
        rollout->reward_sum += response->reward;
    }
    rollout->responses += round.count;
    rollout->prompts_used += count;
    return true;
}

static bool is_varied(const Sample *group, int64_t size) {
    return reward_deviation(group, size) > 1e-8;
}

bool rollout_fill_with_varied(Arena *arena, Model *model, Judge *judge, const Source *source, int64_t first,
                              int64_t groups, int64_t round_size, Rollout *rollout, Error *err) {
    enum { MOST_PROMPTS_PER_GROUP = 32 };
    const int64_t size = source->group_size;
    int64_t varied = 0;
    while (varied < groups && rollout->prompts_used < MOST_PROMPTS_PER_GROUP * groups) {
        const int64_t known = rollout->samples.count;
        if (!rollout_extend(arena, model, judge, source, first, round_size, rollout, err)) return false;
        for (int64_t i = known; i < rollout->samples.count; i += size)
            varied += is_varied(rollout->samples.items + i, size);
    }
    int64_t fillers = groups - varied, kept = 0;
    if (fillers > 0) {
        log_warning("only %lld of %lld groups have rewards that differ, so %lld others fill the rollout.",
                    (long long)varied, (long long)rollout->prompts_used, (long long)fillers);
    }
    for (const Sample *group = rollout->samples.items; kept < groups; group += size) {
        if (is_varied(group, size) || fillers-- > 0)
            memmove(rollout->samples.items + size * kept++, group, (size_t)size * sizeof *group);
    }
    rollout->samples.count = groups * size;
    return true;
}

Sample *own_samples(Arena *arena, const Sample *samples, int64_t count, int64_t *own_count) {
    Sample *own = ARENA_ARRAY(arena, Sample, count);
    *own_count = 0;
    for (int64_t i = 0; i < count; i++) {
        if (sample_is_own(&samples[i])) own[(*own_count)++] = samples[i];
    }
    return own;
}
