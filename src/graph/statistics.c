#include "graph/statistics.h"

#include "comm/exchange.h"

typedef enum Merging { MERGE_COUNTS, MERGE_SUMS, MERGE_MAXIMA, MERGINGS } Merging;

static Merging merging_of(const Buffer *buffer) {
    if (buffer->restart) return MERGE_MAXIMA;
    return buffer->dtype == DTYPE_I32 ? MERGE_COUNTS : MERGE_SUMS;
}

/* A statistic of bytes holds doubles. */
static int64_t value_count(const Buffer *buffer) {
    return (int64_t)(buffer->bytes / (buffer->dtype == DTYPE_U8 ? sizeof(double) : sizeof(float)));
}

static double get_value(const Buffer *buffer, int64_t i) {
    if (buffer->dtype == DTYPE_I32) return ((const int32_t *)buffer->statistic)[i];
    return buffer->dtype == DTYPE_F32 ? ((const float *)buffer->statistic)[i] : ((const double *)buffer->statistic)[i];
}

static void set_value(const Buffer *buffer, int64_t i, double value) {
    if (buffer->dtype == DTYPE_I32) ((int32_t *)buffer->statistic)[i] = (int32_t)value;
    if (buffer->dtype == DTYPE_F32) ((float *)buffer->statistic)[i] = (float)value;
    if (buffer->dtype == DTYPE_U8) ((double *)buffer->statistic)[i] = value;
}

static bool was_collected(const Buffer *buffer) {
    return buffer->statistic && buffer->memory;
}

static void merge_in_stage(Arena *arena, const BufferStore *store, Mesh *mesh, Merging merging) {
    LIST(const Buffer *) chosen = {0};
    LIST(double) values = {0};
    for (int64_t b = 0; b < store->list.count; b++) {
        const Buffer *buffer = store->list.items[b];
        if (!was_collected(buffer) || merging_of(buffer) != merging) continue;
        LIST_PUSH(arena, chosen, buffer);
        for (int64_t i = 0; i < value_count(buffer); i++) LIST_PUSH(arena, values, get_value(buffer, i));
    }
    if (!values.items) return;
    Group *group = mesh_group(mesh, merging == MERGE_COUNTS ? AXES_TOKENS : AXES_STAGE);
    (merging == MERGE_MAXIMA ? host_max : host_sum)(group, values.items, values.count);
    for (int64_t b = 0, next = 0; b < chosen.count; b++) {
        for (int64_t i = 0; i < value_count(chosen.items[b]); i++) set_value(chosen.items[b], i, values.items[next++]);
    }
}

/* For each: its name with a NUL, its size, and its bytes. With NULL for `packed` it only measures. */
static size_t pack(const BufferStore *store, char *packed) {
    size_t size = 0;
    for (int64_t b = 0; b < store->list.count; b++) {
        const Buffer *buffer = store->list.items[b];
        const Bytes fields[] = {{buffer->name, strlen(buffer->name) + 1},
                                {(const char *)&buffer->bytes, sizeof buffer->bytes},
                                {buffer->statistic, buffer->bytes}};
        for (size_t i = 0; i < COUNT(fields) && was_collected(buffer); i++) {
            if (packed) memcpy(packed + size, fields[i].data, fields[i].size);
            size += fields[i].size;
        }
    }
    return size;
}

static void unpack(BufferStore *store, Bytes packed) {
    for (const char *next = packed.data; next < packed.data + packed.size;) {
        const char *name = next;
        size_t bytes;
        next += strlen(name) + 1;
        memcpy(&bytes, next, sizeof bytes);
        Buffer *buffer = buffers_declare(store, name, bytes);
        if (!buffer->statistic) buffer->statistic = arena_alloc(store->arena, bytes);
        memcpy(buffer->statistic, next + sizeof bytes, bytes);
        next += sizeof bytes + bytes;
    }
}

void statistics_share(BufferStore *store, Mesh *mesh) {
    if (mesh->layout.ranks == 1) return;
    Arena *arena = arena_new();
    for (Merging merging = 0; merging < MERGINGS; merging++) merge_in_stage(arena, store, mesh, merging);
    Group *stages = mesh_group(mesh, AXIS_PIPELINE);
    char *packed = arena_alloc(arena, pack(store, NULL));
    const Bytes *all = host_gather_bytes(arena, stages, (Bytes){packed, pack(store, packed)});
    for (int stage = 0; stage < stages->size; stage++) unpack(store, all[stage]);
    arena_free(arena);
}
