/* A file is TFRecords, each a protocol buffer:
 *     Event {1: double wall_time, 2: int64 step, 3: string file_version | 5: Summary {1: Value {1: tag, 2: float}}} */
#include "formats/tensorboard.h"

#include <string.h>
#include <time.h>
#include <unistd.h>

#include "formats/protobuf.h"

#define FILE_PREFIX "events.out.tfevents."

/* The numbers of the fields, by message. */
enum { EVENT_TIME = 1, EVENT_STEP = 2, EVENT_VERSION = 3, EVENT_SUMMARY = 5 };
enum { SUMMARY_VALUE = 1 };
enum { VALUE_TAG = 1, VALUE_FLOAT = 2 };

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

static void put_field(Message *message, unsigned number, WireType wire_type, const void *data, size_t size) {
    put_varint(message, number << 3 | wire_type);
    if (wire_type == WIRE_BYTES) put_varint(message, size);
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
    put_field(&event, EVENT_TIME, WIRE_FIXED64, &wall_time, sizeof wall_time);
    put_varint(&event, EVENT_STEP << 3 | WIRE_VARINT);
    put_varint(&event, (uint64_t)step);
    put_field(&event, field, WIRE_BYTES, content, size);
    const uint64_t length = event.size;
    put_checked(file->stream, &length, sizeof length);
    put_checked(file->stream, event.bytes, event.size);
}

/* Takes what put_event wrote: a length and a message, each with a checksum. False if the record is not whole. */
static bool take_event(Bytes *rest, Bytes *event) {
    uint64_t length;
    uint32_t checksum;
    const size_t head = sizeof length + sizeof checksum;
    if (rest->size < head + sizeof checksum) return false;
    memcpy(&length, rest->data, sizeof length);
    if (length == 0 || length > rest->size - head - sizeof checksum) return false;
    *event = bytes_between(*rest, head, head + length);
    memcpy(&checksum, event->data + length, sizeof checksum);
    *rest = bytes_between(*rest, head + length + sizeof checksum, rest->size);
    return checksum == masked_checksum(event->data, length);
}

static bool is_later(Bytes event, int64_t last_step, Bytes other_axis) {
    const Bytes value = protobuf_find(protobuf_find(event, EVENT_SUMMARY).bytes, SUMMARY_VALUE).bytes;
    const Bytes tag = protobuf_find(value, VALUE_TAG).bytes;
    const bool follows = tag.size >= other_axis.size &&
                         bytes_equal(bytes_between(tag, tag.size - other_axis.size, tag.size), other_axis);
    return !follows && (int64_t)protobuf_find(event, EVENT_STEP).value > last_step;
}

static bool rewind_file(const char *path, int64_t last_step, const char *other_axis, Error *err) {
    Arena *arena = arena_new();
    Bytes file = {0};
    bool ok = file_map(arena, path, &file, err);
    size_t kept = 0;
    for (Bytes rest = file, event; take_event(&rest, &event) && !is_later(event, last_step, bytes_of(other_axis));) {
        kept = file.size - rest.size;
    }
    arena_free(arena);
    if (ok && kept < file.size) ok = truncate(path, (off_t)kept) == 0 || errno_error(err, "write", path);
    return ok;
}

bool events_rewind(const char *directory, const char *owner, int64_t step, const char *other_axis, Error *err) {
    Arena *arena = arena_new();
    StringList names = {0};
    bool ok = !path_is_directory(directory) || directory_list(arena, directory, &names, err);
    const char *ending = arena_printf(arena, ".%s", owner);
    for (int64_t i = 0; ok && i < names.count; i++) {
        const char *name = names.items[i];
        if (text_starts_with(name, FILE_PREFIX) && strstr(name, ".braid.") && text_ends_with(name, ending))
            ok = rewind_file(path_join(arena, directory, name), step, other_axis, err);
    }
    arena_free(arena);
    return ok;
}

EventFile *events_open(Arena *arena, const char *directory, const char *owner, Error *err) {
    static const char version[] = "brain.Event:2";
    if (!directory_create(directory, err)) return NULL;
    EventFile *file = ARENA_NEW(arena, EventFile);
    /* Readers take a directory's files in the order of their names. */
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    file->path = arena_printf(arena, "%s/" FILE_PREFIX "%010lld.%09ld.braid.%d.%s", directory, (long long)now.tv_sec,
                              now.tv_nsec, (int)getpid(), owner);
    file->stream = file_owned(arena, fopen(file->path, "we"));
    if (!file->stream) {
        error_set_errno(err, "write", file->path);
        return NULL;
    }
    put_event(file, 0, EVENT_VERSION, version, strlen(version));
    return events_flush(file, err) ? file : NULL;
}

void events_add(EventFile *file, const char *tag, int64_t step, double value) {
    const float rounded = (float)value;
    Message scalar = {0}, summary = {0};
    put_field(&scalar, VALUE_TAG, WIRE_BYTES, tag, strnlen(tag, MAX_TAG));
    put_field(&scalar, VALUE_FLOAT, WIRE_FIXED32, &rounded, sizeof rounded);
    put_field(&summary, SUMMARY_VALUE, WIRE_BYTES, scalar.bytes, scalar.size);
    put_event(file, step, EVENT_SUMMARY, summary.bytes, summary.size);
}

bool events_flush(EventFile *file, Error *err) {
    return (fflush(file->stream) == 0 && !ferror(file->stream)) || errno_error(err, "write", file->path);
}

bool events_sync(EventFile *file, Error *err) {
    return events_flush(file, err) && stream_sync(file->stream, file->path, err);
}
