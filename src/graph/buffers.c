#include "graph/buffers.h"

#include <string.h>

#include "base/log.h"

static void release_store(void *resource) {
    BufferStore *store = resource;
    for (int64_t i = 0; i < store->list.count; i++) {
        if (store->list.items[i]->memory) store->device->release(store->device, store->list.items[i]->memory);
    }
}

BufferStore *buffers_new(Arena *arena, Device *device) {
    BufferStore *store = ARENA_NEW(arena, BufferStore);
    *store = (BufferStore){.arena = arena, .device = device};
    arena_defer(arena, release_store, store);
    return store;
}

Buffer *buffers_declare(BufferStore *store, const char *name, size_t bytes) {
    for (int64_t i = 0; i < store->list.count; i++) {
        Buffer *buffer = store->list.items[i];
        if (buffer->bytes == bytes && strcmp(buffer->name, name) == 0) return buffer;
    }
    Buffer *buffer = ARENA_NEW(store->arena, Buffer);
    *buffer = (Buffer){.name = arena_strdup(store->arena, name), .bytes = bytes};
    LIST_PUSH(store->arena, store->list, buffer);
    return buffer;
}

bool buffer_allocate(BufferStore *store, Buffer *buffer, Error *err) {
    if (buffer->memory) return true;
    Device *device = store->device;
    buffer->memory = buffer->bytes <= device->memory_bytes ? device->allocate(device, buffer->bytes) : NULL;
    if (!buffer->memory) {
        return user_error(err, "%s has no room for %s, which takes %s.", device->description, buffer->name,
                          human_bytes((double)buffer->bytes).text);
    }
    if (buffer->restart) device->upload(device, buffer->memory, buffer->restart, buffer->bytes);
    if (!buffer->fill) return true;
    Arena *arena = arena_new();
    void *host = arena_alloc(arena, buffer->bytes);
    buffer->fill(buffer, host);
    device->upload(device, buffer->memory, host, buffer->bytes);
    arena_free(arena);
    return true;
}

void buffers_release_caches(BufferStore *store) {
    for (int64_t i = 0; i < store->list.count; i++) {
        Buffer *buffer = store->list.items[i];
        if (!buffer->is_cache || !buffer->memory) continue;
        store->device->release(store->device, buffer->memory);
        buffer->memory = NULL;
    }
}

void buffers_collect_statistics(BufferStore *store) {
    for (int64_t i = 0; i < store->list.count; i++) {
        const Buffer *buffer = store->list.items[i];
        if (!buffer->statistic || !buffer->memory) continue;
        store->device->download(store->device, buffer->statistic, buffer->memory, buffer->bytes);
        if (buffer->restart) {
            store->device->upload(store->device, buffer->memory, buffer->restart, buffer->bytes);
        } else {
            store->device->clear(store->device, buffer->memory, buffer->bytes);
        }
    }
}

const void *buffers_statistic(const BufferStore *store, const char *name) {
    for (int64_t i = 0; i < store->list.count; i++) {
        if (strcmp(store->list.items[i]->name, name) == 0) return store->list.items[i]->statistic;
    }
    return NULL;
}
