#include "formats/zip.h"

#include <stdlib.h>
#include <string.h>
#include <zlib.h>

/* The records of PKWARE's APPNOTE. They are little-endian, as every machine that braid runs on is. */
enum {
    LOCAL_SIGNATURE = 0x04034b50,
    CENTRAL_SIGNATURE = 0x02014b50,
    END_SIGNATURE = 0x06054b50,
    END64_SIGNATURE = 0x06064b50,
    LOCATOR_SIGNATURE = 0x07064b50,
    ZIP64_TAG = 1,
    ZIP64_VERSION = 45,
    FIRST_DATE = 0x21, /* 1 January 1980 */
};

typedef struct __attribute__((packed)) Facts {
    uint16_t version, flags, method, time, date;
    uint32_t crc, packed_size, size;
    uint16_t name_length, extra_length;
} Facts;

typedef struct __attribute__((packed)) LocalHeader {
    uint32_t signature;
    Facts facts;
} LocalHeader;

typedef struct __attribute__((packed)) CentralHeader {
    uint32_t signature;
    uint16_t made_by;
    Facts facts;
    uint16_t comment_length, disk, internal_attributes;
    uint32_t external_attributes, offset;
} CentralHeader;

typedef struct __attribute__((packed)) End {
    uint32_t signature;
    uint16_t disk, first_disk, count_here, count;
    uint32_t size, offset;
    uint16_t comment_length;
} End;

typedef struct __attribute__((packed)) End64 {
    uint32_t signature;
    uint64_t rest;
    uint16_t made_by, version;
    uint32_t disk, first_disk;
    uint64_t count_here, count, size, offset;
} End64;

typedef struct __attribute__((packed)) Locator {
    uint32_t signature, disk;
    uint64_t offset;
    uint32_t disks;
} Locator;

/* Has those of its values whose 32-bit fields are all ones, in this order. */
typedef struct __attribute__((packed)) Extra64 {
    uint16_t tag, length;
    uint64_t size, packed_size, offset;
} Extra64;

static bool holds(Bytes bytes, uint64_t offset, uint64_t size) {
    return offset <= bytes.size && size <= bytes.size - offset;
}

static bool read_at(Bytes bytes, uint64_t offset, void *record, size_t size) {
    if (!holds(bytes, offset, size)) return false;
    memcpy(record, bytes.data + offset, size);
    return true;
}

static bool find_directory(Bytes archive, uint64_t *offset, uint64_t *count) {
    End end = {0};
    uint64_t place = archive.size - sizeof end;
    for (int comment = 0; comment <= UINT16_MAX && read_at(archive, place, &end, sizeof end); comment++, place--) {
        if (end.signature == END_SIGNATURE) break;
    }
    if (end.signature != END_SIGNATURE) return false;
    Locator locator;
    End64 wide = {.signature = END64_SIGNATURE, .count = end.count, .offset = end.offset};
    const bool located =
        read_at(archive, place - sizeof locator, &locator, sizeof locator) && locator.signature == LOCATOR_SIGNATURE;
    if (located && !read_at(archive, locator.offset, &wide, sizeof wide)) return false;
    *offset = wide.offset;
    *count = wide.count;
    return wide.signature == END64_SIGNATURE;
}

/* `values` are the size, the packed size and the offset. */
static void widen(Bytes extra, uint64_t values[3]) {
    uint16_t field[2]; /* its tag and length */
    for (uint64_t at = 0; read_at(extra, at, field, sizeof field); at += sizeof field + field[1]) {
        uint64_t next = at + sizeof field;
        for (int i = 0; i < 3 && field[0] == ZIP64_TAG; i++) {
            if (values[i] == UINT32_MAX && read_at(extra, next, &values[i], sizeof *values)) next += sizeof *values;
        }
    }
}

static bool damaged(Error *err) {
    return user_error(err, "this is not a ZIP archive, or it is cut short or damaged.");
}

/* Sizes come from the directory, since torch leaves zeros in the local header. */
static bool read_member(Arena *arena, Bytes archive, uint64_t *at, ZipMember *member, Error *err) {
    CentralHeader header;
    if (!read_at(archive, *at, &header, sizeof header) || header.signature != CENTRAL_SIGNATURE) return damaged(err);
    const uint64_t name = *at + sizeof header, extra = name + header.facts.name_length;
    if (!holds(archive, extra, header.facts.extra_length)) return damaged(err);
    *at = extra + header.facts.extra_length + header.comment_length;
    member->name = arena_strndup(arena, archive.data + name, header.facts.name_length);
    if (header.facts.method != 0) {
        return user_error(err,
                          "its member %s is compressed, which torch.save never does.\nUse the file as it was saved.",
                          member->name);
    }
    uint64_t values[3] = {header.facts.size, header.facts.packed_size, header.offset};
    widen((Bytes){archive.data + extra, header.facts.extra_length}, values);
    LocalHeader local;
    if (!read_at(archive, values[2], &local, sizeof local) || local.signature != LOCAL_SIGNATURE) return damaged(err);
    const uint64_t start = values[2] + sizeof local + local.facts.name_length + local.facts.extra_length;
    if (!holds(archive, start, values[0])) return damaged(err);
    member->data = (Bytes){archive.data + start, values[0]};
    return true;
}

static int compare_members(const void *a, const void *b) {
    return strcmp(((const ZipMember *)a)->name, ((const ZipMember *)b)->name);
}

bool zip_read(Arena *arena, Bytes archive, ZipMembers *members, Error *err) {
    uint64_t at, count;
    if (!find_directory(archive, &at, &count)) return damaged(err);
    *members = (ZipMembers){0};
    for (uint64_t i = 0; i < count; i++) {
        ZipMember member;
        if (!read_member(arena, archive, &at, &member, err)) return false;
        LIST_PUSH(arena, *members, member);
    }
    if (members->count > 1) qsort(members->items, (size_t)members->count, sizeof(ZipMember), compare_members);
    return true;
}

const ZipMember *zip_find(const ZipMembers *members, const char *name) {
    const ZipMember key = {.name = name};
    return members->count ? bsearch(&key, members->items, (size_t)members->count, sizeof key, compare_members) : NULL;
}

static uint64_t put(FILE *stream, const void *data, size_t size) {
    fwrite(data, 1, size, stream);
    return size;
}

/* A header, the name, and in ZIP64 the first `wide_values` values of `extra`. */
static uint64_t put_header(FILE *stream, Bytes header, const char *name, Extra64 extra, int wide_values) {
    extra.length = (uint16_t)(wide_values * sizeof(uint64_t));
    uint64_t size = put(stream, header.data, header.size);
    size += put(stream, name, strlen(name));
    return size + (wide_values > 0 ? put(stream, &extra, offsetof(Extra64, size) + extra.length) : 0);
}

static uint64_t put_end(FILE *stream, uint16_t count, uint64_t directory, uint64_t at, bool wide) {
    const uint64_t size = at - directory;
    if (wide) {
        const End64 end = {END64_SIGNATURE,     sizeof end - offsetof(End64, made_by),
                           ZIP64_VERSION,       ZIP64_VERSION,
                           .count_here = count, .count = count,
                           .size = size,        .offset = directory};
        const Locator locator = {LOCATOR_SIGNATURE, .offset = at, .disks = 1};
        at += put(stream, &end, sizeof end);
        at += put(stream, &locator, sizeof locator);
    }
    const End end = {END_SIGNATURE, .count_here = count, .count = count, .size = (uint32_t)size,
                     .offset = wide ? UINT32_MAX : (uint32_t)directory};
    return at + put(stream, &end, sizeof end);
}

int64_t zip_write(FILE *stream, const ZipMember *members, int count) {
    enum { MAX_MEMBERS = 8 };
    REQUIRE(count <= MAX_MEMBERS);
    uint64_t total = 0, at = 0;
    for (int i = 0; i < count; i++) total += members[i].data.size;
    const bool wide = total > INT32_MAX;

    CentralHeader headers[MAX_MEMBERS];
    Extra64 extras[MAX_MEMBERS];
    for (int i = 0; i < count; i++) {
        const Bytes data = members[i].data;
        const uint32_t size = wide ? UINT32_MAX : (uint32_t)data.size;
        const Facts facts = {.version = wide ? ZIP64_VERSION : 20,
                             .date = FIRST_DATE,
                             .crc = (uint32_t)crc32_z(0, (const Bytef *)data.data, data.size),
                             .packed_size = size,
                             .size = size,
                             .name_length = (uint16_t)strlen(members[i].name),
                             .extra_length = wide ? offsetof(Extra64, offset) : 0};
        extras[i] = (Extra64){ZIP64_TAG, .size = data.size, .packed_size = data.size, .offset = at};
        headers[i] =
            (CentralHeader){CENTRAL_SIGNATURE, facts.version, facts, .offset = wide ? UINT32_MAX : (uint32_t)at};
        headers[i].facts.extra_length = wide ? sizeof(Extra64) : 0;
        const LocalHeader local = {LOCAL_SIGNATURE, facts};
        at += put_header(stream, (Bytes){(const char *)&local, sizeof local}, members[i].name, extras[i], wide ? 2 : 0);
        at += put(stream, data.data, data.size);
    }
    const uint64_t directory = at;
    for (int i = 0; i < count; i++) {
        const Bytes header = {(const char *)&headers[i], sizeof headers[i]};
        at += put_header(stream, header, members[i].name, extras[i], wide ? 3 : 0);
    }
    return (int64_t)put_end(stream, (uint16_t)count, directory, at, wide);
}
