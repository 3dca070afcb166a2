/* Host memory with one lifetime: everything taken from an arena is released together. Not thread-safe. */
#pragma once

#include "base/common.h"

C_LINKAGE_BEGIN

typedef struct Arena Arena;

Arena *arena_new(void);

/* Runs the deferred releases, last first, and frees all memory. Takes NULL. */
void arena_free(Arena *arena);

/* Zeroed, aligned to 64 bytes when 64 or more are asked for, never NULL: check a size that a file states first. */
void *arena_alloc(Arena *arena, size_t bytes);
#define ARENA_NEW(arena, Type) ((Type *)arena_alloc(arena, sizeof(Type)))
#define ARENA_ARRAY(arena, Type, count) ((Type *)arena_alloc(arena, sizeof(Type) * (size_t)(count)))

void *arena_copy(Arena *arena, const void *source, size_t bytes);
char *arena_strdup(Arena *arena, const char *text);
char *arena_strndup(Arena *arena, const char *text, size_t length);
char *arena_printf(Arena *arena, const char *format, ...) PRINTF_LIKE(2);

/* Makes the arena the owner of a resource: `release(resource)` is called when the arena is freed. */
void arena_defer(Arena *arena, void (*release)(void *), void *resource);

/* Makes `arena` the owner of another. */
void arena_own(Arena *arena, Arena *other);

/* A growing array. It starts zeroed; a push may move `items`. (An item's size is taken as that of an array of one,
 * since linters suspect the size of a pointer.) */
#define LIST(Type)                                                                                                     \
    struct {                                                                                                           \
        Type *items;                                                                                                   \
        int64_t count, capacity;                                                                                       \
    }
#define LIST_PUSH(arena, list, ...)                                                                                    \
    do {                                                                                                               \
        (list).items =                                                                                                 \
            arena_grow(arena, (list).items, (list).count, &(list).capacity, sizeof(__typeof__((list).items[0])[1]));   \
        (list).items[(list).count] = (__VA_ARGS__);                                                                    \
        (list).count++;                                                                                                \
    } while (0)

/* Returns `items`, or a larger copy if there is no room for one more. */
void *arena_grow(Arena *arena, void *items, int64_t count, int64_t *capacity, size_t item_bytes);

C_LINKAGE_END
