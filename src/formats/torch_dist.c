#include "formats/torch_dist.h"

#include <stdlib.h>

#include "base/input.h"

static int compare_items(const void *a, const void *b) {
    return strcmp(((const DistItem *)a)->tensor.name, ((const DistItem *)b)->tensor.name);
}

const DistItem *torch_dist_find(const DistDirectory *directory, const char *key) {
    const DistItem wanted = {.tensor.name = key};
    if (directory->items.count == 0) return NULL;
    return bsearch(&wanted, directory->items.items, (size_t)directory->items.count, sizeof wanted, compare_items);
}

/* TensorProperties has a tuple for its state, or in torch before 2.2 a dict. A dtype that braid lacks keeps its name,
 * and is refused only if the tensor is wanted. */
static const char *stated_type(Arena *arena, const Pickle *properties) {
    const Pickle *dtype = pickle_get(properties, "dtype");
    if (!dtype && properties) dtype = pickle_at(properties->state, 0);
    const char *type = torch_stored_type(pickle_describe(dtype));
    return type ? type : arena_strdup(arena, pickle_describe(dtype));
}

static bool read_item(DistDirectory *directory, const char *key, const Pickle *entry, Error *err) {
    if (!key) return user_error(err, "it has a key that is no text.");
    DistItem item = {.tensor = {.name = arena_strdup(directory->arena, key), .file = directory->path}};
    if (pickle_is_object(entry, "torch.distributed.checkpoint.metadata.TensorStorageMetadata")) {
        item.tensor.type = stated_type(directory->arena, pickle_get(entry, "properties"));
        item.tensor.rank = pickle_sizes(pickle_get(entry, "size"), item.tensor.shape, MAX_STORED_RANK);
        if (item.tensor.rank < 0) return user_error(err, "the size of %s is not at most 8 counts.", key);
    } else if (!pickle_is_object(entry, "torch.distributed.checkpoint.metadata.BytesStorageMetadata")) {
        return user_error(err, "%s is described by %s, which braid does not act on.", key, pickle_describe(entry));
    }
    LIST_PUSH(directory->arena, directory->items, item);
    return true;
}

static bool read_chunk(DistDirectory *directory, const Pickle *index, const Pickle *place, Error *err) {
    const char *key = pickle_text(pickle_get(index, "fqn")), *file = pickle_text(pickle_get(place, "relative_path"));
    DistChunk chunk = {0};
    if (!key || !file || !pickle_int(pickle_get(place, "offset"), &chunk.start) ||
        !pickle_int(pickle_get(place, "length"), &chunk.length) || chunk.start < 0 || chunk.length < 0) {
        return user_error(err, "its storage_data pairs %s with %s, which give no key, file, offset and length.",
                          pickle_describe(index), pickle_describe(place));
    }
    if (strchr(file, '/')) return user_error(err, "%s lies in %s, which is not a file of this directory.", key, file);
    if (pickle_at(pickle_get(place, "transform_descriptors"), 0)) {
        return user_error(err, "%s is compressed or otherwise transformed.\nSave it without extensions.", key);
    }
    DistItem *item = (DistItem *)torch_dist_find(directory, key);
    if (!item) return true;
    chunk.rank = pickle_sizes(pickle_get(index, "offset"), chunk.offsets, MAX_STORED_RANK);
    chunk.file = arena_strdup(directory->arena, file);
    LIST_PUSH(directory->arena, item->chunks, chunk);
    return true;
}

static bool read_metadata(DistDirectory *directory, const Pickle *metadata, Error *err) {
    const Pickle *items = pickle_entries(pickle_get(metadata, "state_dict_metadata"));
    const Pickle *places = pickle_entries(pickle_get(metadata, "storage_data"));
    if (!items || !places) {
        return user_error(err, "it holds %s, with no state_dict_metadata and storage_data.", pickle_describe(metadata));
    }
    for (int64_t i = 0; i + 1 < items->items.count; i += 2) {
        if (!read_item(directory, pickle_text(items->items.items[i]), items->items.items[i + 1], err)) return false;
    }
    if (directory->items.count > 1)
        qsort(directory->items.items, (size_t)directory->items.count, sizeof(DistItem), compare_items);
    for (int64_t i = 0; i + 1 < places->items.count; i += 2) {
        if (!read_chunk(directory, places->items.items[i], places->items.items[i + 1], err)) return false;
    }
    return true;
}

DistDirectory *torch_dist_open(Arena *arena, const char *path, Error *err) {
    DistDirectory *directory = ARENA_NEW(arena, DistDirectory);
    *directory = (DistDirectory){arena, path, .file_numbers = json_owned(arena, json_object_new_object())};
    Arena *scratch = arena_new();
    const char *file = path_join(scratch, path, ".metadata");
    Bytes bytes;
    bool ok = input_map(scratch, file, &bytes, err);
    if (ok) {
        const Pickle *metadata = pickle_read(scratch, bytes, err);
        ok = (metadata && read_metadata(directory, metadata, err)) || error_context(err, "%s", file);
    }
    arena_free(scratch);
    return ok ? directory : NULL;
}

static bool map_file(DistDirectory *directory, const char *name, Bytes *file, Error *err) {
    int64_t number;
    if (json_as_int(json_get(directory->file_numbers, name), &number)) {
        *file = directory->files.items[number];
        return true;
    }
    if (!input_map(directory->arena, path_join(directory->arena, directory->path, name), file, err)) return false;
    json_set_int(directory->file_numbers, name, directory->files.count);
    LIST_PUSH(directory->arena, directory->files, *file);
    return true;
}

static bool in_chunk(const DistDirectory *directory, const DistItem *item, const DistChunk *chunk, Error *err) {
    return error_context(err, "%s/%s: %s", directory->path, chunk->file, item->tensor.name);
}

static bool read_archive(DistDirectory *directory, const DistItem *item, const DistChunk *chunk, Arena *arena,
                         TorchArchive *archive, Error *err) {
    Bytes file;
    if (!map_file(directory, chunk->file, &file, err)) return false;
    const uint64_t end = (uint64_t)chunk->start + (uint64_t)chunk->length;
    const bool ok = end <= file.size
                        ? torch_read(arena, (Bytes){file.data + chunk->start, (size_t)chunk->length}, archive, err)
                        : user_error(err, "it ends at byte %llu of %zu.\nThe file is cut short: copy it again.",
                                     (unsigned long long)end, file.size);
    return ok || in_chunk(directory, item, chunk, err);
}

/* Where layers or experts are stacked, the archive's tensor may lack those leading axes. */
static bool place_block(const StoredTensor *whole, const DistChunk *chunk, const TorchTensor *part, StoredBlock *block,
                        Error *err) {
    const int missing = whole->rank - part->rank;
    if (missing < 0 || chunk->rank != whole->rank || strcmp(part->type, whole->type) != 0) {
        return user_error(err, "a chunk has %d axes of %s, but .metadata gives %d of %s.", part->rank, part->type,
                          whole->rank, whole->type);
    }
    *block = (StoredBlock){.data = part->block.data};
    for (int axis = 0; axis < whole->rank; axis++) {
        block->offsets[axis] = chunk->offsets[axis];
        block->sizes[axis] = axis < missing ? 1 : part->block.sizes[axis - missing];
        block->strides[axis] = axis < missing ? 1 : part->block.strides[axis - missing];
    }
    return true;
}

bool torch_dist_blocks(DistDirectory *directory, const DistItem *item, BlockList *blocks, Error *err) {
    Arena *scratch = arena_new();
    *blocks = (BlockList){0};
    bool ok = true;
    for (int64_t i = 0; i < item->chunks.count && ok; i++) {
        const DistChunk *chunk = &item->chunks.items[i];
        TorchArchive archive;
        TorchTensor part;
        StoredBlock block;
        ok = read_archive(directory, item, chunk, scratch, &archive, err) &&
             ((torch_tensor(&archive, archive.root, &part, err) &&
               place_block(&item->tensor, chunk, &part, &block, err)) ||
              in_chunk(directory, item, chunk, err));
        if (ok) LIST_PUSH(directory->arena, *blocks, block);
    }
    arena_free(scratch);
    return ok;
}

bool torch_dist_value(DistDirectory *directory, const DistItem *item, TorchArchive *archive, Error *err) {
    if (item->chunks.count == 0) {
        return user_error(err, "%s/.metadata lists %s, but no file for it.", directory->path, item->tensor.name);
    }
    return read_archive(directory, item, item->chunks.items, directory->arena, archive, err);
}
