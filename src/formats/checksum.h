/* The checksums by which git and the hub name a file's content, through libcrypto, which is opened at first use. */
#pragma once

#include "base/file.h"

/* Whether `name` has the form of one: 64 hexadecimal digits for SHA-256, or 40 for the SHA-1 of a git blob. */
bool is_checksum(const char *name);

/* The file's checksum of the same kind as `like`. NULL after an error. */
const char *file_checksum(Arena *arena, const char *path, const char *like, Error *err);
