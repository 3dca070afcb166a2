/* A file is TFRecords, each a protocol buffer:
 *     Event {1: double wall_time, 2: int64 step, 3: string file_version | 5: Summary {1: Value {1: tag, 2: float}}} */
#include "formats/tensorboard.h"

#include <string.h>
#include <time.h>
#include <unistd.h>

enum { VARINT = 0, FIXED64 = 1, DELIMITED = 2, FIXED32 = 5 };
enum { MAX_TAG = 200, MAX_MESSAGE = 256 };

struct EventFile {
    FILE *stream;
    const char *path;
};

typedef struct Message {
    uint8_t bytes[MAX_MESSAGE];
    size_t size;
} Message;

static void put_varint(Message *message, uint64_t value) {
    for (; value >= 0x80; value >>= 7) message->bytes[message->size++] = (uint8_t)(value | 0x80);
    message->bytes[message->size++] = (uint8_t)value;
}

static void put_field(Message *message, unsigned number, unsigned wire_type, const void *data, size_t size) {
    put_varint(message, number << 3 | wire_type);
    if (wire_type == DELIMITED) put_varint(message, size);
    memcpy(message->bytes + message->size, data, size);
    message->size += size;
}

/* CRC-32C, rotated and offset as TFRecords have it. */
static uint32_t masked_checksum(const void *data, size_t size) {
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < size; i++) {
        crc ^= ((const uint8_t *)data)[i];
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1U ? 0x82f63b78U : 0);
    }
    crc = ~crc;
    return (crc >> 15 | crc << 17) + 0xa282ead8U;
}

static void put_checked(FILE *stream, const void *data, size_t size) {
    const uint32_t checksum = masked_checksum(data, size);
    fwrite(data, 1, size, stream);
    fwrite(&checksum, sizeof checksum, 1, stream);
}

static void put_event(EventFile *file, int64_t step, unsigned field, const void *content, size_t size) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    const double wall_time = (double)now.tv_sec + (double)now.tv_nsec / 1e9;
    Message event = {0};
    put_field(&event, 1, FIXED64, &wall_time, sizeof wall_time);
    put_varint(&event, 2U << 3 | VARINT);
    put_varint(&event, (uint64_t)step);
    put_field(&event, field, DELIMITED, content, size);
    const uint64_t length = event.size;
    put_checked(file->stream, &length, sizeof length);
    put_checked(file->stream, event.bytes, event.size);
}

static void close_stream(void *stream) {
    fclose(stream);
}

EventFile *events_open(Arena *arena, const char *directory, Error *err) {
    static const char version[] = "brain.Event:2";
    if (!directory_create(directory, err)) return NULL;
    EventFile *file = ARENA_NEW(arena, EventFile);
    /* Readers take a directory's files in the order of their names. */
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    file->path = arena_printf(arena, "%s/events.out.tfevents.%010lld.%09ld.braid.%d", directory, (long long)now.tv_sec,
                              now.tv_nsec, (int)getpid());
    file->stream = fopen(file->path, "we");
    if (!file->stream) {
        error_set_errno(err, "write", file->path);
        return NULL;
    }
    arena_defer(arena, close_stream, file->stream);
    put_event(file, 0, 3, version, strlen(version));
    return events_flush(file, err) ? file : NULL;
}

void events_add(EventFile *file, const char *tag, int64_t step, double value) {
    const float rounded = (float)value;
    Message scalar = {0}, summary = {0};
    put_field(&scalar, 1, DELIMITED, tag, strnlen(tag, MAX_TAG));
    put_field(&scalar, 2, FIXED32, &rounded, sizeof rounded);
    put_field(&summary, 1, DELIMITED, scalar.bytes, scalar.size);
    put_event(file, step, 5, summary.bytes, summary.size);
}

bool events_flush(EventFile *file, Error *err) {
    return (fflush(file->stream) == 0 && !ferror(file->stream)) || errno_error(err, "write", file->path);
}
