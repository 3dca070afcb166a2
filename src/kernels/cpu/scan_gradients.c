/* The parallel stage of the scan's backward pass. A task takes one chunk of one key head, and its value heads in turn.
 * With S the entering state, dS the gradient of the leaving one, dP = dO U^T and dA = -(beta Z) U^T, over s < t:
 *     as a query:    from_start_t (S dO_t)         + sum over s of dP_ts k_s E_ts
 *     as a reader:   -from_start_t (S beta_t Z_t)  + sum over s of dA_ts k_s E_ts
 *     as a writer:   to_end_s (dS U_s)             + sum over t of (dP_ts q_t + dA_ts k_t) E_ts
 * dq is the first and dk the other two, each with P's diagonal besides. The diagonal meets no decay, so it is kept out
 * of the decay's gradient, where it would only cancel. */
#include "kernels/cpu/scan_backward.h"

typedef struct Stage {
    const Scan *op;
    const float *d_inner_states;
} Stage;

/* Gradients of [rows, keys], by the part that the token plays. */
typedef struct Roles {
    Tile query, reader, writer;
} Roles;

typedef struct Gradients {
    ScanChunk chunk; /* its `p` and `a` hold dP and dA */
    bool is_delta;
    int64_t values;               /* value_dim in whole vectors */
    Tile d_o, u, minus_beta_z;    /* [rows, values] */
    Tile state;                   /* [keys, values] */
    Tile transposed;              /* [values, rows or keys] */
    float *diagonal, *d_whole;    /* [rows], of dP; [keys] */
    Roles in_pairs, across_state; /* the second still lacks its decays */
    Tile dq, dk;                  /* summed over the value heads */
} Gradients;

static Gradients gradients_take(TileSupply *supply, const Scan *op) {
    Gradients g = {scan_chunk_take(supply, op), op->rule == SCAN_DELTA, whole_vectors(op->value_dim)};
    const int64_t keys = g.chunk.keys;
    Tile *const by_value[] = {&g.d_o, &g.u, &g.minus_beta_z};
    Tile *const by_key[] = {&g.in_pairs.query,
                            &g.in_pairs.reader,
                            &g.in_pairs.writer,
                            &g.across_state.query,
                            &g.across_state.reader,
                            &g.across_state.writer,
                            &g.dq,
                            &g.dk};
    for (size_t i = 0; i < COUNT(by_value); i++) *by_value[i] = tile_take(supply, CHUNK_TOKENS, g.values);
    for (size_t i = 0; i < COUNT(by_key); i++) *by_key[i] = tile_take(supply, CHUNK_TOKENS, keys);
    g.state = tile_take(supply, keys, g.values);
    g.transposed = tile_take(supply, g.values, max_i64(keys, CHUNK_TOKENS));
    g.diagonal = tile_take(supply, 1, CHUNK_TOKENS).data;
    g.d_whole = tile_take(supply, 1, keys).data;
    return g;
}

/* Loads the head's values, and writes d_beta = Z . X and dv = beta Z + skip dO. */
static void value_gradients(const Gradients *g, int64_t head) {
    const ScanChunk *chunk = &g->chunk;
    const Scan *op = chunk->op;
    const int64_t start = chunk->place.start, length = chunk->place.length, column = head * op->value_dim;
    const Tile x = g->u, z = g->minus_beta_z, dv = matrix_tile(op->dv, start, column);
    tile_load(g->d_o, matrix_tile(op->d_o, start, column), length, op->value_dim, chunk->rows);
    tile_load(x, matrix_tile(g->is_delta ? scan_kept_x(op) : op->v, start, column), length, op->value_dim, chunk->rows);
    tile_load(z, dv, length, op->value_dim, chunk->rows);
    for (int64_t t = 0; t < length; t++) {
        float_row(op->d_beta, start + t)[head] = row_dot(tile_row(z, t), tile_row(x, t), g->values);
        row_scale(tile_row(dv, t), tile_row(z, t), chunk->beta[t], op->value_dim);
        if (op->skip) row_add(tile_row(dv, t), tile_row(g->d_o, t), op->skip[head], op->value_dim);
    }
    scan_times_beta(chunk, g->u, 1, x, g->values);
    if (g->is_delta) scan_times_beta(chunk, g->minus_beta_z, -1, z, g->values);
}

/* y = x times the transposed state, or zeros without one. */
static void times_state(const Gradients *g, Tile y, Tile x, bool has_state) {
    const ScanChunk *chunk = &g->chunk;
    if (has_state) {
        tile_multiply(&(TileProduct){y, x, g->transposed, chunk->rows, chunk->keys, g->values});
    } else {
        tile_clear(y, chunk->rows, chunk->keys);
    }
}

static bool load_state_transposed(const Gradients *g, Tile state) {
    if (!state.data) return false;
    tile_load(g->state, state, g->chunk.op->key_dim, g->chunk.op->value_dim, g->chunk.keys);
    tile_transpose(g->transposed, g->state, g->chunk.keys, g->values);
    return true;
}

static void state_gradients(const Gradients *g, const float *d_inner_states, int64_t head) {
    const Scan *op = g->chunk.op;
    const Chunk place = g->chunk.place;
    const Document *document = &op->borders.documents[place.document];
    const Tile entering = place.offset > 0 ? scan_state(op, op->kept, place.start / CHUNK_TOKENS, head)
                                           : scan_initial_state(op, op->initial_state, document, head);
    const Tile d_leaving = place.offset + place.length < document->length
                               ? scan_state(op, d_inner_states, place.start / CHUNK_TOKENS + 1, head)
                               : scan_state(op, op->d_final_state, document->slot, head);

    const bool has_entering = load_state_transposed(g, entering);
    times_state(g, g->across_state.query, g->d_o, has_entering);
    if (g->is_delta) times_state(g, g->across_state.reader, g->minus_beta_z, has_entering);
    times_state(g, g->across_state.writer, g->u, load_state_transposed(g, d_leaving));

    row_clear(g->d_whole, g->chunk.keys);
    for (int64_t c = 0; entering.data && d_leaving.data && c < op->key_dim; c++) {
        g->d_whole[c] = row_dot(tile_row(entering, c), tile_row(d_leaving, c), op->value_dim);
    }
}

/* pairs = x U^T below the diagonal, given U^T; under a scalar gate, times E. The diagonal goes to g->diagonal. */
static void pair_gradient(const Gradients *g, Tile pairs, Tile x) {
    const int64_t rows = g->chunk.rows;
    const bool channel_gate = g->chunk.channel_gate;
    const Tile pair_decay = g->chunk.pair_decay;
    tile_multiply(&(TileProduct){pairs, x, g->transposed, rows, rows, g->values, .triangle = LOWER_C});
    for (int64_t t = 0; t < rows; t++) {
        g->diagonal[t] = tile_row(pairs, t)[t];
        for (int64_t s = 0; s < rows; s += LANES) {
            Vec pair = vec_load(tile_row(pairs, t) + s);
            if (!channel_gate) pair *= vec_load(tile_row(pair_decay, t) + s);
            vec_store(tile_row(pairs, t) + s, vec_keep(vec_first_lanes(t - s), pair));
        }
    }
}

static void through_scalar_pairs(const Gradients *g) {
    const ScanChunk *chunk = &g->chunk;
    const Roles roles = g->in_pairs;
    const int64_t rows = chunk->rows, keys = chunk->keys;
    tile_multiply(&(TileProduct){roles.query, chunk->p, chunk->k, rows, keys, rows, .triangle = LOWER_A});
    tile_multiply(
        &(TileProduct){roles.writer, chunk->p, chunk->q, rows, keys, rows, .transpose_a = true, .triangle = UPPER_A});
    if (!g->is_delta) return;
    tile_multiply(&(TileProduct){roles.reader, chunk->a, chunk->k, rows, keys, rows, .triangle = LOWER_A});
    tile_multiply(&(TileProduct){roles.writer, chunk->a, chunk->k, rows, keys, rows, .transpose_a = true,
                                 .accumulate = true, .triangle = UPPER_A});
}

/* Decays rows [from, end) of x across the block that starts at `block`. */
static void decay_across_block(const ScanChunk *chunk, Tile x, int64_t from, int64_t end, int64_t block) {
    for (int64_t c = 0; c < chunk->keys; c += LANES) {
        const Vec decay = vec_load(tile_row(chunk->lead, block + SCAN_BLOCK - 1) + c);
        for (int64_t t = from; t < end; t++) vec_store(tile_row(x, t) + c, decay * vec_load(tile_row(x, t) + c));
    }
}

static void through_pairs_between_blocks(const Gradients *g) {
    const ScanChunk *chunk = &g->chunk;
    const Roles roles = g->in_pairs;
    const int64_t rows = chunk->rows, keys = chunk->keys;
    const Tile earlier = scan_decayed(chunk, chunk->spare[0], 1, chunk->k, chunk->trail);
    for (int64_t t = 0; t < rows; t += SCAN_BLOCK) {
        tile_multiply(
            &(TileProduct){tile_at(roles.query, t, 0), tile_at(chunk->p, t, 0), earlier, SCAN_BLOCK, keys, t});
        tile_multiply(
            &(TileProduct){tile_at(roles.reader, t, 0), tile_at(chunk->a, t, 0), earlier, SCAN_BLOCK, keys, t});
        decay_across_block(chunk, earlier, 0, t, t);
    }
    const Tile later_q = scan_decayed(chunk, chunk->spare[0], 1, chunk->q, chunk->lead);
    const Tile later_k = scan_decayed(chunk, chunk->spare[1], 1, chunk->k, chunk->lead);
    for (int64_t t = rows; t > 0; t -= SCAN_BLOCK) {
        const int64_t s = t - SCAN_BLOCK;
        const Tile writer = tile_at(roles.writer, s, 0);
        tile_multiply(&(TileProduct){writer, tile_at(chunk->p, t, s), tile_at(later_q, t, 0), SCAN_BLOCK, keys,
                                     rows - t, .transpose_a = true});
        tile_multiply(&(TileProduct){writer, tile_at(chunk->a, t, s), tile_at(later_k, t, 0), SCAN_BLOCK, keys,
                                     rows - t, .transpose_a = true, .accumulate = true});
        decay_across_block(chunk, later_q, t, rows, s);
        decay_across_block(chunk, later_k, t, rows, s);
    }
    scan_decayed(chunk, roles.query, 1, roles.query, chunk->lead);
    scan_decayed(chunk, roles.reader, 1, roles.reader, chunk->lead);
    scan_decayed(chunk, roles.writer, 1, roles.writer, chunk->trail);
}

static void through_pairs_within_blocks(const Gradients *g) {
    const ScanChunk chunk = g->chunk;
    const Roles roles = g->in_pairs;
    for (int64_t t = 0; t < chunk.place.length; t++) {
        const float *dp = tile_row(chunk.p, t), *da = tile_row(chunk.a, t);
        for (int64_t c = 0; c < chunk.keys; c += LANES) {
            const Vec q = vec_load(tile_row(chunk.q, t) + c), k = vec_load(tile_row(chunk.k, t) + c);
            Vec decay = vec_splat(1), query = {0}, reader = {0};
            for (int64_t s = t - 1; s >= t - t % SCAN_BLOCK; s--) {
                decay *= vec_load(tile_row(chunk.decay, s + 1) + c);
                const Vec key = decay * vec_load(tile_row(chunk.k, s) + c);
                query += dp[s] * key;
                reader += da[s] * key;
                vec_add_to(tile_row(roles.writer, s) + c, decay * (dp[s] * q + da[s] * k));
            }
            vec_add_to(tile_row(roles.query, t) + c, query);
            vec_add_to(tile_row(roles.reader, t) + c, reader);
        }
    }
}

/* Adds the roles up into dq and dk, and writes d_log_decay. Token t's decay lies in `whole`, in to_end of the tokens
 * before it, in from_start of itself and those after it, and in E of the pairs that straddle it. */
static void gather_roles(const Gradients *g, int64_t head) {
    const ScanChunk *chunk = &g->chunk;
    const Scan *op = chunk->op;
    const int64_t length = chunk->place.length;
    const Tile d_decay = chunk->spare[0], d_sum = chunk->spare[1];
    for (int64_t c = 0; c < chunk->keys; c += LANES) {
        Vec before = vec_load(chunk->whole + c) * vec_load(g->d_whole + c), after = {0};
        for (int64_t t = 0; t < length; t++) {
            const int64_t at = t * g->dq.stride + c; /* all these tiles have one stride */
            const Vec q = vec_load(chunk->q.data + at), k = vec_load(chunk->k.data + at);
            const Vec from_start = scan_decay_at(chunk, chunk->from_start, t, c);
            const Vec query =
                vec_load(g->in_pairs.query.data + at) + from_start * vec_load(g->across_state.query.data + at);
            Vec reader = {0};
            if (g->is_delta) {
                reader =
                    vec_load(g->in_pairs.reader.data + at) + from_start * vec_load(g->across_state.reader.data + at);
            }
            const Vec pair_writer = vec_load(g->in_pairs.writer.data + at);
            const Vec state_writer =
                scan_decay_at(chunk, chunk->to_end, t, c) * vec_load(g->across_state.writer.data + at);
            vec_add_to(g->dq.data + at, query + g->diagonal[t] * k);
            vec_add_to(g->dk.data + at, reader + pair_writer + state_writer + g->diagonal[t] * q);
            vec_store(d_sum.data + at, q * query + k * (reader - pair_writer));
            vec_store(d_decay.data + at, before);
            before += k * state_writer;
        }
        for (int64_t t = length - 1; t >= 0; t--) {
            after += vec_load(tile_row(d_sum, t) + c);
            vec_add_to(tile_row(d_decay, t) + c, after);
        }
    }
    if (chunk->channel_gate) {
        tile_store(matrix_tile(op->d_log_decay, chunk->place.start, head * op->key_dim), d_decay, length, op->key_dim);
        return;
    }
    for (int64_t t = 0; t < length; t++) {
        float_row(op->d_log_decay, chunk->place.start + t)[head] = row_sum(tile_row(d_decay, t), chunk->keys);
    }
}

/* Carries the gradient of a normalised and scaled head of q or k back to the head as it was given. */
static void store_key_gradient(const ScanChunk *chunk, Tile dx, Tile gradient, Tile x, float scale) {
    const Scan *op = chunk->op;
    float normalisers[CHUNK_TOKENS], along[CHUNK_TOKENS];
    for (int64_t t = 0; t < chunk->place.length; t++) {
        normalisers[t] = scan_normaliser(op, tile_row(x, t));
        along[t] = op->normalise_qk ? row_dot(tile_row(gradient, t), tile_row(x, t), op->key_dim) : 0;
    }
    for (int64_t t = 0; t < chunk->place.length; t++) {
        row_add(tile_row(gradient, t), tile_row(x, t), -along[t] * normalisers[t] * normalisers[t], op->key_dim);
        row_scale(tile_row(dx, t), tile_row(gradient, t), scale * normalisers[t], op->key_dim);
    }
}

static void chunk_gradients(const void *arguments, const Task *task) {
    const Stage *stage = arguments;
    const Scan *op = stage->op;
    const int64_t key_head = task->index % op->key_heads, sharers = op->value_heads / op->key_heads;
    Gradients g = gradients_take(&(TileSupply){task->workspace}, op);
    ScanChunk *chunk = &g.chunk;
    scan_load_keys(chunk, op->borders.chunks[task->index / op->key_heads], key_head);
    tile_clear(g.dq, chunk->rows, chunk->keys);
    tile_clear(g.dk, chunk->rows, chunk->keys);

    for (int64_t head = key_head * sharers; head < (key_head + 1) * sharers; head++) {
        scan_load_gates(chunk, head);
        value_gradients(&g, head);
        state_gradients(&g, stage->d_inner_states, head);
        tile_transpose(g.transposed, g.u, chunk->rows, g.values);
        if (g.is_delta) pair_gradient(&g, chunk->a, g.minus_beta_z);
        pair_gradient(&g, chunk->p, g.d_o); /* last, so that its diagonal stays */
        if (chunk->channel_gate) {
            through_pairs_between_blocks(&g);
            through_pairs_within_blocks(&g);
        } else {
            through_scalar_pairs(&g);
        }
        gather_roles(&g, head);
    }
    const int64_t start = chunk->place.start, column = key_head * op->key_dim;
    store_key_gradient(chunk, matrix_tile(op->dq, start, column), g.dq, matrix_tile(op->q, start, column), op->scale);
    store_key_gradient(chunk, matrix_tile(op->dk, start, column), g.dk, matrix_tile(op->k, start, column), 1);
}

void scan_chunk_gradients(Launch *launch, const Scan *op, const float *d_inner_states) {
    TileSupply measure = {0};
    gradients_take(&measure, op);
    const int64_t chunks = launch->measuring ? 0 : op->borders.counts->chunks;
    const Stage stage = {op, d_inner_states};
    run_tasks(launch, (Work){.items = chunks * op->key_heads, .workspace = measure.used}, chunk_gradients, &stage);
}
