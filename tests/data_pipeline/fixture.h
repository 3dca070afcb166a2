/* Data files in a temporary folder, and datasets opened from a line of flags. */
#pragma once

#include "data/dataset.h"
#include "support/check.h"

typedef struct DataFixture {
    Arena *arena;
    const char *directory; /* "@" in flags stands for it */
    Options *options;      /* of what was opened last */
    Error err;
} DataFixture;

/* A cmocka test whose state is a DataFixture. */
#define DATA_TEST(function) cmocka_unit_test_setup_teardown(function, data_fixture_start, data_fixture_end)
int data_fixture_start(void **state);
int data_fixture_end(void **state);

/* Creates the file's folders too, and returns its path. */
const char *write_bytes(DataFixture *f, const char *name, Bytes bytes);
const char *write_text(DataFixture *f, const char *name, const char *text);

/* NULL on failure, with `f->err` set. */
Dataset *try_dataset(DataFixture *f, const char *flags);
RecordReader *try_records(DataFixture *f, const char *flags, bool prompts);

/* Opens a dataset that must open, and orders `rows` for training (0: one pass). */
Dataset *ordered_dataset(DataFixture *f, const char *flags, int64_t rows);
const Row *read_row(DataFixture *f, Dataset *dataset, DataPart part, int64_t index);

/* All records as text, such as "-5 9 2|7 8|": ids that a mask leaves unlearnt have a minus. NULL on failure. */
const char *try_listing(DataFixture *f, const char *flags, bool prompts);
