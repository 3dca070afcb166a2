#include <stdlib.h>

#include "formats/torch_dist.h"

#define METADATA_MODULE "torch.distributed.checkpoint.metadata"
#define DATA_FILE "__0_0.distcp"

typedef struct Written {
    StoredTensor box; /* `type` is NULL for an item that is no tensor */
    int64_t offsets[MAX_STORED_RANK], shape[MAX_STORED_RANK];
    int64_t start, length;
} Written;

struct DistWriter {
    Arena *arena;
    const char *path;
    Output *data;
    int64_t size;
    LIST(Written) written;
};

DistWriter *torch_dist_create(Arena *arena, const char *path, Error *err) {
    DistWriter *writer = ARENA_NEW(arena, DistWriter);
    *writer = (DistWriter){arena, path, output_open(arena, path_join(arena, path, DATA_FILE), err)};
    return writer->data ? writer : NULL;
}

static void record(DistWriter *writer, Written written, int64_t length) {
    written.box.name = arena_strdup(writer->arena, written.box.name);
    written.start = writer->size;
    written.length = length;
    writer->size += length;
    LIST_PUSH(writer->arena, writer->written, written);
}

void torch_dist_add_chunk(DistWriter *writer, const StoredTensor *chunk, const int64_t *offsets, const int64_t *shape) {
    Written written = {*chunk};
    memcpy(written.offsets, offsets, (size_t)chunk->rank * sizeof *offsets);
    memcpy(written.shape, shape, (size_t)chunk->rank * sizeof *shape);
    record(writer, written, torch_write_tensor(writer->data->stream, chunk));
}

void torch_dist_add_value(DistWriter *writer, const char *key, Bytes pickle) {
    record(writer, (Written){.box.name = key}, torch_write_value(writer->data->stream, pickle));
}

static void open_object(Pickler *p, const char *module, const char *name) {
    pickler_name(p, module, name);
    pickler_open(p, GROUP_ATTRIBUTES);
}

static void put_size(Pickler *p, const char *attribute, const int64_t *sizes, int rank) {
    pickler_text(p, attribute);
    pickler_name(p, "torch", "Size");
    pickler_open(p, GROUP_ARGUMENTS);
    pickler_sizes(p, sizes, rank);
    pickler_close(p, GROUP_ARGUMENTS);
}

/* (dtype, layout, requires_grad, memory format, pin_memory) */
static void put_properties(Pickler *p, const char *type) {
    pickler_text(p, "properties");
    pickler_name(p, METADATA_MODULE, "TensorProperties");
    pickler_open(p, GROUP_STATE);
    torch_pickle_dtype(p, type);
    pickler_name(p, "torch.serialization", "_get_layout");
    pickler_open(p, GROUP_ARGUMENTS);
    pickler_text(p, "torch.strided");
    pickler_close(p, GROUP_ARGUMENTS);
    pickler_bool(p, false);
    pickler_name(p, METADATA_MODULE, "_MEM_FORMAT_ENCODING");
    pickler_open(p, GROUP_ARGUMENTS);
    pickler_int(p, 0);
    pickler_close(p, GROUP_ARGUMENTS);
    pickler_bool(p, false);
    pickler_close(p, GROUP_STATE);
}

static void put_item(Pickler *p, const Written *chunks, int64_t count) {
    const StoredTensor *first = &chunks[0].box;
    pickler_text(p, first->name);
    if (!first->type) {
        pickler_instance(p, METADATA_MODULE, "BytesStorageMetadata");
        return;
    }
    open_object(p, METADATA_MODULE, "TensorStorageMetadata");
    put_properties(p, first->type);
    put_size(p, "size", chunks[0].shape, first->rank);
    pickler_text(p, "chunks");
    pickler_open(p, GROUP_LIST);
    for (int64_t i = 0; i < count; i++) {
        open_object(p, METADATA_MODULE, "ChunkStorageMetadata");
        put_size(p, "offsets", chunks[i].offsets, first->rank);
        put_size(p, "sizes", chunks[i].box.shape, first->rank);
        pickler_close(p, GROUP_ATTRIBUTES);
    }
    pickler_close(p, GROUP_LIST);
    pickler_close(p, GROUP_ATTRIBUTES);
}

static void put_place(Pickler *p, const Written *chunk) {
    open_object(p, METADATA_MODULE, "MetadataIndex");
    pickler_text(p, "fqn");
    pickler_text(p, chunk->box.name);
    if (chunk->box.type) put_size(p, "offset", chunk->offsets, chunk->box.rank);
    pickler_text(p, "index");
    pickler_none(p);
    pickler_close(p, GROUP_ATTRIBUTES);

    open_object(p, "torch.distributed.checkpoint.filesystem", "_StorageInfo");
    pickler_text(p, "relative_path");
    pickler_text(p, DATA_FILE);
    pickler_text(p, "offset");
    pickler_int(p, chunk->start);
    pickler_text(p, "length");
    pickler_int(p, chunk->length);
    pickler_close(p, GROUP_ATTRIBUTES);
}

static int compare_written(const void *first, const void *second) {
    const Written *a = first, *b = second;
    const int order = strcmp(a->box.name, b->box.name);
    return order != 0 ? order : (a->start > b->start) - (a->start < b->start);
}

bool torch_dist_commit(DistWriter *writer, Error *err) {
    Written *all = writer->written.items;
    const int64_t count = writer->written.count;
    if (count > 1) qsort(all, (size_t)count, sizeof *all, compare_written);
    Pickler *p = pickler_new(writer->arena);
    open_object(p, METADATA_MODULE, "Metadata");
    pickler_text(p, "state_dict_metadata");
    pickler_open(p, GROUP_DICT);
    for (int64_t first = 0, end = 0; first < count; first = end) {
        while (end < count && strcmp(all[end].box.name, all[first].box.name) == 0) end++;
        put_item(p, all + first, end - first);
    }
    pickler_close(p, GROUP_DICT);
    pickler_text(p, "storage_data");
    pickler_open(p, GROUP_DICT);
    for (int64_t i = 0; i < count; i++) put_place(p, &all[i]);
    pickler_close(p, GROUP_DICT);
    pickler_text(p, "planner_data");
    pickler_none(p);
    pickler_text(p, "storage_meta");
    pickler_none(p);
    pickler_text(p, "version");
    pickler_text(p, "1.0.0");
    pickler_close(p, GROUP_ATTRIBUTES);
    const Bytes metadata = pickler_finish(p);
    return output_commit(writer->data, err) &&
           file_write(path_join(writer->arena, writer->path, ".metadata"), metadata.data, metadata.size, err);
}
