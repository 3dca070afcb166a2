/* Paths, splits, the cache, and damaged files. */
#include <string.h>
#include <sys/stat.h>

#include "data/store.h"
#include "data_pipeline/fixture.h"

#define DATA "tests/data/megatron/data/"
#define SMALL DATA "small_text_document"

static Bytes contents(DataFixture *f, const char *path) {
    Bytes bytes;
    assert_ok(file_map(f->arena, path, &bytes, &f->err), &f->err);
    return bytes;
}

static uint64_t fingerprint_of(DataFixture *f, const char *flags) {
    return dataset_fingerprint(ordered_dataset(f, flags, 0));
}

static void one_text_file_is_split_by_tokens(void **state) {
    DataFixture *f = *state;
    char text[80] = {0}; /* 79 ascending bytes and the end token */
    for (int i = 0; i < 79; i++) text[i] = (char)('0' + i);
    write_text(f, "a.txt", text);
    Dataset *dataset = ordered_dataset(f, "--data-path @/a.txt --split 50,20,10", 0);
    assert_int_equal(dataset_epoch_tokens(dataset, PART_TRAIN), 50);
    assert_int_equal(dataset_epoch_rows(dataset, PART_VALIDATION), 2);
    assert_ok(dataset_order(dataset, PART_VALIDATION, 20, &f->err), &f->err);
    for (DataPart part = PART_TRAIN; part <= PART_VALIDATION; part++) {
        for (int64_t r = 0; r < (part == PART_TRAIN ? 6 : 20); r++) {
            const Row *row = read_row(f, dataset, part, r);
            for (int t = 0; t < row->length; t++) {
                assert_in_range(row->labels[t] - '0', part == PART_TRAIN ? 0 : 50, part == PART_TRAIN ? 49 : 69);
            }
        }
    }
    assert_int_equal(dataset_epoch_rows(ordered_dataset(f, "--data-path @/a.txt", 0), PART_VALIDATION), 0);
}

static void spellings_of_the_same_data_give_the_same_rows(void **state) {
    DataFixture *f = *state;
    write_bytes(f, "folder/x.bin", contents(f, SMALL ".bin"));
    write_bytes(f, "folder/x.idx", contents(f, SMALL ".idx"));
    write_text(f, "list", "\r\n" SMALL "\r\n");
    static const char *const spellings[] = {
        "--data-path " SMALL ".bin", "--data-path " SMALL ".idx", "--data-path @/folder", "--data-args-path @/list",
        "--data-path " DATA "small.jsonl --tokenizer-type NullTokenizer --vocab-size 128"};
    Dataset *expected = ordered_dataset(f, "--data-path " SMALL, 600);
    for (size_t i = 0; i < COUNT(spellings); i++) {
        Dataset *found = ordered_dataset(f, spellings[i], 600);
        for (int64_t r = 0; r < 600; r += 7) {
            assert_memory_equal(read_row(f, found, PART_TRAIN, r)->labels, read_row(f, expected, PART_TRAIN, r)->labels,
                                8 * sizeof(int32_t));
        }
    }
}

static void a_file_gives_each_part_its_paths(void **state) {
    DataFixture *f = *state;
    const char *train = write_text(f, "train.txt", "nineteen characters");
    const char *valid = write_text(f, "valid.txt", "ten tokens");
    write_text(f, "parts.json",
               arena_printf(f->arena, "{\"train\": \"%s\\n\\t%s\", \"valid\": [\"%s\"], \"test\": null}", train, valid,
                            valid));
    Dataset *dataset = ordered_dataset(f, "--per-split-data-args-path @/parts.json", 0);
    assert_int_equal(dataset_epoch_tokens(dataset, PART_TRAIN), 20 + 11); /* each file has an end token */
    assert_int_equal(dataset_epoch_tokens(dataset, PART_VALIDATION), 11);
    assert_int_equal(dataset_epoch_tokens(dataset, PART_TEST), 0);
}

static void wrong_flags_are_refused(void **state) {
    DataFixture *f = *state;
    write_text(f, "tiny.txt", "abc");
    write_text(f, "empty.jsonl", "\n");
    write_text(f, "hidden/.x", "abc");
    write_text(f, "parts.json", "{\"train\": \"" SMALL "\", \"valid\": {\"" SMALL "\": 1}}");
    static const char *const cases[][2] = {
        {"", "Pass --data-path"},
        {"--per-split-data-args-path @/parts.json", "parts.json: \"valid\" must be a list of paths"},
        {"--data-path " SMALL " --seq-length 2147483647", "--seq-length is 2147483647"},
        {"--data-path @/nothing", "nothing does not exist"},
        {"--data-path " DATA "small", "Did you mean " SMALL},
        {"--data-path 0.5 " SMALL " " SMALL, "put one before every path"},
        {"--data-path 0 " SMALL, "must be above 0"},
        {"--data-path @/hidden", "holds no files"},
        {"--data-path @/empty.jsonl", "holds no tokens"},
        {"--data-path " SMALL " --split 0.001,1", "too few for training"},
        {"--data-path " SMALL " --valid-data-path @/tiny.txt", "too few for validation"},
        {"--data-path " SMALL " --mock-data", "Keep one"},
        {"--train-data-path " SMALL " --split 9,1", "Drop --split"},
        {"--data-path " SMALL " --split 0,1", "--split is"},
        {"--data-path " SMALL " --split 9,-1", "--split is"},
        {"--data-path " SMALL " --split 1,1,1,1", "--split is"},
        {"--data-path " SMALL " --vocab-size 128 --eod-mask-loss", "needs a token that ends"},
        {"--data-path " SMALL " --vocab-size 127", "document.bin, sequence 0: the token id 127"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) assert_refused(try_dataset(f, cases[i][0]), &f->err, cases[i][1]);
    Dataset *unweighted = try_dataset(f, "--data-path " SMALL " " SMALL);
    assert_refused(dataset_order(unweighted, PART_TRAIN, 1000, &f->err), &f->err, "put a weight before each path");
}

static void damaged_pairs_are_refused(void **state) {
    DataFixture *f = *state;
    const Bytes bin = contents(f, SMALL ".bin"), idx = contents(f, SMALL ".idx");
    static const struct {
        size_t offset; /* of the byte of the .idx that becomes 0xff */
        const char *words;
    } cases[] = {{0, "not a Megatron index"},
                 {9, "version is 255"},
                 {17, "token type is 255"},
                 {25, "cut short"},
                 {33, "cut short"},
                 {37, "sequence 0 has -"},
                 {34 + 4 * 90 + 6, "but the .bin has"}};
    write_bytes(f, "x.bin", bin);
    for (size_t i = 0; i < COUNT(cases); i++) {
        char *damaged = arena_copy(f->arena, idx.data, idx.size);
        damaged[cases[i].offset] = (char)0xff;
        write_bytes(f, "x.idx", (Bytes){damaged, idx.size});
        assert_refused(try_dataset(f, "--data-path @/x"), &f->err, cases[i].words);
    }
    write_bytes(f, "x.idx", idx);
    write_bytes(f, "x.bin", (Bytes){bin.data, bin.size - 1});
    assert_refused(try_dataset(f, "--data-path @/x"), &f->err, "cut short");
}

static void a_pad_id_is_replaced_and_not_learnt(void **state) {
    DataFixture *f = *state;
    write_text(
        f, "t/tokenizer.json",
        "{\"model\":{\"type\":\"BPE\",\"vocab\":{\"a\":0,\"b\":1,\"<pad>\":2,\"<end>\":3},\"merges\":[]},"
        "\"pre_tokenizer\":{\"type\":\"ByteLevel\",\"add_prefix_space\":false},\"decoder\":{\"type\":\"ByteLevel\"}}");
    write_text(f, "t/tokenizer_config.json", "{\"pad_token\":\"<pad>\",\"eos_token\":\"<end>\"}");
    write_text(f, "a.jsonl", "{\"input_ids\":[1,2,1,3,1]}");
    const Row *row =
        read_row(f, ordered_dataset(f, "--data-path @/a.jsonl --tokenizer-model @/t --seq-length 4", 0), PART_TRAIN, 0);
    assert_memory_equal(row->input_ids, ((int32_t[]){1, 0, 1, 3}), 4 * sizeof(int32_t));
    assert_memory_equal(row->labels, ((int32_t[]){0, 1, 3, 1}), 4 * sizeof(int32_t));
    assert_memory_equal(row->loss_mask, ((uint8_t[]){0, 1, 1, 1}), 4);
}

static void mock_data_covers_the_vocabulary_and_no_more(void **state) {
    DataFixture *f = *state;
    Dataset *dataset = ordered_dataset(f, "--mock-data --vocab-size 5", 100);
    int counts[5] = {0};
    for (int64_t r = 0; r < 100; r++) {
        const Row *row = read_row(f, dataset, PART_TRAIN, r);
        for (int t = 0; t < row->length; t++) {
            assert_in_range(row->input_ids[t], 0, 4);
            counts[row->input_ids[t]]++;
        }
    }
    for (int id = 0; id < 5; id++) assert_in_range(counts[id], 110, 210);
}

static void the_fingerprint_follows_tokens_and_masks_but_not_names(void **state) {
    DataFixture *f = *state;
    write_text(f, "a.jsonl", "{\"prompt\":\"ab\",\"completion\":\"c\"}\n");
    write_text(f, "moved.jsonl", "\r\n{\"completion\":\"c\",\"prompt\":\"ab\"}");
    write_text(f, "mask.jsonl", "{\"prompt\":\"a\",\"completion\":\"bc\"}\n");
    write_text(f, "token.jsonl", "{\"prompt\":\"ab\",\"completion\":\"d\"}\n");
    const uint64_t expected = fingerprint_of(f, "--data-path @/a.jsonl");
    assert_int_equal(fingerprint_of(f, "--data-path @/moved.jsonl"), expected);
    assert_int_not_equal(fingerprint_of(f, "--data-path @/mask.jsonl"), expected);
    assert_int_not_equal(fingerprint_of(f, "--data-path @/token.jsonl"), expected);
    assert_false(path_exists(path_join(f->arena, f->directory, ".cache"))); /* they are small */
}

static ino_t inode_of(const char *path) {
    struct stat status;
    assert_int_equal(stat(path, &status), 0);
    return status.st_ino;
}

static void the_cache_is_reused_mended_and_never_stale(void **state) {
    DataFixture *f = *state;
    static const char flags[] = "--data-path @/a.txt --data-cache-path @/cache --seq-length 2";
    write_text(f, "a.txt", "1 2 3 4 5 6 7 8 9");
    const uint64_t expected = fingerprint_of(f, flags);
    StringList names;
    assert_ok(directory_list(f->arena, path_join(f->arena, f->directory, "cache"), &names, &f->err), &f->err);
    assert_int_equal(names.count, 2); /* the tokens, and their order */
    const char *tokens = names.items[text_ends_with(names.items[0], ".order")];
    const char *name = path_join(f->arena, "cache", tokens), *path = path_join(f->arena, f->directory, name);
    const ino_t inode = inode_of(path);
    assert_int_equal(fingerprint_of(f, flags), expected);
    assert_int_equal(inode_of(path), inode);

    const Bytes whole = contents(f, path);
    write_bytes(f, name, (Bytes){whole.data, whole.size - 8});
    assert_int_equal(fingerprint_of(f, flags), expected);
    assert_int_equal(contents(f, path).size, whole.size);
    assert_int_equal(fingerprint_of(f, "--data-path @/a.txt --data-cache-path @/a.txt/not-a-folder"), expected);

    assert_int_not_equal(
        fingerprint_of(f, arena_printf(f->arena, "%s --tokenizer-type NullTokenizer --vocab-size 256", flags)),
        expected);
    write_text(f, "a.txt", "1 2 3 4 5 6 7 8 0");
    assert_int_not_equal(fingerprint_of(f, flags), expected);
}

static void a_store_of_version_1_is_read(void **state) {
    DataFixture *f = *state;
    const char *names[] = {"a.jsonl"}; /* it held {"text":"xy"} and {"prompt":"a","completion":"b"} */
    const Corpus *corpus = store_open(f->arena, contents(f, "tests/data/store_v1.tokens"), (StringList){names, 1},
                                      (Vocabulary){.size = 256});
    assert_non_null(corpus);
    assert_int_equal(corpus->documents, 2);
    int32_t ids[3];
    uint8_t mask[3];
    assert_ok(corpus->read(corpus, 1, 0, &(Record){3, ids, mask}, &f->err), &f->err);
    assert_memory_equal(ids, ((int32_t[]){'a', 'b', 0}), sizeof ids);
    assert_memory_equal(mask, ((uint8_t[]){0, 1, 1}), sizeof mask);
    assert_string_equal(corpus->place(corpus, f->arena, 1), "a.jsonl:2");
}

static void a_store_of_version_2_is_read(void **state) {
    DataFixture *f = *state;
    /* It held {"input_ids":[7]} and {"input_ids":[1,2],"routed_experts":[[[3,0]]]}. */
    const char *names[] = {"a.jsonl"};
    const Bytes bytes = contents(f, "tests/data/store_v2.tokens");
    Vocabulary vocabulary = {.size = 256, .routes = {.layers = 1, .top_k = 2, .experts = 4}};
    const Corpus *corpus = store_open(f->arena, bytes, (StringList){names, 1}, vocabulary);
    assert_non_null(corpus);
    int32_t ids[2], routes[4];
    assert_ok(corpus->read(corpus, 1, 0, &(Record){2, ids, .routes = routes}, &f->err), &f->err);
    assert_memory_equal(routes, ((int32_t[]){3, 0, -1, -1}), sizeof routes);
    assert_ok(corpus->read(corpus, 0, 0, &(Record){1, ids, .routes = routes}, &f->err), &f->err);
    assert_memory_equal(routes, ((int32_t[]){-1, -1}), 2 * sizeof *routes);
    vocabulary.routes.layers = 2;
    assert_null(store_open(f->arena, bytes, (StringList){names, 1}, vocabulary));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        DATA_TEST(one_text_file_is_split_by_tokens),
        DATA_TEST(spellings_of_the_same_data_give_the_same_rows),
        DATA_TEST(a_file_gives_each_part_its_paths),
        DATA_TEST(wrong_flags_are_refused),
        DATA_TEST(damaged_pairs_are_refused),
        DATA_TEST(a_pad_id_is_replaced_and_not_learnt),
        DATA_TEST(mock_data_covers_the_vocabulary_and_no_more),
        DATA_TEST(the_fingerprint_follows_tokens_and_masks_but_not_names),
        DATA_TEST(the_cache_is_reused_mended_and_never_stale),
        DATA_TEST(a_store_of_version_1_is_read),
        DATA_TEST(a_store_of_version_2_is_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
