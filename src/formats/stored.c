#include "formats/stored.h"

#include <stdlib.h>

#include "formats/blocks.h"
#include "formats/quantised.h"

static const char *const own_types[] = {
    [DTYPE_F32] = "F32", [DTYPE_BF16] = "BF16", [DTYPE_F16] = "F16",
    [DTYPE_I32] = "I32", [DTYPE_U8] = "U8",     [DTYPE_I64] = "I64",
};

size_t stored_element_bytes(const char *type) {
    static const struct {
        const char *type;
        size_t bytes;
    } sizes[] = {{"F64", 8},  {"I64", 8},     {"U64", 8},     {"F32", 4},    {"I32", 4}, {"U32", 4},
                 {"F16", 2},  {"BF16", 2},    {"I16", 2},     {"U16", 2},    {"I8", 1},  {"U8", 1},
                 {"BOOL", 1}, {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"F8_E8M0", 1}};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        if (strcmp(type, sizes[i].type) == 0) return sizes[i].bytes;
    }
    return 0;
}

bool stored_dtype(const char *type, DType *dtype) {
    for (size_t i = 0; i < COUNT(own_types); i++) {
        if (strcmp(type, own_types[i]) != 0) continue;
        *dtype = (DType)i;
        return true;
    }
    return false;
}

bool stored_float_dtype(const char *type, DType *dtype) {
    return stored_dtype(type, dtype) && (*dtype == DTYPE_F32 || *dtype == DTYPE_BF16 || *dtype == DTYPE_F16);
}

DType stored_known_dtype(const char *type) {
    DType dtype;
    const bool known = stored_dtype(type, &dtype);
    REQUIRE(known);
    return dtype;
}

const char *stored_type(DType dtype) {
    return own_types[dtype];
}

int64_t stored_count(const StoredTensor *tensor) {
    int64_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++) count *= tensor->shape[axis];
    return count;
}

size_t stored_bytes(const StoredTensor *tensor) {
    return (size_t)stored_count(tensor) * stored_element_bytes(tensor->type);
}

char *stored_shape_text(Arena *arena, const StoredTensor *tensor) {
    const char *text = "";
    for (int axis = 0; axis < tensor->rank; axis++) {
        text = arena_printf(arena, "%s%s%lld", text, axis ? ", " : "", (long long)tensor->shape[axis]);
    }
    return arena_printf(arena, "[%s]", text);
}

static int compare_tensors(const void *a, const void *b) {
    return strcmp(((const StoredTensor *)a)->name, ((const StoredTensor *)b)->name);
}

void tensor_set_sort(TensorSet *set) {
    if (set->count > 1) qsort(set->items, (size_t)set->count, sizeof *set->items, compare_tensors);
}

const StoredTensor *tensor_set_find(const TensorSet *set, const char *name) {
    const StoredTensor key = {.name = name};
    return set->count ? bsearch(&key, set->items, (size_t)set->count, sizeof key, compare_tensors) : NULL;
}

void stored_floats(const StoredTensor *tensor, int64_t first, int64_t count, float *values) {
    if (tensor->scales) {
        quantised_floats(tensor, first, count, values);
        return;
    }
    if (tensor->blocks) {
        blocks_floats(tensor, first, count, values);
        return;
    }
    const DType dtype = stored_known_dtype(tensor->type);
    floats_from(values, (const char *)tensor->data + (size_t)first * dtype_size(dtype), dtype, count);
}
