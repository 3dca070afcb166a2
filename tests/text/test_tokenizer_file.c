/* tokenizer.json. The expected ids were written by the tokenizers package: see tests/data/tokenizers/. */
#include <omp.h>

#include "base/random.h"
#include "support/check.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

#define FIXTURES "tests/data/tokenizers/"

static Tokenizer *load_style(Arena *arena, const char *style) {
    Error err;
    Tokenizer *tokenizer = tokenizer_load(arena, arena_printf(arena, FIXTURES "%s.json", style), &err);
    assert_ok(tokenizer, &err);
    return tokenizer;
}

static Json *read_expected(Arena *arena) {
    Error err;
    Json *expected = json_read_object(arena, FIXTURES "expected.json", &err);
    assert_ok(expected, &err);
    return expected;
}

static TokenList encode(const Tokenizer *tokenizer, Arena *arena, Bytes text, bool add_special) {
    Error err;
    TokenList ids = {0};
    assert_ok(tokenizer_encode(tokenizer, arena, text, add_special, &ids, &err), &err);
    return ids;
}

static void assert_same_ids(const char *what, TokenList found, TokenList expected) {
    for (int64_t i = 0; i < min_i64(found.count, expected.count); i++) {
        if (found.items[i] == expected.items[i]) continue;
        fail_msg("%s: id %lld is %d, not %d", what, (long long)i, found.items[i], expected.items[i]);
    }
    if (found.count != expected.count) {
        fail_msg("%s: %lld ids, not %lld", what, (long long)found.count, (long long)expected.count);
    }
}

static TokenList ids_of_json(Arena *arena, const Json *list) {
    TokenList ids = {0};
    for (size_t i = 0; i < json_object_array_length(list); i++) {
        LIST_PUSH(arena, ids, json_object_get_int(json_object_array_get_idx(list, i)));
    }
    return ids;
}

static Bytes repeat(Arena *arena, const char *unit, size_t count) {
    char *text = arena_alloc(arena, strlen(unit) * count + 1);
    char *end = text;
    for (size_t i = 0; i < count; i++) end = stpcpy(end, unit);
    return bytes_of(text);
}

static void write_text(Arena *arena, const char *directory, const char *name, const char *text) {
    if (text) make_file(arena, path_join(arena, directory, name), bytes_of(text));
}

/* A new directory whose tokenizer.json is the gpt2 fixture with `key` set to `value`. */
static const char *altered_fixture(Arena *arena, const char *key, const char *value) {
    Error err;
    const char *directory = temporary_directory(arena);
    Json *file = json_read_object(arena, FIXTURES "gpt2.json", &err);
    Json *part = json_parse(value, strlen(value), NULL, &err);
    assert_ok(file && part, &err);
    json_object_object_add(file, key, part);
    write_text(arena, directory, "tokenizer.json", json_line(file));
    return directory;
}

static void ids_are_those_of_the_tokenizers_package(void **state) {
    Arena *arena = *state;
    const Json *expected = read_expected(arena);
    json_object_iter style;
    json_object_object_foreachC(json_get(expected, "styles"), style) {
        const Tokenizer *tokenizer = load_style(arena, style.key);
        assert_int_equal(tokenizer_size(tokenizer), json_object_get_int(json_get(style.val, "size")));
        json_object_iter text;
        json_object_object_foreachC(json_get(expected, "texts"), text) {
            const char *what = arena_printf(arena, "%s on %s", style.key, text.key);
            const TokenList ids = ids_of_json(arena, json_get(json_get(style.val, "ids"), text.key));
            assert_same_ids(what, encode(tokenizer, arena, json_bytes(text.val), true), ids);
            assert_same_ids(what, encode(tokenizer, arena, json_bytes(text.val), true), ids); /* from the cache */
        }
    }
}

static void decoding_gives_the_text_back(void **state) {
    static const struct {
        const char *style, *prefix;
    } cases[] = {{"llama3", ""}, {"deepseek_v3", ""}, {"mistral", " "}};
    Arena *arena = *state;
    const char *text = "The caf\u00e9\x01 \u4e2d\U0001f469  <pad>\n";
    for (size_t i = 0; i < COUNT(cases); i++) {
        const Tokenizer *tokenizer = load_style(arena, cases[i].style);
        const TokenList ids = encode(tokenizer, arena, bytes_of(text), false);
        const Bytes decoded = tokenizer_decode(tokenizer, arena, &(TextDecoder){0}, ids.items, ids.count, true);
        assert_string_equal(decoded.data, arena_printf(arena, "%s%s", cases[i].prefix, text));
    }
}

/* A run of digits is cut in threes from its start, so a chunk that begins inside one guesses wrong. */
static Bytes long_text(Arena *arena) {
    enum { FRAGMENTS = 60000, DIGITS = 140001 };
    static const char *const fragments[] = {"the", " cat",   "  ",      "\n",  "12",
                                            "-",   "\u4e2d", "e\u0301", "<s>", "<right>"};
    char *text = arena_alloc(arena, FRAGMENTS * sizeof "<right>" + DIGITS);
    char *end = text;
    for (uint64_t i = 0; i < FRAGMENTS; i++) {
        const size_t choices = COUNT(fragments) - (i < FRAGMENTS / 2 ? 0 : 2); /* the second half has no added token */
        end = stpcpy(end, fragments[random_bits(1, i) % choices]);
    }
    stpcpy(end, repeat(arena, "123", DIGITS / 3).data);
    return bytes_of(text);
}

static void threads_change_no_id(void **state) {
    Arena *arena = *state;
    const Bytes text = long_text(arena);
    json_object_iter style;
    json_object_object_foreachC(json_get(read_expected(arena), "styles"), style) {
        Arena *scratch = arena_new();
        const Tokenizer *tokenizer = load_style(scratch, style.key);
        omp_set_num_threads(1);
        const TokenList alone = encode(tokenizer, scratch, text, true);
        omp_set_num_threads(3);
        assert_same_ids(style.key, encode(tokenizer, scratch, text, true), alone);
        arena_free(scratch);
    }
}

/* Quadratic time would make these take minutes. */
static void long_runs_come_through(void **state) {
    static const char *const units[] = {"e", " ", " \n", "7", "\u0301\u0323"};
    Arena *arena = *state;
    const Tokenizer *tokenizer = load_style(arena, "qwen3");
    for (size_t i = 0; i < COUNT(units); i++) {
        const Bytes text = repeat(arena, units[i], 300000);
        const TokenList ids = encode(tokenizer, arena, text, false);
        assert_int_equal(tokenizer_decode(tokenizer, arena, &(TextDecoder){0}, ids.items, ids.count, true).size,
                         text.size);
    }
}

#define SPLIT(pattern) "{\"type\": \"Split\", \"behavior\": \"Removed\", \"pattern\": {\"Regex\": \"" pattern "\"}}"

static void a_repeated_group_outgrows_the_machine_stack(void **state) {
    Arena *arena = *state;
    Error err;
    const Tokenizer *tokenizer = tokenizer_load(arena, altered_fixture(arena, "pre_tokenizer", SPLIT("(ab|a)+")), &err);
    assert_ok(tokenizer, &err);
    assert_int_equal(encode(tokenizer, arena, repeat(arena, "aba", 50000), false).count, 0);
}

static void invalid_text_is_refused(void **state) {
    static const char *const texts[] = {"abc\xff", "abc\xc0\x80", "abc\xed\xa0\x80", "abc\xe4\xb8",
                                        "abc\xf4\x90\x80\x80"};
    Arena *arena = *state;
    const Tokenizer *tokenizer = load_style(arena, "gpt2");
    for (size_t i = 0; i < COUNT(texts); i++) {
        Error err;
        assert_refused(tokenizer_encode(tokenizer, arena, bytes_of(texts[i]), true, &(TokenList){0}, &err), &err,
                       "not valid UTF-8 at byte 3");
    }
}

static void what_is_not_supported_is_named(void **state) {
    static const struct {
        const char *key, *value, *words;
    } cases[] = {
        {"normalizer", "{\"type\": \"Lowercase\"}", "normalizer: Lowercase is not supported"},
        {"normalizer", "{\"type\": \"Replace\", \"pattern\": {\"Regex\": \"a\"}}", "only a String pattern"},
        {"normalizer", "{\"type\": \"Sequence\"}", "\"normalizers\" must be a list"},
        {"pre_tokenizer", "{\"type\": \"Whitespace\"}", "Whitespace is not supported"},
        {"pre_tokenizer", "{\"type\": \"ByteLevel\", \"use_regex\": 1}", "must be true or false"},
        {"pre_tokenizer", "{\"type\": \"Sequence\", \"pretokenizers\": [{\"type\": \"ByteLevel\"}, " SPLIT("a") "]}",
         "after ByteLevel"},
        {"pre_tokenizer", SPLIT("(?<=a)b"), "\"(?<=a)b\" is not supported"},
        {"pre_tokenizer", SPLIT("\\\\p{Han}"), "\\p{Han}"},
        {"pre_tokenizer", SPLIT("\\\\w"), "\\w"},
        {"pre_tokenizer", SPLIT("a{1,3}+"), "{1,3}+"},
        {"pre_tokenizer", SPLIT("[a&&b]"), "[a&&b]"},
        {"pre_tokenizer", SPLIT("(?i:ss)"), "ss)"},
        {"pre_tokenizer", SPLIT("[a"), "[a"},
        {"pre_tokenizer", SPLIT("(a"), "is not valid"},
        {"pre_tokenizer", SPLIT("a*"), "may match an empty text"},
        {"post_processor", "{\"type\": \"RobertaProcessing\"}", "RobertaProcessing is not supported"},
        {"decoder", "{\"type\": \"WordPiece\"}", "WordPiece is not supported"},
        {"model", "{\"type\": \"Unigram\"}", "Unigram is not supported"},
        {"model", "{\"dropout\": 0.1}", "dropout"},
        {"model", "{\"end_of_word_suffix\": \"</w>\"}", "end_of_word_suffix"},
        {"model", "{\"vocab\": {\"a\": -1}}", "the id of \"a\""},
        {"model", "{\"vocab\": {\"a\": 0}, \"merges\": [\"a a\"]}", "merge 1"},
        {"model", "{\"vocab\": {}, \"merges\": [], \"unk_token\": \"?\"}", "unk_token"},
        {"added_tokens", "[{\"id\": 3}]", "added token 1"},
        {"model", "{\"vocab\": [], \"merges\": []}", "must be an object"},
    };
    Arena *arena = *state;
    for (size_t i = 0; i < COUNT(cases); i++) {
        Error err;
        const char *directory = altered_fixture(arena, cases[i].key, cases[i].value);
        assert_refused(tokenizer_load(arena, directory, &err), &err, cases[i].words);
    }
}

/* Whatever one byte becomes, the file loads or is the user's error; a byte that UTF-8 lacks is always the latter. */
static void damaged_files_are_refused(void **state) {
    static const char whole[] = "{\"model\": {\"merges\": [[\"a\", \"\\\"\"]], "
                                "\"vocab\": {\"a\": 0, \"\\\"\": 1, \"a\\\"\": 2}}}";
    Arena *arena = *state;
    const char *path = path_join(arena, temporary_directory(arena), "tokenizer.json");
    for (size_t i = 0; whole[i]; i++) {
        for (const char *byte = "\"\\,]{\xff"; *byte; byte++) {
            FILE *stream = fopen(path, "w");
            assert_non_null(stream);
            fprintf(stream, "%.*s%c%s", (int)i, whole, *byte, whole + i + 1);
            fclose(stream);
            Error err;
            const Tokenizer *tokenizer = tokenizer_load(arena, path, &err);
            if (*byte == whole[i]) assert_ok(tokenizer, &err);
            if (*byte == '\xff' || !tokenizer) assert_refused(tokenizer, &err, "tokenizer.json");
        }
    }
}

static void special_tokens_are_found_and_saved(void **state) {
    static const struct {
        const char *why, *config, *map, *model;
        int32_t end, pad;
    } cases[] = {
        {"nothing names them", .end = -1, .pad = -1},
        {"the tokenizer's word comes first", "{\"eos_token\": \"</s>\", \"pad_token\": \"<unk>\"}",
         "{\"eos_token\": \"<s>\"}", "{\"eos_token_id\": 0}", 1, 2},
        {"tokens as objects", .map = "{\"eos_token\": {\"content\": \"</s>\"}}", .end = 1, .pad = -1},
        {"the pad is the end", "{\"eos_token\": \"</s>\", \"pad_token\": \"</s>\"}", .end = 1, .pad = -1},
        {"the pad is the start", "{\"bos_token\": \"<s>\", \"pad_token\": \"<s>\"}", .end = -1, .pad = -1},
        {"only the model knows", .model = "{\"eos_token_id\": [1, 0]}", .end = 1, .pad = -1},
    };
    Arena *arena = *state;
    for (size_t i = 0; i < COUNT(cases); i++) {
        Error err;
        const char *source = altered_fixture(arena, "version", "\"1.0\"");
        const char *copy = temporary_directory(arena);
        write_text(arena, source, "tokenizer_config.json", cases[i].config);
        write_text(arena, source, "special_tokens_map.json", cases[i].map);
        write_text(arena, source, "config.json", cases[i].model);
        write_text(arena, source, "chat_template.jinja", "{{ messages }}");
        const Tokenizer *first = tokenizer_load(arena, source, &err);
        assert_ok(first && path_remove(source, &err) && tokenizer_save(first, copy, &err), &err);
        const Tokenizer *second = tokenizer_load(arena, copy, &err);
        assert_ok(second, &err);
        if (tokenizer_end_token(second) != cases[i].end || tokenizer_pad_token(second) != cases[i].pad) {
            fail_msg("%s: end %d, pad %d", cases[i].why, tokenizer_end_token(second), tokenizer_pad_token(second));
        }
        assert_int_equal(tokenizer_fingerprint(first), tokenizer_fingerprint(second));
        assert_true(path_exists(path_join(arena, copy, "chat_template.jinja")));
    }
}

static void fingerprints_tell_the_styles_apart(void **state) {
    Arena *arena = *state;
    LIST(uint64_t) seen = {0};
    json_object_iter style;
    json_object_object_foreachC(json_get(read_expected(arena), "styles"), style) {
        const uint64_t fingerprint = tokenizer_fingerprint(load_style(arena, style.key));
        for (int64_t i = 0; i < seen.count; i++) assert_int_not_equal(fingerprint, seen.items[i]);
        LIST_PUSH(arena, seen, fingerprint);
    }
}

int main(void) {
    Arena *arena = arena_new();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(ids_are_those_of_the_tokenizers_package, arena),
        cmocka_unit_test_prestate(decoding_gives_the_text_back, arena),
        cmocka_unit_test_prestate(threads_change_no_id, arena),
        cmocka_unit_test_prestate(long_runs_come_through, arena),
        cmocka_unit_test_prestate(a_repeated_group_outgrows_the_machine_stack, arena),
        cmocka_unit_test_prestate(invalid_text_is_refused, arena),
        cmocka_unit_test_prestate(what_is_not_supported_is_named, arena),
        cmocka_unit_test_prestate(damaged_files_are_refused, arena),
        cmocka_unit_test_prestate(special_tokens_are_found_and_saved, arena),
        cmocka_unit_test_prestate(fingerprints_tell_the_styles_apart, arena),
    };
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    arena_free(arena);
    return failures;
}
