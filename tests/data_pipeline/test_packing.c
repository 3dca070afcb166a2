/* --sft: whole documents in rows. */
#include <string.h>

#include "base/random.h"
#include "data_pipeline/fixture.h"

enum { DOCUMENTS = 600, ROW = 64 };

typedef struct PackingCase {
    const char *why;
    int shortest, longest;
    double least_filled;
} PackingCase;

static const PackingCase cases[] = {
    {"short documents leave almost no gap", 1, 12, 0.98},
    {"lengths up to a whole row", 1, ROW, 0.95},
    {"equal lengths that divide the row", 16, 16, 1},
    {"no two fit together", 33, 40, 0.5},
};

static int length_of(const PackingCase *c, int document) {
    return c->shortest + (int)(random_bits(7, document) % (c->longest - c->shortest + 1));
}

/* Token t of document d is d + t, and it is learnt if that is odd. */
static int64_t write_documents(DataFixture *f, const char *name, const PackingCase *c) {
    Output *output = output_open(f->arena, path_join(f->arena, f->directory, name), &f->err);
    int64_t tokens = 0;
    for (int d = 0; d < DOCUMENTS; d++) {
        const int length = length_of(c, d);
        for (int t = 0; t < length; t++) fprintf(output->stream, t ? ",%d" : "{\"input_ids\":[%d", d + t);
        for (int t = 0; t < length; t++) fprintf(output->stream, t ? ",%d" : "],\"loss_mask\":[%d", (d + t) % 2);
        fputs("]}\n", output->stream);
        tokens += length;
    }
    assert_ok(output_commit(output, &f->err), &f->err);
    return tokens;
}

static void check_row(const PackingCase *c, const Row *row, int *seen) {
    assert_int_equal(row->starts[row->segments], ROW);
    for (int s = 0; s < row->segments && row->starts[s] < row->real_tokens; s++) {
        const int start = row->starts[s], length = row->starts[s + 1] - start, document = row->input_ids[start];
        assert_int_equal(length, length_of(c, document));
        seen[document]++;
        for (int t = 0; t < length; t++) {
            assert_int_equal(row->input_ids[start + t], document + t);
            assert_int_equal(row->positions[start + t], t);
            assert_int_equal(row->loss_mask[start + t], t + 1 < length && (document + t + 1) % 2);
            if (t + 1 < length) assert_int_equal(row->labels[start + t], document + t + 1);
        }
    }
    for (int t = row->real_tokens; t < ROW; t++) assert_false(row->input_ids[t] || row->loss_mask[t]);
}

static Dataset *open_packed(DataFixture *f, const char *flags, int64_t rows) {
    return ordered_dataset(
        f, arena_printf(f->arena, "--tokenizer-type NullTokenizer --vocab-size 1000 --seq-length %d %s", ROW, flags),
        rows);
}

static void every_pass_holds_every_document_once(void **state) {
    DataFixture *f = *state;
    for (size_t i = 0; i < COUNT(cases); i++) {
        const int64_t tokens = write_documents(f, "a.jsonl", &cases[i]);
        Dataset *dataset = open_packed(f, "--data-path @/a.jsonl", 3 * DOCUMENTS);
        assert_true(dataset_is_sft(dataset));
        assert_int_equal(dataset_epoch_rows(dataset, PART_VALIDATION), 0);
        assert_int_equal(dataset_epoch_tokens(dataset, PART_TRAIN), tokens);
        const int64_t rows = dataset_epoch_rows(dataset, PART_TRAIN);
        if ((double)tokens < cases[i].least_filled * (double)rows * ROW) {
            fail_msg("%s: %lld tokens take %lld rows", cases[i].why, (long long)tokens, (long long)rows);
        }
        int seen[DOCUMENTS] = {0};
        for (int pass = 0; pass < 3; pass++) {
            for (int64_t r = 0; r < rows; r++)
                check_row(&cases[i], read_row(f, dataset, PART_TRAIN, pass * rows + r), seen);
            for (int d = 0; d < DOCUMENTS; d++) assert_int_equal(seen[d], pass + 1);
        }
    }
}

static void blended_files_keep_their_passes_apart(void **state) {
    DataFixture *f = *state;
    write_text(f, "ids.jsonl", "{\"input_ids\":[1,2,3]}\n");
    Dataset *dataset = ordered_dataset(
        f,
        "--sft --vocab-size 128 --seq-length 512 --data-path @/ids.jsonl tests/data/megatron/data/small_text_document",
        100);
    const int64_t rows = dataset_epoch_rows(dataset, PART_TRAIN);
    int64_t tokens = 0;
    for (int64_t r = 0; r < 3 * rows; r++) {
        tokens += read_row(f, dataset, PART_TRAIN, r)->real_tokens;
        if ((r + 1) % rows == 0) assert_int_equal(tokens, (r + 1) / rows * (3 + 4480 / 2)); /* the size of the .bin */
    }
}

static bool same_row(DataFixture *f, Dataset *a, int64_t in_a, Dataset *b, int64_t in_b) {
    const Row *first = read_row(f, a, PART_TRAIN, in_a), *second = read_row(f, b, PART_TRAIN, in_b);
    return memcmp(first->input_ids, second->input_ids, ROW * sizeof(int32_t)) == 0;
}

static void the_order_depends_on_the_seed_and_the_pass_alone(void **state) {
    DataFixture *f = *state;
    write_documents(f, "a.jsonl", &cases[0]);
    Dataset *dataset = open_packed(f, "--data-path @/a.jsonl", 1000),
            *longer = open_packed(f, "--data-path @/a.jsonl", 9000);
    Dataset *reseeded = open_packed(f, "--data-path @/a.jsonl --seed 5", 1000);
    const int64_t rows = dataset_epoch_rows(dataset, PART_TRAIN);
    for (int64_t r = 0; r < rows; r++) {
        assert_false(same_row(f, dataset, r, dataset, r + rows)); /* also takes `dataset` to another pass */
        assert_true(same_row(f, dataset, r, longer, r));
        assert_false(same_row(f, dataset, r, reseeded, r));
    }
}

static void long_documents_are_refused_cut_or_dropped(void **state) {
    DataFixture *f = *state;
    write_text(f, "a.jsonl",
               "{\"prompt\":\"abc\",\"completion\":\"defg\"}\n\n{\"prompt\":\"abc\",\"completion\":\"defgh\"}\n");
    assert_refused(try_dataset(f, "--data-path @/a.jsonl"), &f->err, "a.jsonl:3: this document has 9 tokens");
    assert_non_null(strstr(f->err.message, "--long-documents"));
    assert_int_equal(
        dataset_epoch_tokens(ordered_dataset(f, "--data-path @/a.jsonl --long-documents cut", 0), PART_TRAIN), 16);
    assert_int_equal(
        dataset_epoch_tokens(ordered_dataset(f, "--data-path @/a.jsonl --long-documents drop", 0), PART_TRAIN), 8);
    assert_refused(try_dataset(f, "--data-path @/a.jsonl --long-documents drop --seq-length 4"), &f->err,
                   "none is left");
}

static void records_without_masks_are_learnt_whole_among_those_with(void **state) {
    DataFixture *f = *state;
    write_text(f, "a.jsonl", "{\"text\":\"ab\"}\n{\"input_ids\":[1,2,3],\"loss_mask\":[0,0,1]}\n{\"text\":\"c\"}\n");
    const Row *row = read_row(f, ordered_dataset(f, "--data-path @/a.jsonl", 0), PART_TRAIN, 0);
    assert_int_equal(row->real_tokens, 8);
    for (int t = 0; t < 8; t++) assert_int_equal(row->loss_mask[t], row->input_ids[t] == 2 || row->input_ids[t] >= 'a');
}

static void validation_is_held_back_only_on_request(void **state) {
    DataFixture *f = *state;
    write_documents(f, "a.jsonl", &cases[2]);
    Dataset *split = open_packed(f, "--data-path @/a.jsonl --split 90,10", 0);
    assert_int_equal(dataset_epoch_tokens(split, PART_TRAIN), 540 * 16);
    assert_int_equal(dataset_epoch_tokens(split, PART_VALIDATION), 60 * 16);
    Dataset *named = open_packed(f, "--data-path @/a.jsonl --valid-data-path @/a.jsonl", 0);
    for (DataPart part = PART_TRAIN; part <= PART_VALIDATION; part++)
        assert_int_equal(dataset_epoch_tokens(named, part), 600 * 16);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        DATA_TEST(every_pass_holds_every_document_once),
        DATA_TEST(blended_files_keep_their_passes_apart),
        DATA_TEST(the_order_depends_on_the_seed_and_the_pass_alone),
        DATA_TEST(long_documents_are_refused_cut_or_dropped),
        DATA_TEST(records_without_masks_are_learnt_whole_among_those_with),
        DATA_TEST(validation_is_held_back_only_on_request),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
