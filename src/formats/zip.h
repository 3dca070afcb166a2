/* ZIP archives whose members are stored as they are, which is how torch writes them. ZIP64 is read and written. */
#pragma once

#include "base/file.h"

typedef struct ZipMember {
    const char *name;
    Bytes data;
} ZipMember;

typedef LIST(ZipMember) ZipMembers;

/* The members, sorted by name. They point into `archive`, and their checksums are not compared. */
bool zip_read(Arena *arena, Bytes archive, ZipMembers *members, Error *err);
const ZipMember *zip_find(const ZipMembers *members, const char *name);

/* Writes a whole archive at the stream's position, and returns its size. The stream keeps any error. */
int64_t zip_write(FILE *stream, const ZipMember *members, int count);
