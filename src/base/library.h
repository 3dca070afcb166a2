/* Large or optional libraries are opened at first use, so that one binary starts quickly on any machine. */
#pragma once

#include "base/error.h"

C_LINKAGE_BEGIN

typedef struct LibrarySymbol {
    const char *name;
    void *pointer; /* the address of the function pointer to fill */
} LibrarySymbol;

typedef struct Library {
    const char *const *files; /* to try in order; ends with NULL */
    const char *advice;       /* for the error: what it is needed for, and which package has it */
} Library;

/* Opens the first file that loads and fills every pointer. The library stays open until the process ends. */
bool library_load(const Library *library, const LibrarySymbol *symbols, size_t count, Error *err);

C_LINKAGE_END
