#include "generate/generator.h"

#include <math.h>

#include "base/random.h"

enum { NO_OWNER = -1, PREFILL_TOKENS = 2048 };

typedef struct Generator {
    Arena *arena;
    Model *model;
    const Generation *settings;
    Sampler sampler;
    Completion *completions;
    int64_t count, admitted;
    int64_t slots, cache_capacity;
    int64_t *owners; /* [slots]: the completion in each */

    /* The batch being put together. Its first `wanted` segments each yield a token. */
    Row *row;
    int32_t *past, *segment_slots, *last_tokens;
    int32_t wanted;
    float *logits;
    int32_t *routes;
} Generator;

static void add_segment(Generator *g, const int32_t *ids, int32_t length, int32_t past, int32_t slot) {
    Row *row = g->row;
    const int32_t start = row->starts[row->segments];
    for (int32_t i = 0; i < length; i++) {
        row->input_ids[start + i] = ids ? ids[i] : 0;
        row->positions[start + i] = past + i;
    }
    g->past[row->segments] = past;
    g->segment_slots[row->segments] = slot;
    if (ids) g->last_tokens[g->wanted++] = start + length - 1;
    row->starts[++row->segments] = start + length;
}

static bool is_end_token(const Generation *settings, int32_t token) {
    for (int64_t i = 0; i < settings->end_tokens.count; i++) {
        if (settings->end_tokens.items[i] == token) return true;
    }
    return false;
}

static bool take_token(Generator *g, int32_t slot, const float *logits, Error *err) {
    const Generation *settings = g->settings;
    const int64_t index = g->owners[slot];
    Completion *c = &g->completions[index];
    const double draw = random_uniform(random_bits(settings->seed, (uint64_t)index), (uint64_t)c->tokens.count);
    const Choice choice = sampler_choose(&g->sampler, logits, draw);
    if (!isfinite(choice.logprob)) return system_error(err, "the model's logits are not finite.");
    LIST_PUSH(g->arena, c->tokens, choice.token);
    LIST_PUSH(g->arena, c->logprobs, choice.logprob);
    c->ended = is_end_token(settings, choice.token);
    c->finished = c->ended || c->tokens.count == settings->max_new_tokens;
    if (c->finished) g->owners[slot] = NO_OWNER;
    if (settings->observer) settings->observer(c, index, settings->context);
    return true;
}

static bool take_routes(Generator *g, const Pass *pass, Error *err) {
    const int64_t width = route_width(g->model->config->routes);
    const int32_t *starts = g->row->starts;
    if (!pass_read_routes(g->model, pass, g->routes, starts[g->wanted], err)) return false;
    for (int32_t i = 0; i < g->wanted; i++) {
        Completion *c = &g->completions[g->owners[g->segment_slots[i]]];
        for (int64_t j = starts[i] * width; j < starts[i + 1] * width; j++)
            LIST_PUSH(g->arena, c->routes, g->routes[j]);
    }
    return true;
}

/* Pads the batch to `tokens`, runs it, and samples a token for each real segment. */
static bool run_batch(Generator *g, Caching caching, int64_t tokens, Error *err) {
    const BatchShape shape = {
        .tokens = tokens,
        .longest = caching == CACHE_DECODE ? 1 : tokens,
        .max_positions = g->cache_capacity,
        .caching = caching,
        .slots = g->slots,
    };
    while (g->row->starts[g->row->segments] < tokens) add_segment(g, NULL, 1, 0, -1);
    Row batch = *g->row;
    batch.length = (int32_t)tokens;
    batch.real_tokens = batch.starts[g->wanted];
    const Row *rows[] = {&batch};

    Model *model = g->model;
    Pass *pass = model_pass(model, &(PassSpec){PASS_LOGITS, shape});
    if (!pass_feed(model, pass, &(Feed){rows, 1, .past = g->past, .slots = g->segment_slots}, err)) return false;
    for (int64_t i = g->wanted; i < g->slots; i++) g->last_tokens[i] = 0;
    program_upload(pass->program, pass->sampled, g->last_tokens, (size_t)g->slots * sizeof(int32_t));
    program_run(pass->program, FORWARD);
    const int64_t vocabulary = model->config->vocabulary;
    program_download(pass->program, g->logits, pass->logits, (size_t)(g->wanted * vocabulary) * sizeof(float));
    bool ok = model->device->wait(model->device, err) && (!g->routes || take_routes(g, pass, err));
    for (int32_t i = 0; i < g->wanted && ok; i++)
        ok = take_token(g, g->segment_slots[i], g->logits + i * vocabulary, err);
    row_clear(g->row);
    g->wanted = 0;
    return ok;
}

/* Puts waiting prompts into free slots, as many as fill one batch. */
static void admit_prompts(Generator *g) {
    for (int32_t slot = 0; slot < g->slots && g->admitted < g->count; slot++) {
        if (g->owners[slot] != NO_OWNER) continue;
        const Completion *c = &g->completions[g->admitted];
        if (g->wanted > 0 && g->row->starts[g->row->segments] + c->prompt_length > PREFILL_TOKENS) return;
        g->owners[slot] = g->admitted++;
        add_segment(g, c->prompt, (int32_t)c->prompt_length, 0, slot);
    }
}

static void add_running(Generator *g) {
    for (int32_t slot = 0; slot < g->slots; slot++) {
        if (g->owners[slot] == NO_OWNER) continue;
        const Completion *c = &g->completions[g->owners[slot]];
        const int64_t newest = c->tokens.count - 1;
        add_segment(g, &c->tokens.items[newest], 1, (int32_t)(c->prompt_length + newest), slot);
    }
}

static void make_room(Generator *g, int64_t longest_prompt) {
    const int64_t tokens = max_i64(pass_capacity(max_i64(longest_prompt, PREFILL_TOKENS)), g->slots);
    g->owners = ARENA_ARRAY(g->arena, int64_t, g->slots);
    for (int64_t slot = 0; slot < g->slots; slot++) g->owners[slot] = NO_OWNER;
    g->row = row_new(g->arena, (int32_t)tokens);
    g->past = ARENA_ARRAY(g->arena, int32_t, tokens);
    g->segment_slots = ARENA_ARRAY(g->arena, int32_t, tokens);
    g->last_tokens = ARENA_ARRAY(g->arena, int32_t, g->slots);
    g->logits = ARENA_ARRAY(g->arena, float, g->slots * g->model->config->vocabulary);
    const int64_t entries = tokens * route_width(g->model->config->routes);
    if (g->settings->returns_routes) g->routes = ARENA_ARRAY(g->arena, int32_t, entries);
}

bool generate(Arena *arena, Model *model, const Generation *generation, Completion *completions, int64_t count,
              Error *err) {
    int64_t longest = 0;
    for (int64_t i = 0; i < count; i++) {
        REQUIRE(completions[i].prompt_length > 0);
        longest = max_i64(longest, completions[i].prompt_length);
        completions[i].finished = generation->max_new_tokens == 0;
    }
    if (count == 0 || generation->max_new_tokens == 0) return true;
    const int64_t positions = longest + generation->max_new_tokens - 1; /* the last token is never an input */
    if (!model_check_length(model, positions, err)) return error_context(err, "the prompt and --max-new-tokens");

    Generator g = {arena,
                   model,
                   generation,
                   sampler_new(arena, generation->sampling, (int32_t)model->config->vocabulary),
                   completions,
                   count,
                   .slots = min_i64(count, generation->max_slots),
                   .cache_capacity = pass_capacity(positions)};
    make_room(&g, longest);
    for (;;) {
        admit_prompts(&g);
        const bool prefill = g.wanted > 0;
        if (!prefill) add_running(&g);
        if (g.wanted == 0) return true;
        const int64_t tokens = prefill ? pass_capacity(g.row->starts[g.row->segments]) : g.slots;
        if (!run_batch(&g, prefill ? CACHE_PREFILL : CACHE_DECODE, tokens, err)) return false;
    }
}
