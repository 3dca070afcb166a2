/* What a list of paths, such as --data-path, names on disk. */
#pragma once

#include "options/options.h"

/* A file of text or of records, or the prefix of a .bin and an .idx. */
typedef struct DataFile {
    const char *path;
    bool indexed;
} DataFile;

typedef LIST(DataFile) DataFiles;

/* Files that share a weight. A list without weights is one group, of weight 0. */
typedef struct FileGroup {
    double weight;
    DataFiles files;
} FileGroup;

typedef LIST(FileGroup) FileGroups;

/* Appends what `path` names. A folder gives its files, recursively and sorted, but for the hidden ones. */
bool paths_expand(Arena *arena, const char *path, DataFiles *files, Error *err);

/* Reads "PATH PATH ..." or "WEIGHT PATH WEIGHT PATH ...". */
bool paths_parse(Arena *arena, StringList words, FileGroups *groups, Error *err);

/* The words of --data-path or of the file --data-args-path; none if neither is given. */
bool paths_from_options(Arena *arena, const Options *options, StringList *words, Error *err);
