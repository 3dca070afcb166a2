/* Files, as people save them, to records. Without a tokenizer flag an id is a byte: 'a' is 97. */
#include <string.h>
#include <unistd.h>
#include <zlib.h>
#include <zstd.h>

#include "base/interrupt.h"
#include "data_pipeline/fixture.h"

#define BYTES(literal)                                                                                                 \
    { literal, sizeof(literal) - 1 }

typedef struct FileCase {
    const char *why, *name;
    Bytes content;
    const char *expected; /* the listing, or words of the error */
    const char *flags;
    bool prompts;
} FileCase;

static const FileCase good_files[] = {
    {"a text file is one record, without an end token", "a.txt", BYTES("a\nb"), "97 10 98|"},
    {"a line is a record", "a.jsonl", BYTES("{\"text\":\"a\"}\n{\"text\":\"bc\"}\n"), "97|98 99|"},
    {"BOM, CRLF, blank lines, extra keys, no last newline", "a.jsonl",
     BYTES("\xef\xbb\xbf{\"text\":\"a\",\"id\":3}\r\n \r\n\r\n{\"prompt\":\"x\",\"text\":\"b\"}"), "97|98|"},
    {"CRLF and CR in text", "a.txt", BYTES("a\r\nb\rc"), "97 10 98 10 99|"},
    {"UTF-16 with a surrogate pair", "a.txt", BYTES("\xff\xfez\0\x3d\xd8\0\xde"), "122 240 159 152 128|"},
    {"big-endian UTF-16 without a mark", "a.txt", BYTES("\0w\0x\0y\0z"), "119 120 121 122|"},
    {"JSON under a name that does not say so", "part-0", BYTES("{ \"text\":\"a\"}"), "97|"},
    {"an array whose strings hold its marks", "a.json",
     BYTES(" [ {\"text\":\"],\\\"\",\"x\":[1,{}]} ,\n{\"text\":\"\\\\\"}]\n"), "93 44 34|92|"},
    {"an indented array under a name that does not say so", "part-0", BYTES("[\n {\n  \"text\":\"a\"\n }\n]"), "97|"},
    {"an empty array", "a.json", BYTES("[ ]"), ""},
    {"without a template, Alpaca's own text serves", "a.jsonl",
     BYTES("{\"instruction\":\"q\",\"output\":\"r\",\"text\":\"a\"}"), "97|"},
    {"a .txt is text whatever it holds", "a.txt", BYTES("{\"a"), "123 34 97|"},
    {"bytes need not be UTF-8", "a.txt", BYTES("caf\xe9"), "99 97 102 233|"},
    {"an empty text keeps its place", "a.jsonl", BYTES("{\"text\":\"\"}\n{\"text\":\"a\"}"), "|97|"},
    {"an escaped NUL does not end a text", "a.jsonl", BYTES("{\"text\":\"a\\u0000b\"}"), "97 0 98|"},
    {"a list of strings is one record", "a.jsonl", BYTES("{\"text\":[\"a\",\"\",\"b\"]}"), "97 98|"},
    {"a completion and its end token are learnt", "a.jsonl", BYTES("{\"prompt\":\"ab\",\"completion\":\"c\"}"),
     "-97 -98 99 0|"},
    {"a prompt leaves its completion out", "a.jsonl",
     BYTES("{\"prompt\":\"a\",\"completion\":\"c\"}\n{\"text\":\"b\"}"), "97|98|", .prompts = true},
    {"masks as numbers or truth values", "a.jsonl", BYTES("{\"input_ids\":[5,9.0,2],\"loss_mask\":[0,true,false]}"),
     "-5 9 -2|"},
    {"null is an absent key", "a.jsonl", BYTES("{\"input_ids\":[5],\"loss_mask\":null,\"messages\":null}"), "5|"},
    {"--json-keys wins over other keys", "a.jsonl", BYTES("{\"q\":\"a\",\"r\":\"b\",\"messages\":[]}"), "97|98|",
     "--json-keys q r"},
};

static const FileCase bad_files[] = {
    {"blank lines count", "a.jsonl", BYTES("{\"text\":\"a\"}\r\n\r\n{\"text\":"), "a.jsonl:3: this is not valid JSON"},
    {"the first of two faults", "a.jsonl", BYTES("{\"text\":1}\n{\n"), "a.jsonl:1: \"text\" must be a string"},
    {"an array of numbers", "a.json", BYTES("[\n1]"), "a.json:2: this record is not a JSON object"},
    {"an item's line", "a.json", BYTES("[{\n\"text\":\"a\"},\n\n{\"text\":1}]"), "a.json:4: \"text\" must be"},
    {"an array cut in an item", "a.json", BYTES("[{\"text\":\"a]"), "ends inside its JSON array"},
    {"an array cut after a comma", "a.json", BYTES("[{\"text\":\"a\"},"), "ends inside its JSON array"},
    {"a comma too many", "a.json", BYTES("[{\"text\":\"a\"},]"), "not valid JSON"},
    {"two arrays", "a.json", BYTES("[]\n[]"), "a.json:2: text follows the JSON array"},
    {"another key", "a.jsonl", BYTES("{\"content\":\"a\"}"), "its keys are: \"content\""},
    {"a prompt alone", "a.jsonl", BYTES("{\"prompt\":\"a\"}"), "\"prompt\" and \"completion\""},
    {"an id too large", "a.jsonl", BYTES("{\"input_ids\":[1,256]}"), "a.jsonl:1: input_ids[1] is 256"},
    {"an id that wraps to a small one", "a.jsonl", BYTES("{\"input_ids\":[4294967297]}"), "input_ids[0] is 4294967297"},
    {"a negative id", "a.jsonl", BYTES("{\"input_ids\":[-100]}"), "input_ids[0] is -100"},
    {"a fraction", "a.jsonl", BYTES("{\"input_ids\":[1.5]}"), "input_ids[0] is 1.5"},
    {"a null id", "a.jsonl", BYTES("{\"input_ids\":[null]}"), "input_ids[0] is null"},
    {"a short mask", "a.jsonl", BYTES("{\"input_ids\":[1,2],\"loss_mask\":[1]}"), "has 1 entries"},
    {"a mask of weights", "a.jsonl", BYTES("{\"input_ids\":[1],\"loss_mask\":[0.5]}"), "loss_mask[0] is 0.5"},
    {"a mask beside a text", "a.jsonl", BYTES("{\"text\":\"a\",\"loss_mask\":[1]}"), "no \"input_ids\""},
    {"a chat of no messages", "a.jsonl", BYTES("{\"messages\":[]}"), "one or more messages"},
    {"a chat without a template", "a.jsonl", BYTES("{\"instruction\":\"a\",\"output\":\"b\"}"), "--chat-template"},
    {"routes", "a.jsonl", BYTES("{\"input_ids\":[1],\"routed_experts\":[]}"), "\"routed_experts\""},
    {"Latin-1 in JSON", "a.jsonl", BYTES("\n{\"text\":\"\xe9\"}"), "a.jsonl:2: the byte 0xE9"},
    {"Latin-1 for a real tokenizer", "a.txt", BYTES("a\nb\n\xe9"), "a.txt:3: the byte 0xE9",
     "--tokenizer-model tests/data/megatron/data/tokenizer"},
    {"a tokenizer larger than the model", "a.txt", BYTES("The old river holds the rope"), "vocabulary has 2 ids",
     "--vocab-size 2 --tokenizer-model tests/data/megatron/data/tokenizer"},
    {"half a UTF-16 character", "a.txt", BYTES("\xff\xfez\0z"), "starts as UTF-16LE"},
    {"text without a tokenizer", "a.jsonl", BYTES("{\"text\":\"a\"}"), "no tokenizer", "--vocab-size 100"},
    {"Parquet", "a.parquet", BYTES("PAR1\x15\x04"), "Parquet"},
    {"half a pair", "lone.bin", BYTES("\1\0"), "lone.idx"},
};

static const char *list_case(DataFixture *f, const FileCase *c) {
    const char *path = write_bytes(f, c->name, c->content);
    return try_listing(f, arena_printf(f->arena, "--data-path %s %s", path, c->flags ? c->flags : ""), c->prompts);
}

static void good_files_give_their_tokens(void **state) {
    DataFixture *f = *state;
    for (size_t i = 0; i < COUNT(good_files); i++) {
        const char *found = list_case(f, &good_files[i]);
        if (!found || strcmp(found, good_files[i].expected) != 0) {
            fail_msg("%s: %s", good_files[i].why, found ? found : f->err.message);
        }
    }
}

static void bad_files_name_the_place_and_the_cause(void **state) {
    DataFixture *f = *state;
    for (size_t i = 0; i < COUNT(bad_files); i++) {
        assert_refused(list_case(f, &bad_files[i]), &f->err, bad_files[i].expected);
    }
}

static Bytes gzip_of(Arena *arena, Bytes text) {
    char *packed = arena_alloc(arena, text.size + 1024);
    z_stream z = {.next_in = (Bytef *)text.data,
                  .avail_in = text.size,
                  .next_out = (Bytef *)packed,
                  .avail_out = text.size + 1024};
    assert_int_equal(deflateInit2(&z, 1, Z_DEFLATED, MAX_WBITS + 16, 8, Z_DEFAULT_STRATEGY), Z_OK);
    assert_int_equal(deflate(&z, Z_FINISH), Z_STREAM_END);
    deflateEnd(&z);
    return (Bytes){packed, z.total_out};
}

static Bytes zstd_of(Arena *arena, Bytes text) {
    char *packed = arena_alloc(arena, ZSTD_compressBound(text.size));
    return (Bytes){packed, ZSTD_compress(packed, ZSTD_compressBound(text.size), text.data, text.size, 1)};
}

/* Lines of three bytes put a CRLF across some border between blocks. */
static void compressed_files_of_two_frames_are_read_to_their_end(void **state) {
    DataFixture *f = *state;
    enum { LINES = 100000 };
    char *text = arena_alloc(f->arena, 3 * LINES);
    for (int i = 0; i < 3 * LINES; i++) text[i] = "a\r\n"[i % 3];
    const Bytes frames[] = {gzip_of(f->arena, (Bytes){text, 3 * LINES}), zstd_of(f->arena, (Bytes){text, 3 * LINES})};
    for (size_t i = 0; i < COUNT(frames); i++) {
        char *twice = arena_alloc(f->arena, 2 * frames[i].size);
        memcpy(mempcpy(twice, frames[i].data, frames[i].size), frames[i].data, frames[i].size);
        write_bytes(f, "packed", (Bytes){twice, 2 * frames[i].size});
        const Record *record;
        assert_ok(records_next(try_records(f, "--data-path @/packed", false), &record, &f->err), &f->err);
        assert_int_equal(record->length, 4 * LINES);
        for (int64_t t = 0; t < record->length; t++) assert_int_equal(record->ids[t], "a\n"[t % 2]);

        write_bytes(f, "packed", (Bytes){twice, 2 * frames[i].size - 3});
        assert_refused(try_listing(f, "--data-path @/packed", false), &f->err, "cut short");
    }
}

static void a_folder_is_sorted_and_skips_hidden_files_and_loops(void **state) {
    DataFixture *f = *state;
    write_text(f, "d/c.txt", "c");
    write_text(f, "d/b/x.jsonl", "{\"text\":\"b\"}");
    write_text(f, "d/a.txt", "a");
    write_text(f, "d/.DS_Store", "x");
    write_text(f, "d/.git/config", "x");
    assert_int_equal(symlink("..", path_join(f->arena, f->directory, "d/b/up")), 0);
    assert_string_equal(try_listing(f, "--data-path @/d", false), "97|98|99|");
}

static void a_pipe_is_read_once(void **state) {
    DataFixture *f = *state;
    static const char line[] = "{\"input_ids\":[1,2]}\n";
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    assert_int_equal(write(ends[1], line, strlen(line)), strlen(line));
    close(ends[1]);
    assert_string_equal(try_listing(f, arena_printf(f->arena, "--data-path /dev/fd/%d", ends[0]), false), "1 2|");
    close(ends[0]);
}

static bool always_asks(void *context) {
    return true;
}

static void the_caller_can_end_tokenising(void **state) {
    DataFixture *f = *state;
    write_text(f, "a.txt", "more than a row of text");
    interrupt_set_poll(always_asks, NULL);
    const Dataset *dataset = try_dataset(f, "--data-path @/a.txt");
    interrupt_set_poll(NULL, NULL);
    assert_null(dataset);
    assert_non_null(strstr(f->err.message, "interrupted"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        DATA_TEST(good_files_give_their_tokens),
        DATA_TEST(bad_files_name_the_place_and_the_cause),
        DATA_TEST(compressed_files_of_two_frames_are_read_to_their_end),
        DATA_TEST(a_folder_is_sorted_and_skips_hidden_files_and_loops),
        DATA_TEST(a_pipe_is_read_once),
        DATA_TEST(the_caller_can_end_tokenising),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
