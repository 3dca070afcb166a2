/* Scratch memory that is used again and again, and grows to the largest need. */
#pragma once

#include <stdlib.h>

#include "base/common.h"

/* Starts zeroed. */
typedef struct Buffer {
    void *data;
    size_t capacity;
} Buffer;

/* Returns at least `bytes` bytes, which start with what the buffer held. */
static inline void *buffer_reserve(Buffer *buffer, size_t bytes) {
    if (!buffer->data || bytes > buffer->capacity) {
        buffer->capacity = bytes + bytes / 2 + 1;
        void *larger = realloc(buffer->data, buffer->capacity);
        if (!larger) requirement_failed("the host is out of memory", __FILE__, __LINE__);
        buffer->data = larger;
    }
    return buffer->data;
}

static inline void buffer_release(Buffer *buffer) {
    free(buffer->data);
    *buffer = (Buffer){0};
}
