/* The text of a file or a pipe, however it was saved: gzip and zstd are unpacked, UTF-16 and UTF-32 become UTF-8, a
 * byte-order mark is dropped, and every line ends in "\n". The file's name plays no part. */
#pragma once

#include "base/file.h"

typedef struct Stream Stream;

/* The most text that can be unread at once, which bounds a record, a line, and a word of a text file. */
enum { MAX_UNREAD_BYTES = 512 << 20 };

/* Open until `arena` is freed. A format that is known not to be text, such as Parquet, is refused by name. */
Stream *stream_open(Arena *arena, const char *path, Error *err);

/* The unread text: `size` bytes or more, unless the file ends first. Valid until the next peek.
 * An error's message lacks the place. */
bool stream_peek(Stream *stream, size_t size, Bytes *text, Error *err);

void stream_skip(Stream *stream, size_t size);

/* Refuses the short text that git leaves in the place of a large file. An error's message lacks the place. */
bool check_not_lfs_pointer(Bytes start, Error *err);
