/* All the records of some data, parsed, for a caller that takes them in any order. */
#pragma once

#include "base/json.h"

typedef struct JsonRecord {
    Json *json;        /* an object */
    const char *place; /* "file:line", for messages */
} JsonRecord;

typedef LIST(JsonRecord) JsonRecords;

/* Appends the records of a file of JSON Lines, a JSON array or Parquet, or of a folder of such files. They may be
 * packed and encoded as stream.h allows, and live as long as `arena`. */
bool json_records_read(Arena *arena, const char *path, JsonRecords *records, Error *err);
