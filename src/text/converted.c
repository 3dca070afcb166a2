/* GPT-2's and tiktoken's files become a tokenizer.json with the same ids, which is then loaded and saved as any is. */
#include "base/scratch.h"
#include "text/bpe.h"
#include "text/byte_level.h"
#include "text/fields.h"
#include "text/internal.h"
#include "text/scan.h"
#include "text/utf8.h"

enum { TIKTOKEN_SIZE = 1 << 17 };

#define CASED_WORD(upper, lower)                                                                                       \
    "[^\\r\\n\\p{L}\\p{N}]?[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]" upper "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]" lower
static const char pattern_v1[] =
    "[^\\r\\n\\p{L}\\p{N}]?+\\p{L}+|\\p{N}| ?[^\\s\\p{L}\\p{N}]++[\\r\\n]*|\\s*[\\r\\n]|\\s+(?!\\S)|\\s+";
static const char pattern_v2[] = CASED_WORD("*", "+") "|" CASED_WORD(
    "+", "*") "|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+";

static void put_string(FILE *out, Bytes text) {
    putc('"', out);
    for (size_t i = 0; i < text.size; i++) {
        const uint8_t c = (uint8_t)text.data[i];
        if (c < ' ' || c == '"' || c == '\\') {
            fprintf(out, "\\u%04x", c);
        } else {
            putc(c, out);
        }
    }
    putc('"', out);
}

static void put_merge(FILE *out, bool first, Bytes left, Bytes right) {
    fputs(first ? "\n[" : ",\n[", out);
    put_string(out, left);
    putc(',', out);
    put_string(out, right);
    putc(']', out);
}

/* All but the merges and what closes them. Without a pattern the text is cut as GPT-2 cuts it. A special token that the
 * vocabulary lacks is numbered after it. */
static void put_head(FILE *out, const Bpe *bpe, StringList specials, const char *pattern) {
    fputs("{\"version\": \"1.0\", \"added_tokens\": [", out);
    for (int32_t i = 0, next = bpe->token_count; i < specials.count; i++) {
        const int32_t id = bpe_id(bpe, bytes_of(specials.items[i]));
        fprintf(out, "%s\n{\"id\": %d, \"content\": ", i ? "," : "", id >= 0 ? id : next++);
        put_string(out, bytes_of(specials.items[i]));
        fputs(
            ", \"special\": true, \"normalized\": false, \"single_word\": false, \"lstrip\": false, \"rstrip\": false}",
            out);
    }
    fputs("],\n\"pre_tokenizer\": {\"type\": \"Sequence\", \"pretokenizers\": [", out);
    if (pattern) {
        fputs("{\"type\": \"Split\", \"behavior\": \"Isolated\", \"invert\": false, \"pattern\": {\"Regex\": ", out);
        put_string(out, bytes_of(pattern));
        fputs("}}, ", out);
    }
    static const char byte_level[] = "\"type\": \"ByteLevel\", \"add_prefix_space\": false, \"trim_offsets\": false";
    fprintf(out, "{%s, \"use_regex\": %s}]},\n\"decoder\": {%s},\n", byte_level, pattern ? "false" : "true",
            byte_level);
    fprintf(out, "\"model\": {\"type\": \"BPE\", \"ignore_merges\": %s, \"vocab\": {",
            bpe->ignore_merges ? "true" : "false");
    for (int32_t i = 0; i < bpe->token_count; i++) {
        fputs(i ? ",\n" : "\n", out);
        put_string(out, bpe->vocabulary[i].spelling);
        fprintf(out, ": %d", bpe->vocabulary[i].id);
    }
    fputs("},\n\"merges\": [", out);
}

static Tokenizer *load_written(Arena *arena, FILE *out, const char *name, const char *roles, Error *err) {
    fputs("]}}\n", out);
    Bytes text;
    if (!scratch_map(arena, out, &text)) {
        error_set_errno(err, "convert", name);
        return NULL;
    }
    const char *config = arena_printf(arena, "{\"tokenizer_class\": \"PreTrainedTokenizerFast\", %s}\n", roles);
    return tokenizer_of_text(arena, name, text, bytes_of(config), err);
}

/* Takes a line, and cuts it at its first space. Without one, `*right` is empty. */
static void take_pair(Bytes *rest, Bytes *left, Bytes *right) {
    const char *end = memchr(rest->data, '\n', rest->size);
    Bytes line = {rest->data, end ? (size_t)(end - rest->data) : rest->size};
    *rest = bytes_between(*rest, line.size + (end != NULL), rest->size);
    const char *space = memchr(line.data, ' ', line.size);
    *left = (Bytes){line.data, space ? (size_t)(space - line.data) : line.size};
    *right = bytes_between(line, left->size + (space != NULL), line.size);
}

static bool write_gpt2(Arena *arena, FILE *out, const char *vocabulary_path, const char *merges_path, StringList extra,
                       Error *err) {
    Bytes vocabulary, merges;
    Bpe bpe = {0};
    if (!read_valid_text(arena, vocabulary_path, &vocabulary, err) ||
        !read_valid_text(arena, merges_path, &merges, err))
        return false;
    if (!bpe_read_vocabulary(arena, vocabulary, &bpe, err)) return error_context(err, "%s", vocabulary_path);
    StringList specials = words_of(arena, "<|endoftext|>");
    for (int64_t i = 0; i < extra.count; i++) {
        if (!string_list_has(specials, extra.items[i])) LIST_PUSH(arena, specials, extra.items[i]);
    }
    put_head(out, &bpe, specials, NULL);
    for (int64_t line = 1, count = 0; merges.size > 0; line++) {
        Bytes left, right;
        take_pair(&merges, &left, &right);
        if (left.size + right.size == 0 || (line == 1 && bytes_start_with(left, bytes_of("#version")))) continue;
        if (bpe_id(&bpe, left) < 0 || bpe_id(&bpe, right) < 0) {
            return user_error(err, "%s:%lld: this is not two tokens of %s.\nPass the two files of one tokenizer.",
                              merges_path, (long long)line, vocabulary_path);
        }
        put_merge(out, count++ == 0, left, right);
    }
    return true;
}

Tokenizer *tokenizer_gpt2(Arena *arena, const char *vocabulary_path, const char *merges_path, StringList extra,
                          Error *err) {
    Arena *scratch = arena_new();
    FILE *out = scratch_open(arena, NULL, err);
    const bool ok = out && write_gpt2(scratch, out, vocabulary_path, merges_path, extra, err);
    arena_free(scratch);
    return ok ? load_written(arena, out, merges_path,
                             "\"bos_token\": \"<|endoftext|>\", \"eos_token\": \"<|endoftext|>\"", err)
              : NULL;
}

/* The byte-level spelling of the bytes that `text` gives in base64. Empty if it is not base64. */
static Bytes spell_base64(Arena *arena, Bytes text) {
    static const char digits[64] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    char *spelling = arena_alloc(arena, 2 * text.size + 1);
    size_t size = 0;
    uint32_t bits = 0, held = 0;
    for (size_t i = 0; i < text.size && text.data[i] != '='; i++) {
        const char *digit = memchr(digits, text.data[i], sizeof digits);
        if (!digit) return (Bytes){""};
        bits = bits << 6 | (uint32_t)(digit - digits);
        held += 6;
        if (held < 8) continue;
        held -= 8;
        size += (size_t)utf8_write(spelling + size, byte_to_character((uint8_t)(bits >> held)));
    }
    return (Bytes){spelling, size};
}

typedef LIST(Bytes) Spellings;

static bool add_ranked(Arena *arena, Bytes base64, int64_t rank, Spellings *tokens, Error *err) {
    const Bytes spelling = spell_base64(arena, base64);
    if (rank != tokens->count || spelling.size == 0) {
        return user_error(err,
                          "entry %lld is not a token in base64 with the rank %lld, so this is no tiktoken vocabulary.",
                          (long long)tokens->count + 1, (long long)tokens->count);
    }
    LIST_PUSH(arena, *tokens, spelling);
    return true;
}

/* Megatron's JSON list of {"rank", "token_bytes"}, which a tekken.json holds as "vocab"; or tiktoken's own lines. */
static bool read_ranks(Arena *arena, Bytes text, Spellings *tokens, Error *err) {
    Bytes start = text;
    if (!scan_mark(&start, '[') && !scan_mark(&start, '{')) {
        for (bool ok = true; text.size > 0;) {
            Bytes token, number;
            int32_t rank = -1;
            take_pair(&text, &token, &number);
            scan_number(&number, MAX_VOCABULARY, &rank);
            if (token.size > 0) ok = add_ranked(arena, token, rank, tokens, err);
            if (!ok) return false;
        }
        return true;
    }
    int64_t line;
    const Json *list = json_owned(arena, json_parse(text.data, text.size, &line, err));
    if (!list) return error_context(err, "line %lld", (long long)line);
    if (!json_object_is_type(list, json_type_array) && !field_list(list, "vocab", &list, err)) return false;
    for (size_t i = 0; i < json_object_array_length(list); i++) {
        const Json *entry = json_object_array_get_idx(list, i);
        int64_t rank = -1;
        json_as_int(json_get(entry, "rank"), &rank);
        if (!add_ranked(arena, json_bytes(json_get(entry, "token_bytes")), rank, tokens, err)) return false;
    }
    return true;
}

/* They take the first ids: those that are named, then <SPECIAL_7> and so on. */
static bool list_specials(Arena *arena, const Options *options, StringList *specials, Error *err) {
    const StringList needed = words_of(arena, "<unk> <s> </s> <mask> <pad> <cls> <sep>");
    StringList named = options_list(options, "tokenizer-special-tokens");
    if (named.count == 0) named = needed;
    const int64_t count = options_int(options, "tiktoken-num-special-tokens");
    if (named.count > count || !string_list_has(named, "</s>")) {
        return user_error(err,
                          "--tokenizer-special-tokens must include </s>, and be at most the %lld of "
                          "--tiktoken-num-special-tokens.",
                          (long long)count);
    }
    for (int64_t i = 0; i < count; i++) {
        LIST_PUSH(arena, *specials,
                  i < named.count ? named.items[i] : arena_printf(arena, "<SPECIAL_%lld>", (long long)i));
    }
    return true;
}

/* A token that is spelled like a special one is left out: text that holds it always gives the special one. */
static bool fill_vocabulary(Arena *arena, const Options *options, StringList specials, Spellings tokens, Bpe *bpe,
                            Error *err) {
    const int64_t most = specials.count + tokens.count, least = specials.count + UINT8_MAX + 1;
    const int64_t size =
        options_has(options, "vocab-size") ? options_int(options, "vocab-size") : min_i64(most, TIKTOKEN_SIZE);
    if (!tokens.items || size > most || size < least) {
        return user_error(err,
                          "its %lld tokens and %lld special ones cannot make %lld ids, which hold all 256 bytes.\n"
                          "Mend --vocab-size or --tiktoken-num-special-tokens.",
                          (long long)tokens.count, (long long)specials.count, (long long)size);
    }
    bpe_reserve_tokens(arena, bpe, (size_t)size);
    for (int32_t id = 0; id < size; id++) {
        const Bytes spelling = id < specials.count ? bytes_of(specials.items[id]) : tokens.items[id - specials.count];
        if (bpe_add_token(bpe, (VocabularyEntry){spelling, id})) continue;
        if (id < specials.count || bpe_id(bpe, spelling) >= specials.count)
            return user_error(err, "the token \"%s\" comes twice.", spelling.data);
    }
    return true;
}

/* tiktoken merges the two neighbours that spell the token of lowest rank. */
static bool write_tiktoken(Arena *arena, FILE *out, const char *path, const Options *options, StringList specials,
                           Error *err) {
    Bytes text;
    Spellings tokens = {0};
    Bpe bpe = {.ignore_merges = true};
    if (!read_valid_text(arena, path, &text, err)) return false;
    if (!read_ranks(arena, text, &tokens, err) || !fill_vocabulary(arena, options, specials, tokens, &bpe, err))
        return error_context(err, "%s", path);
    put_head(out, &bpe, specials, options_is(options, "tiktoken-pattern", "v1") ? pattern_v1 : pattern_v2);
    const Merges merges = bpe_possible_merges(arena, &bpe);
    for (int64_t i = 0, count = 0; i < merges.count; i++) {
        const Merge *m = &merges.items[i];
        if (min_i64(min_i64(m->left, m->right), m->result) < specials.count) continue;
        put_merge(out, count++ == 0, tokens.items[m->left - specials.count], tokens.items[m->right - specials.count]);
    }
    return true;
}

Tokenizer *tokenizer_tiktoken(Arena *arena, const char *path, const Options *options, Error *err) {
    StringList specials = {0};
    if (!list_specials(arena, options, &specials, err)) return NULL;
    Arena *scratch = arena_new();
    FILE *out = scratch_open(arena, NULL, err);
    const bool ok = out && write_tiktoken(scratch, out, path, options, specials, err);
    arena_free(scratch);
    const char *roles = arena_printf(arena, "%s%s\"eos_token\": \"</s>\"",
                                     string_list_has(specials, "<s>") ? "\"bos_token\": \"<s>\", " : "",
                                     string_list_has(specials, "<pad>") ? "\"pad_token\": \"<pad>\", " : "");
    return ok ? load_written(arena, out, path, roles, err) : NULL;
}
