#include "base/arena.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/guard.h"

enum { BLOCK_BYTES = 64 * 1024, LINE_BYTES = 64, SMALL_ALIGNMENT = 16 };

typedef struct Block {
    struct Block *next;
} Block;

typedef struct Deferred {
    struct Deferred *next;
    void (*release)(void *);
    void *resource;
} Deferred;

struct Arena {
    Block *blocks;
    Deferred *deferred;
    char *free_start; /* the unused end of the newest shared block */
    size_t free_bytes;
};

static void *zeroed(size_t bytes) {
    void *memory = calloc(1, bytes);
    if (!memory) requirement_failed("the host is out of memory", __FILE__, __LINE__);
    return memory;
}

Arena *arena_new(void) {
    return zeroed(sizeof(Arena));
}

void arena_free(Arena *arena) {
    if (!arena) return;
    for (const Deferred *d = arena->deferred; d; d = d->next) d->release(d->resource);
    for (Block *block = arena->blocks; block;) {
        Block *next = block->next;
        free(block);
        block = next;
    }
    free(arena);
}

static size_t padding_for(const char *address, size_t alignment) {
    return (alignment - (uintptr_t)address % alignment) % alignment;
}

/* Returns the start of `bytes` fresh bytes, on a cache line. */
static char *add_block(Arena *arena, size_t bytes) {
    REQUIRE(bytes <= PTRDIFF_MAX); /* a negative count would wrap the sum below to a small block */
    Block *block = zeroed(sizeof(Block) + LINE_BYTES + bytes);
    block->next = arena->blocks;
    arena->blocks = block;
    char *start = (char *)(block + 1);
    const size_t padding = padding_for(start, LINE_BYTES);
    guard_memory(start + padding + bytes, LINE_BYTES - padding, true);
    return start + padding;
}

void *arena_alloc(Arena *arena, size_t bytes) {
    if (bytes > BLOCK_BYTES / 4) return add_block(arena, bytes);
    size_t padding = padding_for(arena->free_start, bytes >= LINE_BYTES ? LINE_BYTES : SMALL_ALIGNMENT);
    if (!arena->free_start || padding + bytes + GUARD_BYTES > arena->free_bytes) {
        arena->free_start = add_block(arena, BLOCK_BYTES);
        arena->free_bytes = BLOCK_BYTES;
        guard_memory(arena->free_start, BLOCK_BYTES, true);
        padding = 0;
    }
    char *start = arena->free_start + padding;
    guard_memory(start, bytes, false);
    arena->free_start = start + bytes + GUARD_BYTES;
    arena->free_bytes -= padding + bytes + GUARD_BYTES;
    return start;
}

void *arena_copy(Arena *arena, const void *source, size_t bytes) {
    void *copy = arena_alloc(arena, bytes);
    if (bytes > 0) memcpy(copy, source, bytes);
    return copy;
}

char *arena_strndup(Arena *arena, const char *text, size_t length) {
    char *copy = arena_alloc(arena, length + 1);
    if (length > 0) memcpy(copy, text, length);
    return copy;
}

char *arena_strdup(Arena *arena, const char *text) {
    return arena_strndup(arena, text, strlen(text));
}

char *arena_printf(Arena *arena, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const size_t bytes = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    char *text = arena_alloc(arena, bytes);
    va_start(arguments, format);
    vsnprintf(text, bytes, format, arguments);
    va_end(arguments);
    return text;
}

void arena_defer(Arena *arena, void (*release)(void *), void *resource) {
    Deferred *entry = ARENA_NEW(arena, Deferred);
    *entry = (Deferred){.next = arena->deferred, .release = release, .resource = resource};
    arena->deferred = entry;
}

static void free_arena(void *arena) {
    arena_free(arena);
}

void arena_own(Arena *arena, Arena *other) {
    arena_defer(arena, free_arena, other);
}

void *arena_grow(Arena *arena, void *items, int64_t count, int64_t *capacity, size_t item_bytes) {
    if (count < *capacity) return items;
    *capacity = max_i64(8, 2 * *capacity);
    void *larger = arena_alloc(arena, (size_t)*capacity * item_bytes);
    if (count > 0) memcpy(larger, items, (size_t)count * item_bytes);
    return larger;
}
