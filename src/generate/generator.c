#include "generate/generator.h"

#include <float.h>

#include "base/interrupt.h"
#include "generate/caches.h"
#include "generate/completion.h"
#include "model/lockstep.h"

enum { NO_OWNER = -1, PREFILL_TOKENS = 2048 };

typedef struct Slot {
    int64_t owner; /* the completion */
    uint64_t key;  /* of its random numbers */
} Slot;

typedef struct Generator {
    Arena *arena; /* of the results */
    Model *model;
    const Generation *settings;
    Completion *completions;
    int64_t count, admitted;
    CacheShape shape;
    int64_t usable_slots, running;
    Slot *slots;

    /* The batch being put together. Each real segment has a row of logits, and one draw or more from it. */
    Row *row;
    int32_t *past, *segment_slots; /* by segment */
    int32_t *last_tokens;          /* by real segment */
    int32_t *sources;              /* by slot: see CopySlots */
    int32_t real_segments, draw_count;
    Draw *draws;
    int32_t *draw_slots, *tokens; /* by draw */
    float *logprobs;
    int32_t *routes;
} Generator;

/* Padding has no ids and no slot. */
static void add_segment(Generator *g, const int32_t *ids, int32_t length, int32_t past, int32_t slot) {
    Row *row = g->row;
    const int32_t start = row->starts[row->segments];
    for (int32_t i = 0; i < length; i++) {
        row->input_ids[start + i] = ids ? ids[i] : 0;
        row->positions[start + i] = past + i;
    }
    g->past[row->segments] = past;
    g->segment_slots[row->segments] = slot;
    row->starts[++row->segments] = start + length;
    if (!ids) return;
    g->last_tokens[g->real_segments++] = start + length - 1;
    row->real_tokens += length;
}

/* For the completion in `slot`, from the newest segment. */
static void add_draw(Generator *g, int32_t slot) {
    const Sampling *sampling = &g->settings->sampling;
    const Completion *c = &g->completions[g->slots[slot].owner];
    const float scale = sampling->temperature > 0 ? (float)fmin(fmax(1 / sampling->temperature, FLT_MIN), FLT_MAX) : 0;
    g->draw_slots[g->draw_count] = slot;
    g->draws[g->draw_count++] = (Draw){
        .uniform = random_uniform(g->slots[slot].key, (uint64_t)c->tokens.count),
        .row = g->real_segments - 1,
        .top_k = (int32_t)min_i64(sampling->top_k, INT32_MAX),
        .top_p = (float)sampling->top_p,
        .scale = scale,
        .logprob_scale = g->settings->tempered_logprobs && scale > 0 ? scale : 1,
    };
}

/* The waiting completions that share the next prompt, as far as the slots go. */
static int64_t next_group(Generator *g) {
    while (g->admitted < g->count && g->completions[g->admitted].finish != FINISH_NOT_YET) g->admitted++;
    const Completion *first = &g->completions[g->admitted];
    const int64_t most = min_i64(g->count - g->admitted, g->usable_slots);
    int64_t size = 0;
    while (size < most && completions_share_prompt(first, first + size)) size++;
    return size;
}

/* The first of a group runs the prompt, and the others copy its slot. */
static void admit_group(Generator *g, int64_t size) {
    int32_t first = -1;
    for (int32_t slot = 0; size > 0; slot++) {
        if (g->slots[slot].owner != NO_OWNER) continue;
        const Completion *c = &g->completions[g->admitted];
        g->slots[slot] = (Slot){g->admitted++, completion_key(c, g->settings->seed)};
        g->sources[slot] = first;
        if (first < 0) {
            first = slot;
            add_segment(g, c->prompt, (int32_t)c->prompt_length, 0, slot);
        }
        add_draw(g, slot);
        g->running++;
        size--;
    }
}

/* Gives free slots to waiting prompts, as many as fill one batch. A group waits until all of it has room. */
static void admit_prompts(Generator *g) {
    for (int64_t size; (size = next_group(g)) > 0 && size <= g->usable_slots - g->running;) {
        const int64_t tokens = g->row->real_tokens + g->completions[g->admitted].prompt_length;
        if (g->real_segments > 0 && tokens > PREFILL_TOKENS) return;
        admit_group(g, size);
    }
}

static void add_running(Generator *g) {
    for (int32_t slot = 0; slot < g->usable_slots; slot++) {
        if (g->slots[slot].owner == NO_OWNER) continue;
        const Completion *c = &g->completions[g->slots[slot].owner];
        const int64_t newest = c->tokens.count - 1;
        add_segment(g, &c->tokens.items[newest], 1, (int32_t)(c->prompt_length + newest), slot);
        add_draw(g, slot);
    }
}

static void clear_batch(Generator *g) {
    row_clear(g->row);
    g->real_segments = g->draw_count = 0;
    for (int64_t i = 0; i < g->shape.slots; i++) {
        g->last_tokens[i] = 0;
        g->sources[i] = -1;
        g->draws[i] = (Draw){.row = -1};
    }
}

static bool run_batch(Generator *g, Pass *pass, Error *err) {
    const BatchShape *shape = &pass->spec.shape;
    for (int64_t left; (left = shape->tokens - g->row->starts[g->row->segments]) > 0;)
        add_segment(g, NULL, (int32_t)min_i64(left, min_i64(shape->longest, CHUNK_TOKENS)), 0, -1);
    Row batch = *g->row;
    batch.length = (int32_t)shape->tokens;
    const Row *rows[] = {&batch};

    Model *model = g->model;
    const Drawing *drawing = &pass->drawing;
    if (!pass_feed(model, pass, &(Feed){rows, 1, .past = g->past, .slots = g->segment_slots}, err)) return false;
    program_upload(pass->program, drawing->last_tokens, g->last_tokens, tensor_bytes(drawing->last_tokens));
    program_upload(pass->program, drawing->draws, g->draws, tensor_bytes(drawing->draws));
    if (drawing->sources) program_upload(pass->program, drawing->sources, g->sources, tensor_bytes(drawing->sources));
    program_run(pass->program, FORWARD);
    program_download(pass->program, g->tokens, drawing->tokens, (size_t)g->draw_count * sizeof *g->tokens);
    program_download(pass->program, g->logprobs, drawing->logprobs, (size_t)g->draw_count * sizeof *g->logprobs);
    return model->device->wait(model->device, err) &&
           (!g->routes || pass_read_routes(model, pass, g->routes, batch.real_tokens, err));
}

static bool take_draw(Generator *g, int32_t draw, Error *err) {
    const Generation *settings = g->settings;
    Slot *slot = &g->slots[g->draw_slots[draw]];
    const int64_t index = slot->owner, width = g->routes ? route_width(g->model->config->routes) : 0;
    Completion *c = &g->completions[index];
    c->not_finite = !isfinite(g->logprobs[draw]);
    if (c->not_finite) return system_error(err, "the model's logits are not finite.");
    const int32_t *segment = g->row->starts + g->draws[draw].row;
    for (int64_t i = segment[0] * width; g->routes && i < segment[1] * width; i++)
        LIST_PUSH(g->arena, c->routes, g->routes[i]);
    completion_add(g->arena, c, settings, g->model->tokenizer, g->tokens[draw], g->logprobs[draw]);
    if (c->finish != FINISH_NOT_YET) {
        slot->owner = NO_OWNER;
        g->running--;
    }
    if (settings->observer) settings->observer(c, index, settings->context);
    return true;
}

static bool run_batches(Generator *g, Error *err) {
    for (;;) {
        clear_batch(g);
        admit_prompts(g);
        int64_t sizes[] = {g->row->real_tokens, g->running}; /* of a prefill, and of a decoding step */
        lockstep_agree(g->model, false, sizes, COUNT(sizes));
        const Caching caching = sizes[0] > 0 ? CACHE_PREFILL : CACHE_DECODE;
        const int64_t tokens = caching == CACHE_PREFILL ? sizes[0] : sizes[1];
        if (tokens == 0) return true;
        if (caching == CACHE_DECODE) add_running(g);
        if (interrupted(err) || !run_batch(g, caches_pass(g->model, g->shape, caching, tokens), err)) return false;
        for (int32_t draw = 0; draw < g->draw_count; draw++) {
            if (!take_draw(g, draw, err)) return false;
        }
    }
}

static void make_room(Arena *arena, Generator *g, int64_t longest_prompt) {
    const int64_t slots = g->shape.slots;
    const int64_t tokens = pass_capacity(max_i64(max_i64(longest_prompt, PREFILL_TOKENS), slots));
    g->slots = ARENA_ARRAY(arena, Slot, slots);
    for (int64_t slot = 0; slot < slots; slot++) g->slots[slot].owner = NO_OWNER;
    g->row = row_new(arena, (int32_t)tokens);
    g->past = ARENA_ARRAY(arena, int32_t, tokens);
    g->segment_slots = ARENA_ARRAY(arena, int32_t, tokens);
    g->last_tokens = ARENA_ARRAY(arena, int32_t, slots);
    g->sources = ARENA_ARRAY(arena, int32_t, slots);
    g->draws = ARENA_ARRAY(arena, Draw, slots);
    g->draw_slots = ARENA_ARRAY(arena, int32_t, slots);
    g->tokens = ARENA_ARRAY(arena, int32_t, slots);
    g->logprobs = ARENA_ARRAY(arena, float, slots);
    const int64_t entries = tokens * route_width(g->model->config->routes);
    if (g->settings->returns_routes) g->routes = ARENA_ARRAY(arena, int32_t, entries);
}

bool generate(Arena *arena, Model *model, const Generation *generation, Completion *completions, int64_t count,
              Error *err) {
    if (generation->stop_strings.count > 0 && !model->tokenizer)
        return user_error(err, "stop strings need a tokenizer.\nName one with --tokenizer-model, or stop at ids.");
    enum { PROMPT, POSITIONS, SLOTS, NEEDS };
    const int64_t slots = min_i64(count, generation->max_slots);
    int64_t needs[NEEDS] = {[SLOTS] = slots};
    for (int64_t i = 0; i < count; i++) {
        Completion *c = &completions[i];
        REQUIRE(c->prompt_length > 0);
        const int64_t room = completion_room(c, generation);
        c->finish = room == 0 ? FINISH_LENGTH : FINISH_NOT_YET;
        if (room == 0) continue;
        needs[PROMPT] = max_i64(needs[PROMPT], c->prompt_length);
        const int64_t inputs = c->prompt_length + room - 1; /* the last token is never one */
        needs[POSITIONS] = max_i64(needs[POSITIONS], inputs);
    }
    lockstep_agree(model, false, needs, NEEDS);
    if (needs[POSITIONS] == 0) return true;
    if (!model_check_length(model, needs[POSITIONS], err)) return error_context(err, "the prompt and --max-new-tokens");

    Generator g = {arena, model, generation, completions, count, .usable_slots = slots};
    g.shape = caches_prepare(model, (CacheShape){needs[SLOTS], needs[POSITIONS]});
    Arena *scratch = arena_new();
    make_room(scratch, &g, needs[PROMPT]);
    const bool ok = run_batches(&g, err);
    arena_free(scratch);
    return ok;
}
