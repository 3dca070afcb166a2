#include "data/row.h"

#include <string.h>

#include "data/routes.h"

Row *row_new(Arena *arena, int32_t length) {
    Row *row = ARENA_NEW(arena, Row);
    row->length = length;
    row->input_ids = ARENA_ARRAY(arena, int32_t, length);
    row->labels = ARENA_ARRAY(arena, int32_t, length);
    row->positions = ARENA_ARRAY(arena, int32_t, length);
    row->loss_mask = ARENA_ARRAY(arena, uint8_t, length);
    row->starts = ARENA_ARRAY(arena, int32_t, (int64_t)length + 1);
    return row;
}

void row_keep_routes(Arena *arena, Row *row, int64_t width) {
    row->route_width = width;
    row->routes = ARENA_ARRAY(arena, int32_t, row->length * width);
    routes_clear(row->routes, row->length * width);
}

void row_copy_routes(Row *row, int64_t start, const int32_t *routes, int64_t tokens) {
    if (!row->routes) return;
    int32_t *place = row->routes + start * row->route_width;
    if (routes) {
        memcpy(place, routes, (size_t)(tokens * row->route_width) * sizeof *routes);
    } else {
        routes_clear(place, tokens * row->route_width);
    }
}

void row_clear(Row *row) {
    row->real_tokens = 0;
    row->segments = 0;
    row->starts[0] = 0;
}

void row_add(Row *row, const Record *record) {
    const int32_t start = row->real_tokens;
    REQUIRE(start == row->starts[row->segments] && record->length <= row->length - start);
    if (record->length == 0) return;
    for (int32_t i = 0; i < record->length; i++) {
        const bool has_next = i + 1 < record->length;
        row->input_ids[start + i] = record->ids[i];
        row->labels[start + i] = has_next ? record->ids[i + 1] : 0;
        row->positions[start + i] = i;
        row->loss_mask[start + i] = has_next && (!record->loss_mask || record->loss_mask[i + 1]);
    }
    row_copy_routes(row, start, record->routes, record->length);
    row->real_tokens += (int32_t)record->length;
    row->starts[++row->segments] = row->real_tokens;
}

void row_pad(Row *row) {
    if (row->starts[row->segments] == row->length) return;
    for (int32_t i = row->real_tokens; i < row->length; i++) {
        row->input_ids[i] = 0;
        row->labels[i] = 0;
        row->positions[i] = i - row->real_tokens;
        row->loss_mask[i] = 0;
    }
    row->starts[++row->segments] = row->length;
}

void row_add_loss(const Row *row, int depth, const float *logprobs, Loss *loss) {
    for (int32_t segment = 0; segment < row->segments; segment++) {
        for (int32_t t = row->starts[segment]; t + depth < row->starts[segment + 1]; t++) {
            if (!row->loss_mask[t + depth]) continue;
            if (logprobs) loss->sum -= logprobs[t];
            loss->tokens++;
        }
    }
}

double loss_mean(Loss loss) {
    return loss.sum / (double)max_i64(loss.tokens, 1);
}
