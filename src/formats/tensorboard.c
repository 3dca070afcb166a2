/* A file is TFRecords, each a protocol buffer:
 *     Event {1: double wall_time, 2: int64 step, 3: string file_version | 5: Summary {1: Value {1: tag, 2: float}}} */
#include "formats/tensorboard.h"

#include <string.h>
#include <time.h>
#include <unistd.h>

#define FILE_PREFIX "events.out.tfevents."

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

static uint64_t take_varint(const uint8_t **next, const uint8_t *end) {
    uint64_t value = 0;
    for (int shift = 0; *next < end && shift < 64; shift += 7) {
        const uint8_t byte = *(*next)++;
        value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80) break;
    }
    return value;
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

/* Reads what put_event wrote. Returns the record's bytes, or 0 if it is not whole. Only scalars have a `tag`. */
static size_t read_event(Bytes rest, int64_t *step, Bytes *tag) {
    enum { HEAD = 12, TAIL = 4, STEP_START = 10, AFTER_TAG = 5, SUMMARY_KEY = 5 << 3 | DELIMITED, NESTING = 3 };
    uint64_t length;
    uint32_t checksum;
    if (rest.size < HEAD + TAIL) return 0;
    memcpy(&length, rest.data, sizeof length);
    if (length <= STEP_START || length > MAX_MESSAGE || length > rest.size - HEAD - TAIL) return 0;
    const uint8_t *next = (const uint8_t *)rest.data + HEAD, *end = next + length;
    memcpy(&checksum, end, sizeof checksum);
    if (checksum != masked_checksum(next, length)) return 0;
    next += STEP_START;
    *step = (int64_t)take_varint(&next, end);
    *tag = (Bytes){"", 0};
    if (next < end && *next == SUMMARY_KEY) {
        for (int i = 0; i < 2 * NESTING; i++) take_varint(&next, end); /* a key and a length at each level */
        if (end - next > AFTER_TAG) *tag = (Bytes){(const char *)next, (size_t)(end - next - AFTER_TAG)};
    }
    return HEAD + length + TAIL;
}

static bool rewind_file(const char *path, int64_t last_step, const char *other_axis, Error *err) {
    Arena *arena = arena_new();
    Bytes file = {0}, tag;
    bool ok = file_map(arena, path, &file, err);
    const size_t ending = strlen(other_axis);
    size_t kept = 0;
    int64_t step;
    for (size_t size; ok && (size = read_event((Bytes){file.data + kept, file.size - kept}, &step, &tag));
         kept += size) {
        const bool follows = tag.size >= ending && memcmp(tag.data + tag.size - ending, other_axis, ending) == 0;
        if (!follows && step > last_step) break;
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

bool events_sync(EventFile *file, Error *err) {
    return stream_sync(file->stream, file->path, err);
}
