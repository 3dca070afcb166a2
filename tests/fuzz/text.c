/* Tokenizers, the texts that they cut, and the responses that rewards read. */
#include <math.h>

#include "fuzz/targets.h"
#include "options/table.h"
#include "rl/rules.h"
#include "text/internal.h"
#include "text/regex.h"
#include "text/utf8.h"

static const char sample[] =
    "It's  the 1984 river,\n\n\tcafe\xcc\x81 \xe4\xb8\xad\xe6\x96\x87 \xf0\x9f\x99\x82</s> aaaaaa ";

static bool encode_and_decode(Trial *t, const Tokenizer *tokenizer, Bytes text) {
    TokenList ids = {0};
    if (!tokenizer || !tokenizer_encode(tokenizer, t->arena, text, true, &ids, t->err)) return false;
    const int32_t size = tokenizer_size(tokenizer);
    REQUIRE(tokenizer_end_token(tokenizer) < size && tokenizer_pad_token(tokenizer) < size);
    for (int64_t i = 0; i < ids.count; i++) REQUIRE(ids.items[i] >= 0 && ids.items[i] < size);
    const Bytes decoded = tokenizer_decode(tokenizer, t->arena, &(TextDecoder){0}, ids.items, ids.count, true);
    REQUIRE(utf8_valid_length(decoded) == decoded.size);
    return true;
}

static bool read_tokenizer_json(Trial *t) {
    put_part(t, "tokenizer.json");
    if (t->input.size > 0) put_part(t, "tokenizer_config.json");
    if (t->input.size > 0) put_part(t, "special_tokens_map.json");
    Tokenizer *tokenizer;
    return tokenizer_choose(t->arena, options_new(t->arena), t->directory, 0, &tokenizer, t->err) &&
           encode_and_decode(t, tokenizer, bytes_of(sample));
}

static bool read_sentencepiece(Trial *t) {
    const char *path = put_part(t, "tokenizer.model");
    return encode_and_decode(t, tokenizer_sentencepiece(t->arena, path, t->err), bytes_of(sample));
}

static bool read_gpt2(Trial *t) {
    const char *vocabulary = put_part(t, "vocab.json"), *merges = put_part(t, "merges.txt");
    return encode_and_decode(t, tokenizer_gpt2(t->arena, vocabulary, merges, (StringList){0}, t->err),
                             bytes_of(sample));
}

static bool read_tiktoken(Trial *t) {
    const Options *options = trial_options(t, "tiktoken-num-special-tokens 8");
    return encode_and_decode(t, tokenizer_tiktoken(t->arena, put_part(t, "ranks"), options, t->err), bytes_of(sample));
}

static bool take_utf8(Trial *t, const char **text) {
    *text = take_text(t);
    return utf8_valid_length(bytes_of(*text)) == strlen(*text) || user_error(t->err, "only UTF-8 gets this far.");
}

static bool read_regex(Trial *t) {
    const char *source, *text;
    if (!take_utf8(t, &source) || !take_utf8(t, &text)) return false;
    const Regex *regex = regex_compile(t->arena, source, t->err);
    if (!regex) return false;
    Buffer buffer = {0};
    Matcher *matcher = matcher_new(t->arena);
    const Bytes symbols = regex_symbols(regex, bytes_of(text), &buffer);
    REQUIRE(regex_text_size(regex, symbols) == strlen(text));
    bool ok = true;
    for (Match match = {0}; ok && match.end < symbols.size;) {
        const size_t from = match.end;
        ok = regex_find(regex, matcher, symbols, from, &match);
        REQUIRE(match.start >= from && match.end > from && match.end <= symbols.size);
    }
    buffer_release(&buffer);
    return ok || user_error(t->err, "the search gave up.");
}

/* The tokenizers are loaded once, and kept until the process ends. */
static bool read_text(Trial *t) {
    static const char *const files[] = {"qwen3", "llama2", "deepseek_v3", "metaspace", "added", "unknown"};
    static Arena *lasting;
    static LIST(const Tokenizer *) tokenizers;
    if (!lasting) {
        lasting = arena_new();
        for (size_t i = 0; i < COUNT(files); i++) {
            const char *path = arena_printf(lasting, "tests/data/tokenizers/%s.json", files[i]);
            LIST_PUSH(lasting, tokenizers, tokenizer_load(lasting, path, t->err));
        }
        LIST_PUSH(lasting, tokenizers, tokenizer_sentencepiece(lasting, "tests/data/megatron/pieces.model", t->err));
        LIST_PUSH(lasting, tokenizers, tokenizer_null(lasting, 100, 99));
    }
    const Bytes text = take_part(t);
    bool taken = false;
    for (int64_t i = 0; i < tokenizers.count; i++) {
        REQUIRE(tokenizers.items[i]);
        taken |= encode_and_decode(t, tokenizers.items[i], text);
    }
    return taken;
}

static bool read_reward(Trial *t) {
    const char *name, *label, *response;
    RewardRule rule;
    if (!take_utf8(t, &name) || !take_utf8(t, &label) || !take_utf8(t, &response)) return false;
    if (!reward_rule_find(name, &rule, t->err) || !reward_rule_check_label(rule, label, t->err)) return false;
    REQUIRE(fabs(reward_rule_apply(rule, bytes_of(response), label)) <= 1);
    return true;
}

const Target text_targets[] = {
    {"tokenizer_json", read_tokenizer_json},
    {"sentencepiece", read_sentencepiece},
    {"gpt2", read_gpt2},
    {"tiktoken", read_tiktoken},
    {"regex", read_regex},
    {"text", read_text},
    {"reward", read_reward},
    {0},
};
