/* The tokenizers that need no file, decoding, and the choice of tokenizer. */
#include "support/check.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

#define FFFD "\xef\xbf\xbd"

static void bytes_survive_saving(void **state) {
    Arena *arena = *state;
    Error err;
    const char *directory = temporary_directory(arena);
    const Tokenizer *bytes = tokenizer_bytes(arena);
    assert_ok(tokenizer_save(bytes, directory, &err), &err);
    const Tokenizer *loaded = tokenizer_load(arena, directory, &err);
    assert_ok(loaded, &err);
    assert_int_equal(tokenizer_size(loaded), 256);
    assert_int_equal(tokenizer_end_token(loaded), 0);
    assert_int_equal(tokenizer_fingerprint(loaded), tokenizer_fingerprint(bytes));

    const int32_t expected[] = {'a', 0, 0xff, 0xc4, 0x80};
    TokenList ids = {0};
    assert_ok(tokenizer_encode(loaded, arena, (Bytes){"a\0\xff\xc4\x80", COUNT(expected)}, true, &ids, &err), &err);
    assert_int_equal(ids.count, COUNT(expected));
    assert_memory_equal(ids.items, expected, sizeof expected);
}

/* The expected texts are those of Python's bytes.decode(errors="replace"). */
static void decoding_yields_valid_text(void **state) {
    static const struct {
        const char *why, *bytes, *text;
    } cases[] = {
        {"characters of every length", "a\u00e9\u4e2d\U0001f469", "a\u00e9\u4e2d\U0001f469"},
        {"an unfinished character at the end", "a\xf0\x9f\x91", "a" FFFD},
        {"one that is broken off", "\xe4\xb8z", FFFD "z"},
        {"an overlong form", "\xe0\x80\x80", FFFD FFFD FFFD},
        {"a surrogate", "\xed\xa0\x80", FFFD FFFD FFFD},
    };
    Arena *arena = *state;
    const Tokenizer *tokenizer = tokenizer_bytes(arena);
    for (size_t i = 0; i < COUNT(cases); i++) {
        TextDecoder decoder = {0};
        const char *text = "";
        for (const char *at = cases[i].bytes; *at; at++) {
            const int32_t id = (uint8_t)*at;
            text = arena_printf(arena, "%s%s", text, tokenizer_decode(tokenizer, arena, &decoder, &id, 1, !at[1]).data);
        }
        if (strcmp(text, cases[i].text) != 0) fail_msg("%s: \"%s\"", cases[i].why, text);
    }
    assert_int_equal(tokenizer_token_bytes(tokenizer, 256).size, 0);
}

static void null_reads_decimal_ids(void **state) {
    Arena *arena = *state;
    Error err;
    const Tokenizer *tokenizer = tokenizer_null(arena, 100, 99);
    TokenList ids = {0};
    assert_ok(tokenizer_encode(tokenizer, arena, bytes_of("0 17 99\n"), true, &ids, &err), &err);
    assert_int_equal(ids.items[1], 17);
    assert_string_equal(tokenizer_decode(tokenizer, arena, &(TextDecoder){0}, ids.items, ids.count, true).data,
                        " 0 17 99");
    static const char *const wrong[] = {"1 100", "1 -1", "1 2x", "1 99999999999999999999"};
    for (size_t i = 0; i < COUNT(wrong); i++) {
        assert_refused(tokenizer_encode(tokenizer, arena, bytes_of(wrong[i]), true, &ids, &err), &err,
                       "at byte 2 is not an id from 0 to 99");
    }
}

typedef struct Choice {
    const char *why;
    const char *flags[7];
    const char *model_file; /* what the model's directory holds */
    int64_t vocabulary;
    int32_t size, end; /* size 0: no tokenizer */
    const char *refusal;
} Choice;

#define NULL_TYPE "--tokenizer-type", "NullTokenizer"
#define GPT2_FILE "tests/data/tokenizers/gpt2.json"
enum { GPT2_SIZE = 481 };

static const Choice choices[] = {
    {"nothing is named", .size = 256},
    {"a model too small for bytes", .vocabulary = 255},
    {"the model's own", .model_file = "tokenizer.json", .size = GPT2_SIZE, .end = -1},
    {"the flag wins", {"--tokenizer-model", GPT2_FILE}, "tokenizer.model", .size = GPT2_SIZE, .end = -1},
    {"null", {NULL_TYPE, "--vocab-size", "50"}, .size = 50, .end = 49},
    {"null with its end", {NULL_TYPE, "--vocab-size", "50", "--null-tokenizer-eod-id", "3"}, .size = 50, .end = 3},
    {"an end too large", {NULL_TYPE, "--vocab-size", "5", "--null-tokenizer-eod-id", "5"}, .refusal = "from 0 to 4"},
    {"null without a size", {NULL_TYPE}, .refusal = "--vocab-size"},
    {"an end without null", {"--null-tokenizer-eod-id", "3"}, .refusal = "needs --tokenizer-type"},
    {"a type without a file", {"--tokenizer-type", "HuggingFaceTokenizer"}, .refusal = "--tokenizer-model"},
    {"another type", {"--tokenizer-type", "BertWordPieceCase"}, .refusal = "BertWordPieceCase"},
    {"a tokenizer in another form", .model_file = "tokenizer.model", .refusal = "no tokenizer.json"},
};

static void check_choice(Arena *arena, const Choice *choice) {
    Error err;
    const char *directory = temporary_directory(arena);
    if (choice->model_file) {
        Bytes file;
        assert_ok(file_map(arena, GPT2_FILE, &file, &err), &err);
        assert_ok(file_write(path_join(arena, directory, choice->model_file), file.data, file.size, &err), &err);
    }
    int count = 0;
    while (choice->flags[count]) count++;
    Options *options = options_new(arena);
    Tokenizer *tokenizer = NULL;
    const bool ok = options_parse(options, COMMAND_PREPARE, count, choice->flags, &err) &&
                    tokenizer_choose(arena, options, directory, choice->vocabulary, &tokenizer, &err);
    if (choice->refusal) {
        assert_refused(ok, &err, choice->refusal);
        return;
    }
    assert_ok(ok, &err);
    const int32_t size = tokenizer ? tokenizer_size(tokenizer) : 0;
    const int32_t end = tokenizer ? tokenizer_end_token(tokenizer) : 0;
    if (size != choice->size || end != choice->end) fail_msg("%s: %d ids, end %d", choice->why, size, end);
}

static void options_choose_the_tokenizer(void **state) {
    for (size_t i = 0; i < COUNT(choices); i++) check_choice(*state, &choices[i]);
}

int main(void) {
    Arena *arena = arena_new();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(bytes_survive_saving, arena),
        cmocka_unit_test_prestate(decoding_yields_valid_text, arena),
        cmocka_unit_test_prestate(null_reads_decimal_ids, arena),
        cmocka_unit_test_prestate(options_choose_the_tokenizer, arena),
    };
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    arena_free(arena);
    return failures;
}
