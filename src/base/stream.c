#include "base/stream.h"

#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>
#include <zstd.h>

enum { BLOCK_BYTES = 1 << 16, MARK_BYTES = 8, ZSTD_LARGEST_WINDOW_LOG = 31 };

/* A stage's output, of which [start, end) is unread. */
typedef struct Buffer {
    char *data;
    size_t start, end, capacity;
    bool finished; /* no more will be added */
} Buffer;

typedef enum Packing { PACKING_NONE, PACKING_GZIP, PACKING_ZSTD } Packing;

struct Stream {
    int descriptor;
    Buffer raw, unpacked, text;
    Packing packing;
    z_stream gzip;
    ZSTD_DStream *zstd;
    bool inside_frame;    /* a file may hold many frames, but must not end within one */
    const char *encoding; /* NULL: UTF-8 */
    iconv_t converter;
    bool after_return;
};

/* How a kind of file starts. */
typedef struct Mark {
    const char *bytes;
    size_t size;
    const char *name;
} Mark;

static const Mark foreign_formats[] = {
    {"PAR1\x15", 5, "Parquet"}, {"ARROW1", 6, "Arrow"},          {"\xff\xff\xff\xff", 4, "Arrow"},
    {"PK\x03\x04", 4, "zip"},   {"\xfd\x37zXZ", 5, "xz"},        {"BZh91AY", 7, "bzip2"},
    {"%PDF-", 5, "PDF"},        {"\x89PNG", 4, "PNG"},           {"\xff\xd8\xff", 3, "JPEG"},
    {"\x93NUMPY", 6, "NumPy"},  {"MMIDIDX", 7, "Megatron .idx"},
};

static const Mark byte_order_marks[] = {
    {"\xef\xbb\xbf", 3, NULL},   {"\xff\xfe\0\0", 4, "UTF-32LE"}, {"\0\0\xfe\xff", 4, "UTF-32BE"},
    {"\xff\xfe", 2, "UTF-16LE"}, {"\xfe\xff", 2, "UTF-16BE"},
};

static size_t unread(const Buffer *buffer) {
    return buffer->end - buffer->start;
}

static bool starts_with(const Buffer *buffer, const char *bytes, size_t size) {
    return unread(buffer) >= size && memcmp(buffer->data + buffer->start, bytes, size) == 0;
}

static const Mark *find_mark(const Buffer *buffer, const Mark *marks, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (starts_with(buffer, marks[i].bytes, marks[i].size)) return &marks[i];
    }
    return NULL;
}

/* Makes room for BLOCK_BYTES more. */
static bool reserve(Buffer *buffer, Error *err) {
    if (buffer->capacity - buffer->end >= BLOCK_BYTES) return true;
    if (buffer->start > 0) memmove(buffer->data, buffer->data + buffer->start, unread(buffer));
    buffer->end -= buffer->start;
    buffer->start = 0;
    const size_t capacity = buffer->end + buffer->end / 2 + BLOCK_BYTES;
    if (capacity <= buffer->capacity) return true;
    char *data = realloc(buffer->data, capacity);
    if (!data) return system_error(err, "a line of over %zu bytes does not fit in memory.", buffer->end);
    buffer->data = data;
    buffer->capacity = capacity;
    return true;
}

static void move_block(Buffer *to, Buffer *from) {
    const size_t size = (size_t)min_i64((int64_t)unread(from), BLOCK_BYTES);
    memcpy(to->data + to->end, from->data + from->start, size);
    to->end += size;
    from->start += size;
}

/* Reads until there are MARK_BYTES unread, or the file ends. */
static bool fill_raw(Stream *stream, Error *err) {
    Buffer *raw = &stream->raw;
    while (unread(raw) < MARK_BYTES && !raw->finished) {
        if (!reserve(raw, err)) return false;
        const ssize_t size = read(stream->descriptor, raw->data + raw->end, BLOCK_BYTES);
        if (size < 0 && errno == EINTR) continue;
        if (size < 0) return errno_error(err, "read", "the file");
        raw->end += (size_t)size;
        raw->finished = size == 0;
    }
    return true;
}

static bool damaged(const char *cause, Error *err) {
    return user_error(err, "the compressed data is damaged: %s.\nCopy or compress the file again.", cause);
}

static bool unpack_gzip(Stream *stream, Error *err) {
    Buffer *in = &stream->raw, *out = &stream->unpacked;
    z_stream *z = &stream->gzip;
    if (!stream->inside_frame && starts_with(in, "\0", 1)) { /* gzip allows padding after a frame */
        in->start++;
        return true;
    }
    z->next_in = (Bytef *)in->data + in->start;
    z->avail_in = (uInt)unread(in);
    z->next_out = (Bytef *)out->data + out->end;
    z->avail_out = BLOCK_BYTES;
    const int status = inflate(z, Z_NO_FLUSH);
    in->start = in->end - z->avail_in;
    out->end += BLOCK_BYTES - z->avail_out;
    stream->inside_frame = status != Z_STREAM_END;
    if (status == Z_STREAM_END) inflateReset(z);
    return status >= 0 || status == Z_BUF_ERROR || damaged(z->msg ? z->msg : zError(status), err);
}

static bool unpack_zstd(Stream *stream, Error *err) {
    ZSTD_inBuffer in = {stream->raw.data + stream->raw.start, unread(&stream->raw), 0};
    ZSTD_outBuffer out = {stream->unpacked.data + stream->unpacked.end, BLOCK_BYTES, 0};
    const size_t status = ZSTD_decompressStream(stream->zstd, &out, &in);
    stream->raw.start += in.pos;
    stream->unpacked.end += out.pos;
    stream->inside_frame = status != 0;
    return !ZSTD_isError(status) || damaged(ZSTD_getErrorName(status), err);
}

/* Unpacks until there are MARK_BYTES unread, or the file ends. */
static bool fill_unpacked(Stream *stream, Error *err) {
    Buffer *in = &stream->raw, *out = &stream->unpacked;
    while (unread(out) < MARK_BYTES && !out->finished) {
        if (!fill_raw(stream, err) || !reserve(out, err)) return false;
        const size_t had_in = unread(in), had_out = unread(out);
        out->finished = had_in == 0 && !stream->inside_frame;
        if (out->finished) break;
        if (stream->packing == PACKING_NONE) move_block(out, in);
        if (stream->packing == PACKING_GZIP && !unpack_gzip(stream, err)) return false;
        if (stream->packing == PACKING_ZSTD && !unpack_zstd(stream, err)) return false;
        if (unread(in) == had_in && unread(out) == had_out) return damaged("it is cut short", err);
    }
    return true;
}

static bool convert_block(Stream *stream, Error *err) {
    Buffer *in = &stream->unpacked, *out = &stream->text;
    char *source = in->data + in->start, *target = out->data + out->end;
    size_t source_left = unread(in), room = BLOCK_BYTES;
    iconv(stream->converter, &source, &source_left, &target, &room);
    if (source_left == unread(in)) {
        return user_error(err, "the file starts as %s, but does not go on so.\nSave it as UTF-8.", stream->encoding);
    }
    in->start = in->end - source_left;
    out->end += BLOCK_BYTES - room;
    return true;
}

/* Turns "\r\n" and "\r" into "\n" in the text after `from`. */
static void unify_line_ends(Stream *stream, size_t from) {
    Buffer *text = &stream->text;
    if (!stream->after_return && !memchr(text->data + from, '\r', text->end - from)) return;
    size_t kept = from;
    for (size_t i = from; i < text->end; i++) {
        const char c = text->data[i];
        if (c != '\n' || !stream->after_return) text->data[kept++] = (char)(c == '\r' ? '\n' : c);
        stream->after_return = c == '\r';
    }
    text->end = kept;
}

bool stream_peek(Stream *stream, size_t size, Bytes *text, Error *err) {
    Buffer *out = &stream->text;
    while (unread(out) < size && !out->finished) {
        if (unread(out) > MAX_UNREAD_BYTES) {
            return user_error(err,
                              "this record, line or word is longer than the limit of %d MiB.\nSplit it into several.",
                              MAX_UNREAD_BYTES >> 20);
        }
        if (!fill_unpacked(stream, err) || !reserve(out, err)) return false;
        out->finished = unread(&stream->unpacked) == 0;
        if (out->finished) break;
        const size_t from = out->end;
        if (!stream->encoding) move_block(out, &stream->unpacked);
        if (stream->encoding && !convert_block(stream, err)) return false;
        unify_line_ends(stream, from);
    }
    *text = (Bytes){out->data + out->start, unread(out)};
    return true;
}

void stream_skip(Stream *stream, size_t size) {
    REQUIRE(size <= unread(&stream->text));
    stream->text.start += size;
}

static bool detect_packing(Stream *stream, Error *err) {
    enum { GZIP_HEADER = 16 };
    if (!fill_raw(stream, err)) return false;
    const Buffer *raw = &stream->raw;
    if (starts_with(raw, "\x1f\x8b", 2)) {
        if (inflateInit2(&stream->gzip, MAX_WBITS + GZIP_HEADER) != Z_OK)
            return system_error(err, "cannot start zlib.");
        stream->packing = PACKING_GZIP;
    } else if (starts_with(raw, "\x28\xb5\x2f\xfd", 4) || starts_with(raw, "\x50\x2a\x4d\x18", 4)) {
        stream->zstd = ZSTD_createDStream();
        if (!stream->zstd) return system_error(err, "cannot start zstd.");
        ZSTD_DCtx_setParameter(stream->zstd, ZSTD_d_windowLogMax, ZSTD_LARGEST_WINDOW_LOG);
        stream->packing = PACKING_ZSTD;
    }
    return true;
}

/* UTF-16 without a mark shows by the zero halves of its first characters, if those are Latin. */
static const char *unmarked_encoding(const Buffer *buffer) {
    if (unread(buffer) < MARK_BYTES) return NULL;
    unsigned zeros = 0;
    for (unsigned i = 0; i < MARK_BYTES; i++) zeros |= (unsigned)(buffer->data[buffer->start + i] == 0) << i;
    if (zeros == 0xaa) return "UTF-16LE";
    return zeros == 0x55 ? "UTF-16BE" : NULL;
}

static bool detect_encoding(Stream *stream, Error *err) {
    if (!fill_unpacked(stream, err)) return false;
    const Mark *foreign = find_mark(&stream->unpacked, foreign_formats, COUNT(foreign_formats));
    if (foreign) {
        return user_error(
            err,
            "this is a %s file.\nGive text or JSON, which may be packed by gzip or zstd, or Parquet as a plain file.",
            foreign->name);
    }
    const Mark *mark = find_mark(&stream->unpacked, byte_order_marks, COUNT(byte_order_marks));
    const char *encoding = mark ? mark->name : unmarked_encoding(&stream->unpacked);
    if (mark) stream->unpacked.start += mark->size;
    if (!encoding) return true;
    stream->converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)stream->converter == -1) {
        return user_error(err, "this system cannot read %s.\nSave the file as UTF-8.", encoding);
    }
    stream->encoding = encoding;
    return true;
}

static const char lfs_pointer[] = "version https://git-lfs";

bool check_not_lfs_pointer(Bytes start, Error *err) {
    if (start.size < sizeof lfs_pointer || memcmp(start.data, lfs_pointer, strlen(lfs_pointer)) != 0) return true;
    return user_error(
        err, "this is a Git LFS pointer, not the file that it stands for.\nRun `git lfs pull` in its repository.");
}

static void stream_close(void *resource) {
    Stream *stream = resource;
    if (stream->packing == PACKING_GZIP) inflateEnd(&stream->gzip);
    if (stream->encoding) iconv_close(stream->converter);
    ZSTD_freeDStream(stream->zstd);
    free(stream->raw.data);
    free(stream->unpacked.data);
    free(stream->text.data);
    close(stream->descriptor);
}

Stream *stream_open(Arena *arena, const char *path, Error *err) {
    Stream *stream = ARENA_NEW(arena, Stream);
    stream->descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (stream->descriptor < 0) {
        error_set_errno(err, "open", path);
        return NULL;
    }
    arena_defer(arena, stream_close, stream);
    Bytes start;
    if (detect_packing(stream, err) && detect_encoding(stream, err) &&
        stream_peek(stream, sizeof lfs_pointer, &start, err) && check_not_lfs_pointer(start, err)) {
        return stream;
    }
    error_prefix(err, "%s", path);
    return NULL;
}
