#include "formats/torch.h"

#include "base/input.h"

typedef struct TorchType {
    const char *stored, *dtype, *storage;
} TorchType;

static const TorchType types[] = {
    {"F32", "float32", "FloatStorage"},  {"BF16", "bfloat16", "BFloat16Storage"}, {"F16", "float16", "HalfStorage"},
    {"F64", "float64", "DoubleStorage"}, {"I64", "int64", "LongStorage"},         {"I32", "int32", "IntStorage"},
    {"I16", "int16", "ShortStorage"},    {"I8", "int8", "CharStorage"},           {"U8", "uint8", "ByteStorage"},
    {"BOOL", "bool", "BoolStorage"},
};

const char *torch_stored_type(const char *dtype) {
    if (!text_starts_with(dtype, "torch.")) return NULL;
    const char *name = strrchr(dtype, '.') + 1;
    for (size_t i = 0; i < COUNT(types); i++) {
        if (strcmp(name, types[i].dtype) == 0 || strcmp(name, types[i].storage) == 0) return types[i].stored;
    }
    return NULL;
}

bool torch_read(Arena *arena, Bytes bytes, TorchArchive *archive, Error *err) {
    if (bytes.size > 2 && memcmp(bytes.data, "\x80\x02", 2) == 0) {
        return user_error(err, "this is a bare pickle, as torch wrote before its version 1.6.\n"
                               "Load it and save it again with a later torch.");
    }
    if (!zip_read(arena, bytes, &archive->members, err)) return false;
    const char *first = archive->members.count > 0 ? archive->members.items[0].name : "";
    archive->folder = arena_printf(arena, "%.*s/", (int)strcspn(first, "/"), first);
    const ZipMember *pickle = zip_find(&archive->members, arena_printf(arena, "%sdata.pkl", archive->folder));
    const ZipMember *order = zip_find(&archive->members, arena_printf(arena, "%sbyteorder", archive->folder));
    if (!pickle) return user_error(err, "this archive has no data.pkl, so torch.save did not write it.");
    if (order && order->data.size > 0 && order->data.data[0] != 'l') {
        return user_error(err, "this archive is big-endian, and braid reads only little-endian ones.");
    }
    archive->root = pickle_read(arena, pickle->data, err);
    return archive->root != NULL;
}

bool torch_read_file(Arena *arena, const char *path, TorchArchive *archive, Error *err) {
    Bytes bytes;
    if (!input_map(arena, path, &bytes, err)) return false;
    return torch_read(arena, bytes, archive, err) || error_context(err, "%s", path);
}

static bool is_name(const Pickle *value, const char *name) {
    return value && value->kind == PICKLE_NAME && strcmp(value->text, name) == 0;
}

/* The whole list of calls that mean something here. Gives (storage, offset, shape, strides, ...), or NULL. */
static const Pickle *tensor_arguments(const Pickle *value) {
    static const char plain[] = "torch._utils._rebuild_tensor_v2";
    if (pickle_is_object(value, "torch._utils._rebuild_parameter") ||
        pickle_is_object(value, "torch._utils._rebuild_parameter_with_state")) {
        value = pickle_at(value->arguments, 0);
    }
    if (pickle_is_object(value, plain)) return value->arguments;
    const bool with_attributes = pickle_is_object(value, "torch._tensor._rebuild_from_type_v2") &&
                                 is_name(pickle_at(value->arguments, 0), plain) &&
                                 is_name(pickle_at(value->arguments, 1), "torch.Tensor");
    return with_attributes ? pickle_at(value->arguments, 2) : NULL;
}

/* `storage` has the id ("storage", its class, its key, its device, its count). */
static bool find_storage(const TorchArchive *archive, const Pickle *storage, const char **type, Bytes *data,
                         Error *err) {
    const Pickle *id = storage && storage->kind == PICKLE_PERSISTENT ? storage->arguments : NULL;
    const char *key = pickle_text(pickle_at(id, 2)), *class_name = pickle_describe(pickle_at(id, 1));
    if (!key) return user_error(err, "its storage is %s, which braid does not act on.", pickle_describe(storage));
    *type = torch_stored_type(class_name);
    if (!*type) return user_error(err, "its storage is a %s, which braid does not read.", class_name);
    char name[1024];
    snprintf(name, sizeof name, "%sdata/%s", archive->folder, key);
    const ZipMember *member = zip_find(&archive->members, name);
    if (!member) return user_error(err, "the archive lacks its data, %s.", name);
    *data = member->data;
    return true;
}

/* A view with fewer elements in its storage than in its shape is refused too: no weight is saved so, and it would let
 * a small file ask for any amount of work. */
static bool view_fits(const TorchTensor *tensor, int64_t offset, int64_t available) {
    int64_t last = offset, count = 1;
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->block.sizes[axis] == 0) return offset <= available;
    }
    for (int axis = 0; axis < tensor->rank; axis++) {
        int64_t reach;
        if (__builtin_mul_overflow(tensor->block.sizes[axis] - 1, tensor->block.strides[axis], &reach) ||
            __builtin_add_overflow(last, reach, &last) ||
            __builtin_mul_overflow(count, tensor->block.sizes[axis], &count)) {
            return false;
        }
    }
    return last < available && count <= available;
}

bool torch_tensor(const TorchArchive *archive, const Pickle *value, TorchTensor *tensor, Error *err) {
    const Pickle *arguments = tensor_arguments(value);
    if (!arguments) {
        return user_error(err, "it is %s, not a plain tensor, and braid acts on nothing else.", pickle_describe(value));
    }
    *tensor = (TorchTensor){0};
    Bytes data;
    if (!find_storage(archive, pickle_at(arguments, 0), &tensor->type, &data, err)) return false;
    const size_t width = stored_element_bytes(tensor->type);
    int64_t offset = -1;
    pickle_int(pickle_at(arguments, 1), &offset);
    tensor->rank = pickle_sizes(pickle_at(arguments, 2), tensor->block.sizes, MAX_STORED_RANK);
    if (offset < 0 || tensor->rank < 0 ||
        pickle_sizes(pickle_at(arguments, 3), tensor->block.strides, MAX_STORED_RANK) != tensor->rank ||
        !view_fits(tensor, offset, (int64_t)(data.size / width))) {
        return user_error(err, "its offset, shape and strides do not fit its %zu bytes of data.", data.size);
    }
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->block.sizes[axis] <= 1) tensor->block.strides[axis] = 1; /* torch allows any there */
    }
    tensor->block.data = data.data + (size_t)offset * width;
    return true;
}

bool torch_number(const TorchArchive *archive, const Pickle *value, double *number) {
    if (pickle_number(value, number)) return true;
    TorchTensor tensor;
    DType dtype;
    Error no_tensor;
    if (!torch_tensor(archive, value, &tensor, &no_tensor) || !stored_dtype(tensor.type, &dtype) || dtype == DTYPE_U8)
        return false;
    for (int axis = 0; axis < tensor.rank; axis++) {
        if (tensor.block.sizes[axis] == 0) return false;
    }
    float first;
    floats_from(&first, tensor.block.data, dtype, 1);
    *number = first;
    return true;
}

static const TorchType *type_named(const char *stored) {
    size_t i = 0;
    while (i + 1 < COUNT(types) && strcmp(types[i].stored, stored) != 0) i++;
    REQUIRE(strcmp(types[i].stored, stored) == 0);
    return &types[i];
}

void torch_pickle_dtype(Pickler *p, const char *type) {
    pickler_name(p, "torch", type_named(type)->dtype);
}

static int64_t write_archive(FILE *stream, Bytes pickle, const Bytes *storage) {
    const ZipMember members[] = {{"archive/data.pkl", pickle},
                                 {"archive/byteorder", {"little", strlen("little")}},
                                 {"archive/version", {"3\n", 2}},
                                 {"archive/data/0", storage ? *storage : (Bytes){0}}};
    return zip_write(stream, members, (int)COUNT(members) - !storage);
}

int64_t torch_write_value(FILE *stream, Bytes pickle) {
    return write_archive(stream, pickle, NULL);
}

int64_t torch_write_tensor(FILE *stream, const StoredTensor *tensor) {
    int64_t strides[MAX_STORED_RANK] = {0};
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        strides[axis] = axis == tensor->rank - 1 ? 1 : strides[axis + 1] * tensor->shape[axis + 1];
    }
    Arena *arena = arena_new();
    Pickler *p = pickler_new(arena);
    pickler_name(p, "torch._utils", "_rebuild_tensor_v2");
    pickler_open(p, GROUP_ARGUMENTS);
    pickler_open(p, GROUP_PERSISTENT);
    pickler_text(p, "storage");
    pickler_name(p, "torch", type_named(tensor->type)->storage);
    pickler_text(p, "0");
    pickler_text(p, "cpu");
    pickler_int(p, stored_count(tensor));
    pickler_close(p, GROUP_PERSISTENT);
    pickler_int(p, 0);
    pickler_sizes(p, tensor->shape, tensor->rank);
    pickler_sizes(p, strides, tensor->rank);
    pickler_bool(p, false); /* it needs no gradient, and has no hooks */
    pickler_name(p, "collections", "OrderedDict");
    pickler_open(p, GROUP_ARGUMENTS);
    pickler_close(p, GROUP_ARGUMENTS);
    pickler_close(p, GROUP_ARGUMENTS);
    const int64_t size = write_archive(stream, pickler_finish(p), &(Bytes){tensor->data, stored_bytes(tensor)});
    arena_free(arena);
    return size;
}
