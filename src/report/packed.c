#include "report/packed.h"

static Json *pack(const char *type, const void *values, int64_t size) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    const uint8_t *bytes = values;
    Arena *arena = arena_new();
    char *text = arena_alloc(arena, (size_t)ceil_div(size, 3) * 4 + 1), *end = text;
    for (int64_t start = 0; start < size; start += 3) {
        const int64_t present = min_i64(3, size - start);
        uint32_t bits = 0;
        for (int64_t i = 0; i < present; i++) bits |= (uint32_t)bytes[start + i] << (16 - 8 * i);
        for (int64_t i = 0; i < 4; i++) *end++ = (char)(i <= present ? digits[bits >> (18 - 6 * i) & 63] : '=');
    }
    Json *packed = json_object_new_object();
    json_set_text(packed, "type", type);
    json_set_text(packed, "base64", text);
    arena_free(arena);
    return packed;
}

Json *pack_ints(const int32_t *values, int64_t count) {
    return pack("Int32Array", values, count * (int64_t)sizeof *values);
}

Json *pack_doubles(const double *values, int64_t count) {
    return pack("Float64Array", values, count * (int64_t)sizeof *values);
}

Json *pack_as_floats(const double *values, int64_t count) {
    Arena *arena = arena_new();
    float *rounded = ARENA_ARRAY(arena, float, count);
    for (int64_t i = 0; i < count; i++) rounded[i] = (float)values[i];
    Json *packed = pack("Float32Array", rounded, count * (int64_t)sizeof *rounded);
    arena_free(arena);
    return packed;
}
