/* The sequential stage of the scan's backward pass. With dS the gradient of the state that leaves a chunk:
 *     Z = P^T dO + (K to_end) dS - A^T beta Z
 *     dS <- whole dS + (Q from_start)^T dO - (K from_start)^T beta Z
 * The additive rule lacks the last term of each. */
#include "kernels/cpu/scan_backward.h"

typedef struct Backward {
    const Scan *op;
    ScanSlicing slicing;
    float *d_inner_states;
} Backward;

typedef struct WalkBack {
    ScanChunk chunk;
    ScanSlice slice;
    Tile d_state; /* [keys, width] */
    bool has_d_state;
    Tile d_o, z, minus_beta_z; /* [rows, width] */
} WalkBack;

static WalkBack walk_back_take(TileSupply *supply, const Scan *op) {
    WalkBack walk = {.chunk = scan_chunk_take(supply, op)};
    walk.d_state = tile_take(supply, walk.chunk.keys, op->value_dim);
    walk.d_o = tile_take(supply, CHUNK_TOKENS, op->value_dim);
    walk.z = tile_take(supply, CHUNK_TOKENS, op->value_dim);
    walk.minus_beta_z = tile_take(supply, CHUNK_TOKENS, op->value_dim);
    return walk;
}

static void write_z(const WalkBack *walk) {
    const ScanChunk *chunk = &walk->chunk;
    const Scan *op = chunk->op;
    const ScanSlice slice = walk->slice;
    const int64_t start = chunk->place.start, length = chunk->place.length, rows = chunk->rows;
    tile_load(walk->d_o, matrix_tile(op->d_o, start, slice.column), length, slice.count, rows);
    tile_multiply(&(TileProduct){walk->z, chunk->p, walk->d_o, rows, slice.width, rows, .transpose_a = true,
                                 .triangle = UPPER_A});
    if (walk->has_d_state) {
        const Tile k = scan_decayed(chunk, chunk->spare[0], 1, chunk->k, chunk->to_end);
        tile_multiply(&(TileProduct){walk->z, k, walk->d_state, rows, slice.width, chunk->keys, .accumulate = true});
    }
    if (op->rule == SCAN_DELTA) scan_substitute(chunk, true, walk->z, walk->minus_beta_z, slice.width);
    tile_store(matrix_tile(op->dv, start, slice.column), walk->z, length, slice.count);
}

/* dS += (x from_start)^T gradient */
static void add_reading_gradient(WalkBack *walk, Tile x, Tile gradient) {
    const ScanChunk *chunk = &walk->chunk;
    const Tile decayed = scan_decayed(chunk, chunk->spare[0], 1, x, chunk->from_start);
    tile_multiply(&(TileProduct){walk->d_state, decayed, gradient, chunk->keys, walk->slice.width, chunk->rows,
                                 .transpose_a = true, .accumulate = walk->has_d_state});
    walk->has_d_state = true;
}

static void walk_document_back(const void *arguments, const Task *task) {
    const Backward *backward = arguments;
    const Scan *op = backward->op;
    const ScanSlice slice = scan_slice(op, backward->slicing, task->index);
    const Document *document = slice.document;
    WalkBack walk = walk_back_take(&(TileSupply){task->workspace}, op);
    walk.slice = slice;

    const Tile final = scan_state(op, op->d_final_state, document->slot, slice.head);
    walk.has_d_state = final.data;
    if (final.data) tile_load(walk.d_state, tile_at(final, 0, slice.first), op->key_dim, slice.count, walk.chunk.keys);

    for (int64_t i = ceil_div(document->length, CHUNK_TOKENS) - 1; i >= 0; i--) {
        const Chunk place = op->borders.chunks[document->first_chunk + i];
        scan_load_keys(&walk.chunk, place, scan_key_head(op, slice.head));
        scan_load_gates(&walk.chunk, slice.head);
        scan_form_pairs(&walk.chunk);
        write_z(&walk);

        const Tile saved = i > 0 ? scan_state(op, backward->d_inner_states, place.start / CHUNK_TOKENS, slice.head)
                                 : scan_initial_state(op, op->d_initial_state, document, slice.head);
        if (!saved.data) return;
        if (walk.has_d_state) scan_decay_state(&walk.chunk, walk.d_state, slice.width);
        add_reading_gradient(&walk, walk.chunk.q, walk.d_o);
        if (op->rule == SCAN_DELTA) add_reading_gradient(&walk, walk.chunk.k, walk.minus_beta_z);
        tile_store(tile_at(saved, 0, slice.first), walk.d_state, op->key_dim, slice.count);
    }
}

static void sum_skip_gradient(const void *arguments, const Task *task) {
    const Scan *op = arguments;
    for (int64_t t = task->first; t < task->end; t++) {
        const float *v = float_row(op->v, t), *d_o = float_row(op->d_o, t);
        for (int64_t head = 0; head < op->value_heads; head++) {
            task->sums[0][head] += row_dot(v + head * op->value_dim, d_o + head * op->value_dim, op->value_dim);
        }
    }
}

void cpu_scan_backward(Launch *launch, const Scan *op) {
    if (op->d_skip) {
        Work work = work_on_rows(op->v.rows, op->v.cols);
        work.sums[0] = (WorkSum){op->d_skip, op->value_heads};
        run_tasks(launch, work, sum_skip_gradient, op);
    }
    TileSupply measure = {0};
    walk_back_take(&measure, op);
    const Backward backward = {op, scan_slicing(launch, op), scratch_floats(launch, scan_inner_state_floats(op))};
    run_tasks(launch, (Work){.items = backward.slicing.tasks, .workspace = measure.used}, walk_document_back,
              &backward);
    scan_chunk_gradients(launch, op, backward.d_inner_states);
}
