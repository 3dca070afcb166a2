#include "generate/completion.h"

#include <stdlib.h>
#include <xxhash.h>

#include "base/random.h"

static size_t prompt_bytes(const Completion *c) {
    return (size_t)c->prompt_length * sizeof *c->prompt;
}

static int compare_prompts(const Completion *a, const Completion *b) {
    if (a->prompt_length != b->prompt_length) return a->prompt_length < b->prompt_length ? -1 : 1;
    return a->prompt == b->prompt ? 0 : memcmp(a->prompt, b->prompt, prompt_bytes(a));
}

bool completions_share_prompt(const Completion *a, const Completion *b) {
    return compare_prompts(a, b) == 0;
}

static int by_prompt_then_place(const void *left, const void *right) {
    const Completion *a = *(Completion *const *)left, *b = *(Completion *const *)right;
    const int order = compare_prompts(a, b);
    return order != 0 ? order : (a > b) - (a < b);
}

void completions_number(Completion *completions, int64_t count) {
    Arena *arena = arena_new();
    Completion **sorted = ARENA_ARRAY(arena, Completion *, count);
    for (int64_t i = 0; i < count; i++) sorted[i] = &completions[i];
    qsort((void *)sorted, (size_t)count, sizeof(Completion *), by_prompt_then_place);
    for (int64_t i = 0; i < count; i++)
        sorted[i]->sample = i > 0 && completions_share_prompt(sorted[i - 1], sorted[i]) ? sorted[i - 1]->sample + 1 : 0;
    arena_free(arena);
}

uint64_t completion_key(const Completion *c, uint64_t seed) {
    return random_bits(random_bits(seed, XXH3_64bits(c->prompt, prompt_bytes(c))), (uint64_t)c->sample);
}

int64_t completion_room(const Completion *c, const Generation *generation) {
    if (generation->max_tokens == 0) return generation->max_new_tokens;
    return min_i64(generation->max_new_tokens, max_i64(generation->max_tokens - c->prompt_length, 0));
}

const char *finish_name(Finish finish) {
    if (finish == FINISH_END_TOKEN) return "end";
    return finish == FINISH_LENGTH ? "length" : "stop";
}

static bool is_among(TokenList tokens, int32_t token) {
    for (int64_t i = 0; i < tokens.count; i++) {
        if (tokens.items[i] == token) return true;
    }
    return false;
}

/* Where, from `first` on, the text has a stop string, or unless `whole`, ends in the start of one; else its end. */
static int64_t find_stop(const Completion *c, StringList stops, int64_t first, bool whole) {
    for (int64_t at = first; at < c->text.count; at++) {
        for (int64_t i = 0; i < stops.count; i++) {
            const int64_t length = (int64_t)strlen(stops.items[i]), compared = min_i64(length, c->text.count - at);
            if ((compared == length || !whole) && memcmp(c->text.items + at, stops.items[i], (size_t)compared) == 0)
                return at;
        }
    }
    return c->text.count;
}

static void add_text(Arena *arena, Completion *c, const Generation *generation, const Tokenizer *tokenizer,
                     int32_t token) {
    const bool shown = c->finish != FINISH_END_TOKEN && c->finish != FINISH_STOP_TOKEN;
    const Bytes text = tokenizer_decode(tokenizer, arena, &c->decoder, &token, shown, c->finish != FINISH_NOT_YET);
    for (size_t i = 0; i < text.size; i++) LIST_PUSH(arena, c->text, text.data[i]);
    const int64_t stop = find_stop(c, generation->stop_strings, c->settled, true);
    if (stop < c->text.count) c->finish = FINISH_STOP_STRING;
    c->text.count = stop;
    c->settled = c->finish != FINISH_NOT_YET ? stop : find_stop(c, generation->stop_strings, c->settled, false);
}

void completion_add(Arena *arena, Completion *c, const Generation *generation, const Tokenizer *tokenizer,
                    int32_t token, float logprob) {
    LIST_PUSH(arena, c->tokens, token);
    LIST_PUSH(arena, c->logprobs, logprob);
    if (is_among(generation->end_tokens, token)) {
        c->finish = FINISH_END_TOKEN;
    } else if (is_among(generation->stop_tokens, token)) {
        c->finish = FINISH_STOP_TOKEN;
    } else if (c->tokens.count == completion_room(c, generation)) {
        c->finish = FINISH_LENGTH;
    }
    if (tokenizer) add_text(arena, c, generation, tokenizer, token);
}
