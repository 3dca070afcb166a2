/* checksums.json: the size and the CRC-32 (zlib's) of every other file under a directory.
 * A file's CRC is the exclusive or of one term for each piece of it, however it is cut. So the ranks that write or read
 * a file together each work on their own bytes alone, and every layout gets the same number. */
#pragma once

#include "comm/exchange.h"

#define CHECKSUMS_FILE "checksums.json"

/* Of some pieces of a file. It starts as zeros. */
typedef struct Checksum {
    int64_t bytes;
    uint32_t crc;
} Checksum;

void checksum_add(Checksum *sum, Bytes piece, int64_t offset, int64_t file_bytes);

/* Gives every rank the sum of all ranks' pieces. */
void checksum_merge(Group *group, Checksum *sum);

typedef struct KnownChecksum {
    const char *path;
    Checksum sum;
} KnownChecksum;

/* Writes the directory's list. It reads only the files that are not `known`. */
bool checksums_write(const char *directory, const KnownChecksum *known, int64_t count, Error *err);

/* Each is called by all ranks, which share the reading, and passes a directory that has no list. Damage is an
 * ERROR_USER that names the file; an ERROR_SYSTEM means that the files could not be judged.
 * The second is for taking only the model. It passes over the optimiser's files, and only warns of what has been
 * edited: a text file, or tensors that another program has written anew. */
bool checksums_verify(Group *all, const char *directory, Error *err);
bool checksums_verify_model(Group *all, const char *directory, Error *err);
