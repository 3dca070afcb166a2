/* Files that take long to make, and are kept between runs. When several processes want one, as the ranks of a run do,
 * one of them makes it while the others wait. */
#pragma once

#include "options/options.h"

/* --data-cache-path. Without that flag, the user's cache folder if the entry is `large`, and else NULL. */
const char *cache_directory(Arena *arena, const Options *options, bool large);

typedef struct CacheEntry {
    const char *directory;
    uint64_t key; /* covers all that the content depends on */
    const char *extension;
    void *context;
    /* Fills an empty file, which will be named `path`. */
    bool (*write)(void *context, FILE *file, const char *path, Error *err);
    /* Takes the content into use, unless it is not sound. */
    bool (*adopt)(void *context, Bytes content);
} CacheEntry;

typedef enum CacheOutcome {
    CACHE_FAILED,
    CACHE_UNWRITABLE, /* nothing was adopted, and the user has been warned */
    CACHE_FOUND,
    CACHE_MADE,
} CacheOutcome;

/* An entry that is missing or damaged is made anew. Its content stays mapped for as long as `arena` lives. */
CacheOutcome cache_fetch(Arena *arena, const CacheEntry *entry, Error *err);

const char *cache_path(Arena *arena, const CacheEntry *entry);
