#include "formats/quantised.h"

#include <math.h>

enum { USUAL_BLOCK = 128 };

struct BlockScales {
    StoredTensor factors; /* [..., blocks down, blocks across], with the matrix's leading axes */
    BlockShape block;
};

static bool has_type(const StoredTensor *tensor, const char *type) {
    return strcmp(tensor->type, type) == 0;
}

/* A sign, 4 bits of exponent with a bias of 7, and 3 of mantissa. There is no infinity, and one NaN of each sign. */
static float e4m3_to_float(uint8_t bits) {
    const uint32_t rest = bits & 0x7fU, wide = (rest << 20) + ((127U - 7) << 23);
    float magnitude;
    memcpy(&magnitude, &wide, sizeof magnitude);
    if (rest < 8) magnitude = (float)rest / 512;
    if (rest == 0x7f) magnitude = NAN;
    return bits & 0x80U ? -magnitude : magnitude;
}

/* Two to a byte, the low nibble first. */
static float e2m1_at(const uint8_t *bytes, int64_t index) {
    static const float magnitudes[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    const unsigned nibble = (unsigned)bytes[index / 2] >> (index % 2 * 4);
    return nibble & 8U ? -magnitudes[nibble & 7U] : magnitudes[nibble & 7U];
}

/* E8M0 is an exponent alone. Files from before safetensors had that type call it U8. */
static bool holds_exponents(const StoredTensor *factors) {
    return has_type(factors, "F8_E8M0") || has_type(factors, "U8");
}

static float factor_at(const StoredTensor *factors, int64_t index) {
    if (holds_exponents(factors)) return ldexpf(1, ((const uint8_t *)factors->data)[index] - 127);
    float factor = 0;
    stored_floats(factors, index, 1, &factor);
    return factor;
}

void quantised_floats(const StoredTensor *tensor, int64_t first, int64_t count, float *values) {
    const BlockShape block = tensor->scales->block;
    const int64_t rows = tensor->shape[tensor->rank - 2], columns = tensor->shape[tensor->rank - 1];
    const int64_t down = ceil_div(rows, block.rows), across = ceil_div(columns, block.columns);
    const uint8_t *bytes = tensor->data;
    const bool packed = has_type(tensor, "F4");
    for (int64_t start = first, end; start < first + count; start = end) {
        const int64_t matrix = start / columns / rows, row = start / columns % rows, column = start % columns;
        const int64_t index = (matrix * down + row / block.rows) * across + column / block.columns;
        const float factor = factor_at(&tensor->scales->factors, index);
        end = min_i64(first + count, start + min_i64(block.columns - column % block.columns, columns - column));
        for (int64_t i = start; i < end; i++) {
            values[i - first] = factor * (packed ? e2m1_at(bytes, i) : e4m3_to_float(bytes[i]));
        }
    }
}

StoredTensor stored_dequantised(Arena *arena, const StoredTensor *tensor) {
    enum { RUN = 4096 };
    const int64_t count = stored_count(tensor);
    uint16_t *rounded = ARENA_ARRAY(arena, uint16_t, count);
    for (int64_t first = 0; first < count; first += RUN) {
        float values[RUN];
        const int64_t length = min_i64(RUN, count - first);
        quantised_floats(tensor, first, length, values);
        floats_to(rounded + first, DTYPE_BF16, values, length);
    }
    StoredTensor plain = *tensor;
    plain.type = stored_type(DTYPE_BF16);
    plain.data = rounded;
    plain.scales = NULL;
    return plain;
}

/* NAME.weight_scale_inv, which multiplies despite its name, or DeepSeek-V4's NAME.scale. */
static const StoredTensor *find_factors(Arena *arena, const TensorSet *set, const char *name) {
    const StoredTensor *factors = tensor_set_find(set, arena_printf(arena, "%s_scale_inv", name));
    if (factors || !text_ends_with(name, ".weight")) return factors;
    return tensor_set_find(set, arena_printf(arena, "%.*sscale", (int)(strlen(name) - strlen("weight")), name));
}

static bool blocks_fit(const StoredTensor *matrix, const StoredTensor *factors, BlockShape block) {
    const int rows = matrix->rank - 2, columns = matrix->rank - 1;
    return memcmp(matrix->shape, factors->shape, (size_t)rows * sizeof *matrix->shape) == 0 &&
           ceil_div(matrix->shape[rows], block.rows) == factors->shape[rows] &&
           ceil_div(matrix->shape[columns], block.columns) == factors->shape[columns];
}

/* Zeros if no size of block gives the two shapes. */
static BlockShape choose_block(const StoredTensor *matrix, const StoredTensor *factors, BlockShape stated) {
    const BlockShape none = {0}, usual = {USUAL_BLOCK, USUAL_BLOCK};
    if (matrix->rank < 2 || stored_count(matrix) == 0 || stored_count(factors) == 0) return none;
    const int64_t rows = matrix->shape[matrix->rank - 2], columns = matrix->shape[matrix->rank - 1];
    if (matrix->rank == 2 && factors->rank < 2 && stored_count(factors) == 1) return (BlockShape){rows, columns};
    if (factors->rank != matrix->rank) return none;
    if (stated.rows > 0) return blocks_fit(matrix, factors, stated) ? stated : none;
    if (!has_type(matrix, "F4") && blocks_fit(matrix, factors, usual)) return usual;
    const int64_t down = factors->shape[factors->rank - 2], across = factors->shape[factors->rank - 1];
    if (rows % down != 0 || columns % across != 0) return none;
    const BlockShape even = {rows / down, columns / across};
    return blocks_fit(matrix, factors, even) ? even : none;
}

static bool attach(Arena *arena, StoredTensor *matrix, const StoredTensor *factors, BlockShape stated, Error *err) {
    DType dtype;
    if (!holds_exponents(factors) && (!stored_dtype(factors->type, &dtype) || dtype > DTYPE_F16)) {
        return user_error(err, "%s: %s has the dtype %s; braid reads scales in F32, BF16, F16 and F8_E8M0.",
                          factors->file, factors->name, factors->type);
    }
    if (!has_type(matrix, "F8_E4M3") && matrix->rank > 0 && stored_count(matrix) > 0) {
        matrix->type = "F4";
        matrix->shape[matrix->rank - 1] *= 2;
        stated = (BlockShape){0};
    }
    BlockScales *scales = ARENA_NEW(arena, BlockScales);
    *scales = (BlockScales){*factors, choose_block(matrix, factors, stated)};
    matrix->scales = scales;
    if (scales->block.rows > 0) return true;
    const char *size = arena_printf(arena, " of %lld by %lld", (long long)stated.rows, (long long)stated.columns);
    return user_error(err, "%s: %s has the shape %s, which is not one scale for each block%s of a %s matrix.",
                      factors->file, factors->name, stored_shape_text(arena, factors), stated.rows > 0 ? size : "",
                      stored_shape_text(arena, matrix));
}

bool tensor_set_attach_scales(Arena *arena, TensorSet *set, BlockShape block, Error *err) {
    bool *is_scales = ARENA_ARRAY(arena, bool, set->count);
    for (int64_t i = 0; i < set->count; i++) {
        StoredTensor *matrix = &set->items[i];
        const bool is_fp8 = has_type(matrix, "F8_E4M3");
        if (!is_fp8 && !has_type(matrix, "I8") && !has_type(matrix, "U8")) continue;
        const StoredTensor *factors = find_factors(arena, set, matrix->name);
        if (!factors && is_fp8) {
            return user_error(err, "%s: %s is in FP8, but its scales, %s_scale_inv, are missing.", matrix->file,
                              matrix->name, matrix->name);
        }
        if (!factors) continue;
        if (!attach(arena, matrix, factors, block, err)) return false;
        is_scales[factors - set->items] = true;
    }
    int64_t kept = 0;
    for (int64_t i = 0; i < set->count; i++) {
        if (!is_scales[i]) set->items[kept++] = set->items[i];
    }
    set->count = kept;
    return true;
}
