/* Paths, whole files, and outputs that appear complete or not at all. */
#pragma once

#include <stdio.h>

#include "base/bytes.h"
#include "base/error.h"
#include "base/words.h"

char *path_join(Arena *arena, const char *directory, const char *name);
char *path_parent(Arena *arena, const char *path);

/* The absolute path without links, or a copy of `path` if nothing is there. */
char *path_real(Arena *arena, const char *path);

/* In either case of letters. */
bool path_has_extension(const char *path, const char *extension);

bool path_exists(const char *path);
bool path_is_directory(const char *path);

/* Maps a regular file, read-only, for as long as `arena` lives. */
bool file_map(Arena *arena, const char *path, Bytes *bytes, Error *err);

/* The same for the first `size` bytes of an open file. False, with errno set, if it fails. */
bool descriptor_map(Arena *arena, int descriptor, size_t size, Bytes *bytes);

/* Has `arena` close the stream, unless that is NULL, and returns it. */
FILE *file_owned(Arena *arena, FILE *stream);

/* Creates the file and locks it, if its file system can, until the result is closed or the process ends. Logs the note
 * if it must wait for another process. -1, with errno set, if the file cannot be opened. */
int file_lock(const char *path, const char *waiting_note);

/* The names in a directory, without "." and "..", in byte order. */
bool directory_list(Arena *arena, const char *path, StringList *names, Error *err);

/* Creates the directory and its missing parents. */
bool directory_create(const char *path, Error *err);

/* Puts the directory's names on the disk. */
bool directory_sync(const char *path, Error *err);

/* Puts what has been written to a stream on the disk. A pipe or a terminal is only flushed. */
bool stream_sync(FILE *stream, const char *path, Error *err);

/* Refuses a path that is a file, or a directory with anything in it. */
bool directory_check_unused(const char *path, Error *err);

/* Removes a file, or a directory and all in it, following no link. A missing path is no error. */
bool path_remove(const char *path, Error *err);

/* A file being written under a temporary name. */
typedef struct Output {
    FILE *stream; /* a failed write is reported by output_commit */
    const char *path, *temporary_path;
} Output;

/* Unless it is committed before `arena` is freed, the output leaves no trace. */
Output *output_open(Arena *arena, const char *path, Error *err);

/* Flushes the file to disk and gives it its name. */
bool output_commit(Output *output, Error *err);

/* Writes a whole file through an Output. */
bool file_write(const char *path, const void *data, size_t size, Error *err);

/* A directory being filled under a temporary name. It leaves no trace unless committed before `arena` is freed. */
typedef struct OutputDirectory {
    const char *path, *temporary_path;
    const char *replaced_path; /* where what was at `path` waits to be removed */
} OutputDirectory;

OutputDirectory *output_directory_open(Arena *arena, const char *path, Error *err);

/* Gives the directory its name, on the disk, in place of whatever had it. Its files must have been synced. */
bool output_directory_commit(OutputDirectory *output, Error *err);
