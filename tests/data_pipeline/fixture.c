#include "data_pipeline/fixture.h"

#include <stdlib.h>

#include "options/table.h"

int data_fixture_start(void **state) {
    Arena *arena = arena_new();
    DataFixture *f = *state = ARENA_NEW(arena, DataFixture);
    *f = (DataFixture){.arena = arena, .directory = temporary_directory(arena)};
    return setenv("XDG_CACHE_HOME", path_join(arena, f->directory, ".cache"), true);
}

int data_fixture_end(void **state) {
    const DataFixture *f = *state;
    arena_free(f->arena);
    return 0;
}

const char *write_bytes(DataFixture *f, const char *name, Bytes bytes) {
    const char *path = path_join(f->arena, f->directory, name);
    make_file(f->arena, path, bytes);
    return path;
}

const char *write_text(DataFixture *f, const char *name, const char *text) {
    return write_bytes(f, name, bytes_of(text));
}

static Vocabulary parse_flags(DataFixture *f, const char *flags) {
    const StringList words = words_of(f->arena, flags);
    for (int64_t i = 0; i < words.count; i++) {
        if (words.items[i][0] == '@') words.items[i] = arena_printf(f->arena, "%s%s", f->directory, words.items[i] + 1);
    }
    f->options = options_new(f->arena);
    assert_ok(options_parse(f->options, COMMAND_TRAIN, (int)words.count, words.items, &f->err), &f->err);
    options_derive_int(f->options, "seq-length", 8);
    const int64_t size = options_int(f->options, "vocab-size");
    Tokenizer *tokenizer;
    assert_ok(tokenizer_choose(f->arena, f->options, NULL, size, &tokenizer, &f->err), &f->err);
    return (Vocabulary){tokenizer, size > 0 ? size : tokenizer_size(tokenizer)};
}

Dataset *try_dataset(DataFixture *f, const char *flags) {
    const Vocabulary vocabulary = parse_flags(f, flags);
    return dataset_open(f->arena, f->options, vocabulary, &f->err);
}

RecordReader *try_records(DataFixture *f, const char *flags, bool prompts) {
    const Vocabulary vocabulary = parse_flags(f, flags);
    return records_open(f->arena, f->options, vocabulary, prompts, &f->err);
}

Dataset *ordered_dataset(DataFixture *f, const char *flags, int64_t rows) {
    Dataset *dataset = try_dataset(f, flags);
    assert_ok(dataset, &f->err);
    if (rows == 0) rows = dataset_epoch_rows(dataset, PART_TRAIN);
    assert_ok(dataset_order(dataset, PART_TRAIN, rows, &f->err), &f->err);
    return dataset;
}

const Row *read_row(DataFixture *f, Dataset *dataset, DataPart part, int64_t index) {
    Row *row = row_new(f->arena, (int32_t)options_int(f->options, "seq-length"));
    assert_ok(dataset_row(dataset, part, index, row, &f->err), &f->err);
    return row;
}

const char *try_listing(DataFixture *f, const char *flags, bool prompts) {
    RecordReader *reader = try_records(f, flags, prompts);
    const char *text = "";
    const Record *record;
    while (reader && records_next(reader, &record, &f->err)) {
        if (!record) return text;
        for (int64_t i = 0; i < record->length; i++) {
            const char *sign = record->loss_mask && !record->loss_mask[i] ? "-" : "";
            text = arena_printf(f->arena, "%s%s%s%d", text, i ? " " : "", sign, record->ids[i]);
        }
        text = arena_printf(f->arena, "%s|", text);
    }
    return NULL;
}
