/* The host's side of a pass: rows become its inputs, and its results come back. Both are whole on every rank. */
#include "model/pass.h"

#include "comm/exchange.h"

static void append_row(Row *batch, int32_t start, const Row *row) {
    const size_t bytes = (size_t)row->length * sizeof(int32_t);
    memcpy(batch->input_ids + start, row->input_ids, bytes);
    memcpy(batch->labels + start, row->labels, bytes);
    memcpy(batch->positions + start, row->positions, bytes);
    memcpy(batch->loss_mask + start, row->loss_mask, (size_t)row->length);
    row_copy_routes(batch, start, row->routes, row->length);
    for (int32_t i = 0; i < row->segments; i++) batch->starts[batch->segments++] = start + row->starts[i];
}

/* Padding is cut into short documents, which cost attention little and keep within `longest`. */
static void pad_batch(Row *batch, int32_t start, int64_t longest) {
    const int32_t piece = (int32_t)min_i64(longest, CHUNK_TOKENS);
    for (int32_t t = start; t < batch->length; t++) {
        batch->input_ids[t] = batch->labels[t] = batch->positions[t] = 0;
        batch->loss_mask[t] = 0;
        if ((t - start) % piece == 0) batch->starts[batch->segments++] = t;
    }
    batch->starts[batch->segments] = batch->length;
}

static void join_rows(const Pass *pass, const Feed *feed) {
    Row *batch = pass->row;
    int32_t filled = 0;
    batch->segments = 0;
    for (int r = 0; r < feed->count; r++) {
        REQUIRE(filled + feed->rows[r]->length <= batch->length);
        append_row(batch, filled, feed->rows[r]);
        for (int32_t t = 0; t < feed->rows[r]->length; t++) pass->is_real[filled++] = t < feed->rows[r]->real_tokens;
    }
    REQUIRE(!feed->slots || filled == batch->length);
    for (int32_t t = filled; t < batch->length; t++) pass->is_real[t] = 0;
    pad_batch(batch, filled, pass->spec.shape.longest);
}

/* The scans leave a state only for a document with a slot. For statistics, one a row is enough. */
static const int32_t *slots_at_row_ends(const Pass *pass, const Feed *feed) {
    REQUIRE(feed->count <= pass->spec.shape.slots);
    for (int32_t d = 0; d < pass->row->segments; d++) pass->slots[d] = -1;
    int32_t first = 0;
    for (int r = 0; r < feed->count; r++) {
        const Row *row = feed->rows[r];
        int32_t last = row->segments - 1;
        while (last >= 0 && row->starts[last] >= row->real_tokens) last--;
        if (last >= 0) pass->slots[first + last] = r;
        first += row->segments;
    }
    return pass->slots;
}

/* Moves every segment's tokens and targets one place to the left, for the next depth. */
static void shift_row(Row *row) {
    for (int32_t segment = 0; segment < row->segments; segment++) {
        const int32_t end = row->starts[segment + 1];
        for (int32_t t = row->starts[segment]; t < end; t++) {
            const bool inside = t + 1 < end;
            row->input_ids[t] = inside ? row->input_ids[t + 1] : 0;
            row->labels[t] = inside ? row->labels[t + 1] : 0;
            row->loss_mask[t] = inside && row->loss_mask[t + 1];
        }
    }
}

static void feed_predictions(const Pass *pass, const Feed *feed) {
    Row *row = pass->row;
    const size_t bytes = (size_t)row->length * sizeof(int32_t);
    for (int depth = 0; depth < pass->prediction_count; depth++) {
        const Prediction *p = &pass->predictions[depth];
        if (depth > 0) shift_row(row);
        program_upload(pass->program, p->ids, row->input_ids, bytes);
        if (p->labels) program_upload(pass->program, p->labels, row->labels, bytes);
        if (!p->d_logprob) continue;
        for (int32_t t = 0; t < row->length; t++) pass->weights[t] = row->loss_mask[t] ? -feed->loss_scales[depth] : 0;
        program_upload(pass->program, p->d_logprob, pass->weights, (size_t)row->length * sizeof(float));
    }
}

/* The slot that a part's borders give to a document, of which `own` is the slot in the whole batch. */
static int32_t slot_in_part(BorderForm form, int32_t own, bool is_first, bool is_last) {
    if (own < 0 && form.tallied) return -1;
    if (!form.relayed) return form.tallied ? own : -1;
    if (is_last) return SLOT_LEAVING;
    if (is_first) return SLOT_ENTERING;
    return own < 0 ? -1 : RELAY_SLOTS + own;
}

static void fill_part_borders(const Pass *pass, const Batch *part, const int32_t *whole_slots) {
    const Row *row = pass->row;
    const int32_t first = (int32_t)part->first, end = first + (int32_t)part->shape.tokens;
    Arena *arena = arena_new();
    int32_t *starts = ARENA_ARRAY(arena, int32_t, row->segments + 1);
    int32_t *past = ARENA_ARRAY(arena, int32_t, row->segments), *slots = ARENA_ARRAY(arena, int32_t, row->segments);
    int32_t count = 0;
    for (int32_t d = 0; d < row->segments; d++) {
        const int32_t from = row->starts[d], to = row->starts[d + 1];
        if (to <= first || from >= end) continue;
        starts[count] = (int32_t)max_i64(from - first, 0);
        past[count] = part->form.relayed ? (int32_t)max_i64(first - from, 0) : 0;
        slots[count] = slot_in_part(part->form, whole_slots && to <= end ? whole_slots[d] : -1, count == 0, to >= end);
        count++;
    }
    starts[count] = end - first;
    borders_fill(pass->borders, end - first, starts, count, past, slots);
    arena_free(arena);
}

static void upload_borders_and_clock(const Model *model, const Pass *pass, const Batch *part, const Feed *feed) {
    const DropoutClock clock = {.seed = model->seed, .first_token = (uint64_t)(feed->first_token + part->first)};
    program_upload(pass->program, part->borders, pass->borders, borders_bytes(part->shape.tokens));
    program_upload(pass->program, part->clock, &clock, sizeof clock);
}

static void feed_borders(const Model *model, const Pass *pass, const Feed *feed) {
    const Batch *whole = pass->batch->whole;
    const Row *row = pass->row;
    const int32_t *slots = whole->shape.layer_statistics ? slots_at_row_ends(pass, feed) : feed->slots;
    borders_fill(pass->borders, row->length, row->starts, row->segments, feed->past, slots);
    upload_borders_and_clock(model, pass, whole, feed);
    for (int64_t i = 0; i < whole->parts.count; i++) {
        fill_part_borders(pass, whole->parts.items[i], slots);
        upload_borders_and_clock(model, pass, whole->parts.items[i], feed);
    }
}

static void take_host_memory(Arena *arena, Pass *pass) {
    const int64_t tokens = pass->batch->whole->shape.tokens;
    pass->row = row_new(arena, (int32_t)tokens);
    if (pass->batch->replayed) row_keep_routes(arena, pass->row, width(pass->batch->replayed));
    pass->borders = arena_alloc(arena, borders_bytes(tokens));
    pass->is_real = ARENA_ARRAY(arena, int32_t, tokens);
    pass->slots = ARENA_ARRAY(arena, int32_t, tokens);
    pass->weights = ARENA_ARRAY(arena, float, tokens);
}

bool pass_feed(Model *model, Pass *pass, const Feed *feed, Error *err) {
    const Program *program = pass->program;
    const Batch *whole = pass->batch->whole;
    const Tensor *replayed = pass->batch->replayed;
    if (!program_load(pass->program, model->workspace, err)) return false;
    if (!pass->row) take_host_memory(model->arena, pass);
    join_rows(pass, feed);
    feed_borders(model, pass, feed);

    const Row *row = pass->row;
    const size_t bytes = (size_t)row->length * sizeof(int32_t);
    program_upload(program, whole->is_real, pass->is_real, bytes);
    program_upload(program, whole->auxiliary_scale, &feed->auxiliary_scale, sizeof(float));
    program_upload(program, whole->positions, row->positions, bytes);
    if (replayed) {
        program_upload(program, replayed, row->routes + pass->batch->first * row->route_width, tensor_bytes(replayed));
    }
    feed_predictions(pass, feed);
    return true;
}

bool pass_read_routes(const Model *model, const Pass *pass, int32_t *routes, int64_t tokens, Error *err) {
    const RouteShape shape = model->config->routes;
    const Batch *batch = pass->batch;
    const int64_t own = batch->shape.tokens, each_layer = own * shape.top_k, each_rank = each_layer * shape.layers;
    Arena *arena = arena_new();
    int32_t *by_rank = ARENA_ARRAY(arena, int32_t, batch->whole->shape.tokens * route_width(shape));
    int32_t *by_layer = by_rank + batch->first / own * each_rank;
    for (int64_t m = 0; m < shape.layers; m++) {
        if (!batch->chosen[m]) continue;
        program_download(pass->program, by_layer + m * each_layer, batch->chosen[m],
                         (size_t)each_layer * sizeof *routes);
    }
    const bool ok = model->device->wait(model->device, err);
    if (batch->context) host_gather(batch->context, by_rank, by_layer, (size_t)each_rank * sizeof *routes);
    for (int64_t t = 0; t < tokens; t++) {
        const int32_t *first_layer = by_rank + t / own * each_rank + t % own * shape.top_k;
        for (int64_t m = 0; m < shape.layers; m++) {
            if (!batch->chosen[m]) continue;
            memcpy(routes + (t * shape.layers + m) * shape.top_k, first_layer + m * each_layer,
                   (size_t)shape.top_k * sizeof *routes);
        }
    }
    arena_free(arena);
    return ok;
}

void pass_download_logprobs(const Pass *pass, float *logprobs, int64_t tokens, int64_t stride) {
    for (int depth = 0; depth < pass->prediction_count; depth++) {
        program_download(pass->program, logprobs + depth * stride, pass->predictions[depth].logprob,
                         (size_t)tokens * sizeof(float));
    }
}
