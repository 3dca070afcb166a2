/* The records of a file, each as JSON text: its lines, the items of the one array that it holds, or Parquet's rows. */
#pragma once

#include "base/stream.h"

typedef struct JsonItems JsonItems;

/* Whether it is a regular file that starts as Parquet does. */
bool file_is_parquet(const char *path);

/* Each lives as long as `arena`. */
JsonItems *json_items_of_stream(Arena *arena, Stream *stream);
JsonItems *json_items_of_parquet(Arena *arena, const char *path, Error *err);

/* Sets `*text`, which is valid until the next call and has no data at the end. `*line` is where the item starts or the
 * error lies, from 1; in Parquet it is the row. An error's message lacks the place. */
bool json_items_next(JsonItems *items, Bytes *text, int64_t *line, Error *err);

/* Parses an item, which must be an object. The caller releases it. */
struct json_object *json_item_parse(Bytes text, Error *err);
