/* The scan of a decoding step: each document has one token, so the recurrence is run as it is written. */
#include "kernels/cpu/scan_chunk.h"

typedef struct Step {
    float *q, *k, *decay; /* [key_dim] */
    float *u;             /* [value_dim] */
    Tile spare_state;     /* for a document that has nowhere to keep its state */
} Step;

static Step step_take(TileSupply *supply, const Scan *op) {
    Step step;
    step.q = tile_take(supply, 1, op->key_dim).data;
    step.k = tile_take(supply, 1, op->key_dim).data;
    step.decay = tile_take(supply, 1, op->key_dim).data;
    step.u = tile_take(supply, 1, op->value_dim).data;
    step.spare_state = tile_take(supply, op->key_dim, op->value_dim);
    return step;
}

static void load_token(const Scan *op, Step step, int64_t t, int64_t head) {
    const int64_t keys = op->key_dim, column = scan_key_head(op, head) * keys;
    const float *q = float_row(op->q, t) + column, *k = float_row(op->k, t) + column, *g = float_row(op->log_decay, t);
    row_scale(step.q, q, op->scale * scan_normaliser(op, q), keys);
    row_scale(step.k, k, scan_normaliser(op, k), keys);
    for (int64_t c = 0; c < keys; c += LANES) {
        const Vec log_decay =
            scan_has_channel_gate(op) ? vec_load_part(g + head * keys + c, keys - c) : vec_splat(g[head]);
        vec_store(step.decay + c, vec_exp(log_decay));
    }
}

static void step_head(const Scan *op, Step step, int64_t t, int64_t head) {
    const Document *document = &op->borders.documents[t];
    const int64_t values = op->value_dim;
    const Tile before = scan_initial_state(op, op->initial_state, document, head);
    Tile after = scan_state(op, op->final_state, document->slot, head);
    if (!after.data) after = step.spare_state;
    const float *v = float_row(op->v, t) + head * values;
    float *o = float_row(op->o, t) + head * values;

    row_scale(step.u, v, 1, values);
    for (int64_t c = 0; op->rule == SCAN_DELTA && before.data && c < op->key_dim; c++) {
        row_add(step.u, tile_row(before, c), -step.k[c] * step.decay[c], values);
    }
    row_scale(step.u, step.u, float_row(op->beta, t)[head], values);

    row_scale(o, v, op->skip ? op->skip[head] : 0, values);
    for (int64_t c = 0; c < op->key_dim; c++) {
        const float q = step.q[c], k = step.k[c], decay = step.decay[c];
        for (int64_t j = 0; j < values; j += LANES) {
            Vec state = k * vec_load_part(step.u + j, values - j);
            if (before.data) state += decay * vec_load_part(tile_row(before, c) + j, values - j);
            vec_store_part(tile_row(after, c) + j, state, values - j);
            vec_add_to_part(o + j, q * state, values - j);
        }
    }
}

static void step_heads(const void *arguments, const Task *task) {
    const Scan *op = arguments;
    REQUIRE(task->workspace);
    const Step step = step_take(&(TileSupply){task->workspace}, op);
    for (int64_t item = task->first; item < task->end; item++) {
        load_token(op, step, item / op->value_heads, item % op->value_heads);
        step_head(op, step, item / op->value_heads, item % op->value_heads);
    }
}

void scan_step(Launch *launch, const Scan *op) {
    TileSupply measure = {0};
    step_take(&measure, op);
    Work work = work_on_rows(op->borders.tokens * op->value_heads, (int64_t)op->key_dim * op->value_dim);
    work.workspace = measure.used;
    run_tasks(launch, work, step_heads, op);
}
