/* A large text file is tokenised in pieces, which must give the ids of the whole. */
#include <string.h>

#include "base/random.h"
#include "data_pipeline/fixture.h"

enum { TEXT_BYTES = 1500000, WORDS = 8 };

#define GOLDEN_TOKENIZER "--tokenizer-model tests/data/megatron/data/tokenizer"

/* Puts a space before its input and special tokens around it, and has tokens that span the end of a word. */
static const char awkward_tokenizer[] =
    "{\"model\":{\"type\":\"BPE\",\"vocab\":{\"a\":0,\"b\":1,\"\\u0120\":2,\"a\\u0120\":3,\"a\\u0120b\":4,\".\":5,"
    "\"<s>\":6,\"</s>\":7},\"merges\":[\"a \\u0120\",\"a\\u0120 b\"]},"
    "\"pre_tokenizer\":{\"type\":\"ByteLevel\",\"add_prefix_space\":true,\"use_regex\":false},"
    "\"decoder\":{\"type\":\"ByteLevel\"},"
    "\"post_processor\":{\"type\":\"TemplateProcessing\",\"single\":[{\"SpecialToken\":{\"id\":\"<s>\",\"type_id\":0}},"
    "{\"Sequence\":{\"id\":\"A\",\"type_id\":0}},{\"SpecialToken\":{\"id\":\"</s>\",\"type_id\":0}}],"
    "\"special_tokens\":{\"<s>\":{\"id\":\"<s>\",\"ids\":[6]},\"</s>\":{\"id\":\"</s>\",\"ids\":[7]}}}}";

static const struct {
    const char *why, *flags, *words[WORDS];
} cases[] = {
    {"prose", GOLDEN_TOKENIZER, {"The", " old", " river", "'s", " ", "\n", " 12", " café."}},
    {"no spaces", GOLDEN_TOKENIZER, {"日本", "語", "the", "rope", ",", "\"", "'ll", "7"}},
    {"nowhere to cut", GOLDEN_TOKENIZER, {"t", "h", "e", "r", "o", "p", "é", "the"}},
    {"tokens across words", "--tokenizer-model @/tokenizer.json", {"a", "a b", "a ", "b", "b.", " ", "a b", "a b"}},
    {"decimal ids",
     "--tokenizer-type NullTokenizer --vocab-size 999",
     {"1 ", "22 ", "333 ", "4\n", "55 ", "666 ", "7  ", "0 "}},
    {"bytes", "", {"a", "é", "語", " ", "\n", "b", "c", "d"}},
};

static void pieces_give_the_ids_of_the_whole(void **state) {
    DataFixture *f = *state;
    write_text(f, "tokenizer.json", awkward_tokenizer);
    char *text = arena_alloc(f->arena, TEXT_BYTES + 16);
    for (size_t c = 0; c < COUNT(cases); c++) {
        char *end = text;
        for (uint64_t i = 0; end < text + TEXT_BYTES; i++) end = stpcpy(end, cases[c].words[random_bits(c, i) % WORDS]);
        write_text(f, "a.txt", text);
        const Record *record;
        RecordReader *reader = try_records(f, arena_printf(f->arena, "--data-path @/a.txt %s", cases[c].flags), false);
        assert_ok(records_next(reader, &record, &f->err), &f->err);

        Tokenizer *tokenizer;
        TokenList whole = {0};
        assert_ok(tokenizer_choose(f->arena, f->options, NULL, 0, &tokenizer, &f->err), &f->err);
        assert_ok(tokenizer_encode(tokenizer, f->arena, (Bytes){text, strlen(text)}, true, &whole, &f->err), &f->err);
        if (record->length != whole.count || memcmp(record->ids, whole.items, whole.count * sizeof(int32_t)) != 0) {
            fail_msg("%s: %lld ids differ from the %lld of the whole", cases[c].why, (long long)record->length,
                     (long long)whole.count);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {DATA_TEST(pieces_give_the_ids_of_the_whole)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
