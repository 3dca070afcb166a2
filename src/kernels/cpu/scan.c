/* The chunked scan, forward. A task walks one head through one document, with the state in its workspace.
 * The formulas are in scan_chunk.h. */
#include "kernels/cpu/scan_chunk.h"

typedef struct Forward {
    const Scan *op;
    ScanSlicing slicing;
} Forward;

typedef struct Walk {
    ScanChunk chunk;
    ScanSlice slice;
    Tile state; /* [keys, width] */
    bool has_state;
    Tile x, u, o; /* [rows, width] */
} Walk;

static Walk walk_take(TileSupply *supply, const Scan *op) {
    Walk walk = {.chunk = scan_chunk_take(supply, op)};
    walk.state = tile_take(supply, walk.chunk.keys, op->value_dim);
    walk.x = tile_take(supply, CHUNK_TOKENS, op->value_dim);
    walk.u = tile_take(supply, CHUNK_TOKENS, op->value_dim);
    walk.o = tile_take(supply, CHUNK_TOKENS, op->value_dim);
    return walk;
}

/* y += sign * (x from_start) S */
static void add_state_reading(const Walk *walk, Tile y, float sign, Tile x) {
    const ScanChunk *chunk = &walk->chunk;
    if (!walk->has_state) return;
    const Tile decayed = scan_decayed(chunk, chunk->spare[0], sign, x, chunk->from_start);
    tile_multiply(
        &(TileProduct){y, decayed, walk->state, chunk->rows, walk->slice.width, chunk->keys, .accumulate = true});
}

static void write_outputs(const Walk *walk) {
    const ScanChunk *chunk = &walk->chunk;
    const Scan *op = chunk->op;
    const ScanSlice slice = walk->slice;
    const int64_t start = chunk->place.start, length = chunk->place.length, rows = chunk->rows;
    const Tile v = matrix_tile(op->v, start, slice.column);
    tile_load(walk->x, v, length, slice.count, rows);
    if (op->rule == SCAN_DELTA) {
        add_state_reading(walk, walk->x, -1, chunk->k);
        scan_substitute(chunk, false, walk->x, walk->u, slice.width);
        if (op->kept) tile_store(matrix_tile(scan_kept_x(op), start, slice.column), walk->x, length, slice.count);
    }
    scan_times_beta(chunk, walk->u, 1, walk->x, slice.width);

    tile_multiply(&(TileProduct){walk->o, chunk->p, walk->u, rows, slice.width, rows, .triangle = LOWER_A});
    add_state_reading(walk, walk->o, 1, chunk->q);
    for (int64_t t = 0; op->skip && t < length; t++) {
        row_add(tile_row(walk->o, t), tile_row(v, t), op->skip[slice.head], slice.count);
    }
    tile_store(matrix_tile(op->o, start, slice.column), walk->o, length, slice.count);
}

static void advance_state(Walk *walk) {
    const ScanChunk *chunk = &walk->chunk;
    if (walk->has_state) scan_decay_state(chunk, walk->state, walk->slice.width);
    const Tile k = scan_decayed(chunk, chunk->spare[0], 1, chunk->k, chunk->to_end);
    tile_multiply(&(TileProduct){walk->state, k, walk->u, chunk->keys, walk->slice.width, chunk->rows,
                                 .transpose_a = true, .accumulate = walk->has_state});
    walk->has_state = true;
}

static void walk_document(const void *arguments, const Task *task) {
    const Forward *forward = arguments;
    const Scan *op = forward->op;
    const ScanSlice slice = scan_slice(op, forward->slicing, task->index);
    const Document *document = slice.document;
    Walk walk = walk_take(&(TileSupply){task->workspace}, op);
    walk.slice = slice;

    const Tile initial = scan_initial_state(op, op->initial_state, document, slice.head);
    walk.has_state = initial.data;
    if (walk.has_state)
        tile_load(walk.state, tile_at(initial, 0, slice.first), op->key_dim, slice.count, walk.chunk.keys);

    const int64_t chunks = ceil_div(document->length, CHUNK_TOKENS);
    for (int64_t i = 0; i < chunks; i++) {
        const Chunk place = op->borders.chunks[document->first_chunk + i];
        scan_load_keys(&walk.chunk, place, scan_key_head(op, slice.head));
        scan_load_gates(&walk.chunk, slice.head);
        scan_form_pairs(&walk.chunk);
        write_outputs(&walk);

        const bool last = i == chunks - 1;
        const Tile saved = last ? scan_state(op, op->final_state, document->slot, slice.head)
                                : scan_state(op, op->kept, place.start / CHUNK_TOKENS + 1, slice.head);
        if (!last || saved.data) advance_state(&walk);
        if (saved.data) tile_store(tile_at(saved, 0, slice.first), walk.state, op->key_dim, slice.count);
    }
}

size_t cpu_scan_kept_bytes(const Scan *op) {
    const int64_t x_floats = op->rule == SCAN_DELTA ? op->borders.tokens * op->value_heads * op->value_dim : 0;
    return (size_t)(scan_inner_state_floats(op) + x_floats) * sizeof(float);
}

void cpu_scan(Launch *launch, const Scan *op) {
    if (op->borders.longest == 1 && !op->kept) {
        scan_step(launch, op);
        return;
    }
    TileSupply measure = {0};
    walk_take(&measure, op);
    const Forward forward = {op, scan_slicing(launch, op)};
    run_tasks(launch, (Work){.items = forward.slicing.tasks, .workspace = measure.used}, walk_document, &forward);
}
