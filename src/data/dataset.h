/* The rows of a run. Row i is a function of the options, the files and i, so a count is all that resuming needs. */
#pragma once

#include "data/records.h"

typedef struct Dataset Dataset;
typedef enum DataPart { PART_TRAIN, PART_VALIDATION, PART_TEST } DataPart;

/* Finds, checks and tokenises the files that the options name, or makes --mock-data. Rows have --seq-length tokens.
 * Lives as long as `arena`. */
Dataset *dataset_open(Arena *arena, const Options *options, Vocabulary vocabulary, Error *err);

/* Whether whole documents are packed: --sft was given, or the records imply it. */
bool dataset_is_sft(const Dataset *dataset);

/* Whether some record has routes to replay. */
bool dataset_has_routes(const Dataset *dataset);

/* The rows and the tokens in one pass over a part. 0: there is no such part. */
int64_t dataset_epoch_rows(const Dataset *dataset, DataPart part);
int64_t dataset_epoch_tokens(const Dataset *dataset, DataPart part);

/* Changes when the tokens, masks or routes do, and not when the files merely move. */
uint64_t dataset_fingerprint(const Dataset *dataset);

/* Fixes the order of a part, which depends on how many rows the run will take from it. Call it once, before rows.
 * The second gives the order that Megatron makes for `asked` rows, a count that need not be whole steps. */
bool dataset_order(Dataset *dataset, DataPart part, int64_t rows, Error *err);
bool dataset_order_as_asked(Dataset *dataset, DataPart part, int64_t asked, int64_t rows, Error *err);

/* Fills a row made by row_new with --seq-length. */
bool dataset_row(Dataset *dataset, DataPart part, int64_t index, Row *row, Error *err);
