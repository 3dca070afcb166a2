/* The text of a file or a pipe, however it was saved: gzip and zstd are unpacked, UTF-16 and UTF-32 become UTF-8, a
 * byte-order mark is dropped, and every line ends in "\n". The file's name plays no part. */
#pragma once

#include "base/file.h"

typedef struct Stream Stream;

/* Open until `arena` is freed. A format that is known not to be text, such as Parquet, is refused by name. */
Stream *stream_open(Arena *arena, const char *path, Error *err);

/* The unread text: `size` bytes or more, unless the file ends first. Valid until the next peek.
 * An error's message lacks the place. */
bool stream_peek(Stream *stream, size_t size, Bytes *text, Error *err);

void stream_skip(Stream *stream, size_t size);
