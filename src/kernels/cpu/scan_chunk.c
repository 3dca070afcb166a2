#include "kernels/cpu/scan_chunk.h"

enum { SLICE_MULTIPLE = 2 * LANES };

/* Each slice forms A and P again, so a head is cut only for threads that would have nothing to do. */
ScanSlicing scan_slicing(const Launch *launch, const Scan *op) {
    if (launch->measuring) return (ScanSlicing){0};
    const int64_t heads = (int64_t)op->borders.counts->documents * op->value_heads;
    const int64_t wanted = max_i64(1, launch->device->threads / max_i64(1, heads));
    const int64_t width = round_up(ceil_div(op->value_dim, wanted), SLICE_MULTIPLE);
    const int64_t per_head = ceil_div(op->value_dim, width);
    return (ScanSlicing){heads * per_head, per_head, width};
}

ScanSlice scan_slice(const Scan *op, ScanSlicing slicing, int64_t task) {
    ScanSlice slice = {.document = &op->borders.documents[task / slicing.per_head / op->value_heads],
                       .head = task / slicing.per_head % op->value_heads,
                       .first = task % slicing.per_head * slicing.width};
    slice.count = min_i64(slicing.width, op->value_dim - slice.first);
    slice.column = slice.head * op->value_dim + slice.first;
    slice.width = whole_vectors(slice.count);
    return slice;
}

ScanChunk scan_chunk_take(TileSupply *supply, const Scan *op) {
    ScanChunk chunk = {op, scan_has_channel_gate(op), whole_vectors(op->key_dim)};
    Tile *const by_key[] = {&chunk.q, &chunk.k, &chunk.spare[0], &chunk.spare[1]};
    Tile *const decays[] = {&chunk.decay, &chunk.from_start, &chunk.to_end, &chunk.lead, &chunk.trail};
    Tile *const pairs[] = {&chunk.pair_decay, &chunk.a, &chunk.p};
    for (size_t i = 0; i < COUNT(by_key); i++) *by_key[i] = tile_take(supply, CHUNK_TOKENS, chunk.keys);
    for (size_t i = 0; i < COUNT(decays); i++) {
        *decays[i] =
            chunk.channel_gate ? tile_take(supply, CHUNK_TOKENS, chunk.keys) : tile_take(supply, 1, CHUNK_TOKENS);
    }
    for (size_t i = 0; i < COUNT(pairs); i++) *pairs[i] = tile_take(supply, CHUNK_TOKENS, CHUNK_TOKENS);
    chunk.spare_transposed = tile_take(supply, chunk.keys, CHUNK_TOKENS);
    chunk.beta = tile_take(supply, 1, CHUNK_TOKENS).data;
    chunk.whole = tile_take(supply, 1, chunk.keys).data;
    return chunk;
}

static void load_normalised(const ScanChunk *chunk, Tile y, Matrix x, int64_t key_head, float scale) {
    const Scan *op = chunk->op;
    tile_load(y, matrix_tile(x, chunk->place.start, key_head * op->key_dim), chunk->place.length, op->key_dim,
              chunk->rows);
    if (!op->normalise_qk && scale == 1) return;
    float factors[CHUNK_TOKENS]; /* in a pass of their own, so that the square roots overlap */
    for (int64_t t = 0; t < chunk->place.length; t++) factors[t] = scale * scan_normaliser(op, tile_row(y, t));
    for (int64_t t = 0; t < chunk->place.length; t++)
        row_scale(tile_row(y, t), tile_row(y, t), factors[t], chunk->keys);
}

void scan_load_keys(ScanChunk *chunk, Chunk place, int64_t key_head) {
    chunk->place = place;
    chunk->rows = round_up(place.length, SCAN_ROW_MULTIPLE);
    load_normalised(chunk, chunk->q, chunk->op->q, key_head, chunk->op->scale);
    load_normalised(chunk, chunk->k, chunk->op->k, key_head, 1);
}

static void exponentiate(float *x, int64_t count) {
    for (int64_t j = 0; j < count; j += LANES) vec_store(x + j, vec_exp(vec_load(x + j)));
}

static void load_scalar_gate(const ScanChunk *chunk, int64_t head) {
    const int64_t rows = chunk->rows;
    float *decay = chunk->decay.data, before = 0, after = 0;
    for (int64_t t = 0; t < rows; t++) {
        decay[t] = t < chunk->place.length ? float_row(chunk->op->log_decay, chunk->place.start + t)[head] : 0;
        before += decay[t];
        chunk->from_start.data[t] = before;
    }
    for (int64_t t = rows - 1; t >= 0; t--) {
        chunk->to_end.data[t] = after;
        after += decay[t];
    }
    exponentiate(decay, rows);
    exponentiate(chunk->from_start.data, rows);
    exponentiate(chunk->to_end.data, rows);

    const Tile pair_decay = chunk->pair_decay;
    for (int64_t s = 0; s < rows; s += LANES) {
        Vec e = {0};
        for (int64_t t = 0; t < rows; t++) {
            e = vec_select(vec_lane_numbers() == (int32_t)(t - s), vec_splat(1), e * decay[t]);
            vec_store(tile_row(pair_decay, t) + s, e);
        }
    }
}

static void load_channel_gate(const ScanChunk *chunk, int64_t head) {
    const Scan *op = chunk->op;
    const Tile log_decay = matrix_tile(op->log_decay, chunk->place.start, head * op->key_dim);
    tile_load(chunk->decay, log_decay, chunk->place.length, op->key_dim, chunk->rows);
    for (int64_t c = 0; c < chunk->keys; c += LANES) {
        Vec before = {0}, lead = {0}, trail = {0}, to_end = vec_splat(1);
        for (int64_t t = 0; t < chunk->rows; t++) {
            const Vec g = vec_load(tile_row(chunk->decay, t) + c), decay = vec_exp(g);
            before += g;
            lead = t % SCAN_BLOCK == 0 ? decay : lead * decay;
            vec_store(tile_row(chunk->decay, t) + c, decay);
            vec_store(tile_row(chunk->lead, t) + c, lead);
            vec_store(tile_row(chunk->from_start, t) + c, vec_exp(before));
        }
        for (int64_t t = chunk->rows - 1; t >= 0; t--) {
            if (t % SCAN_BLOCK == SCAN_BLOCK - 1) trail = vec_splat(1);
            vec_store(tile_row(chunk->trail, t) + c, trail);
            vec_store(tile_row(chunk->to_end, t) + c, to_end);
            trail *= vec_load(tile_row(chunk->decay, t) + c);
            to_end *= vec_load(tile_row(chunk->decay, t) + c);
        }
    }
}

void scan_load_gates(ScanChunk *chunk, int64_t head) {
    for (int64_t t = 0; t < chunk->rows; t++) {
        chunk->beta[t] = t < chunk->place.length ? float_row(chunk->op->beta, chunk->place.start + t)[head] : 0;
    }
    if (chunk->channel_gate) {
        load_channel_gate(chunk, head);
    } else {
        load_scalar_gate(chunk, head);
    }
    for (int64_t c = 0; c < chunk->keys; c += LANES) {
        vec_store(chunk->whole + c, scan_decay_at(chunk, chunk->from_start, chunk->rows - 1, c));
    }
}

Tile scan_decayed(const ScanChunk *chunk, Tile y, float sign, Tile x, Tile decay) {
    for (int64_t t = 0; t < chunk->rows; t++) {
        for (int64_t c = 0; c < chunk->keys; c += LANES) {
            vec_store(tile_row(y, t) + c, sign * scan_decay_at(chunk, decay, t, c) * vec_load(tile_row(x, t) + c));
        }
    }
    return y;
}

void scan_times_beta(const ScanChunk *chunk, Tile y, float sign, Tile x, int64_t width) {
    for (int64_t t = 0; t < chunk->rows; t++) row_scale(tile_row(y, t), tile_row(x, t), sign * chunk->beta[t], width);
}

void scan_decay_state(const ScanChunk *chunk, Tile state, int64_t width) {
    for (int64_t c = 0; c < chunk->keys; c++) row_scale(tile_row(state, c), tile_row(state, c), chunk->whole[c], width);
}

/* pairs = (x K^T) E, given K^T. */
static void form_scalar_pairs(const ScanChunk *chunk, Tile pairs, Tile x, Tile keys_transposed) {
    const int64_t rows = chunk->rows;
    const Tile pair_decay = chunk->pair_decay;
    tile_multiply(&(TileProduct){pairs, x, keys_transposed, rows, rows, chunk->keys, .triangle = LOWER_C});
    for (int64_t t = 0; t < rows; t++) {
        for (int64_t s = 0; s < rows; s += LANES) {
            const Vec decayed = vec_load(tile_row(pairs, t) + s) * vec_load(tile_row(pair_decay, t) + s);
            vec_store(tile_row(pairs, t) + s, vec_keep(vec_first_lanes(t + 1 - s), decayed));
        }
    }
}

/* The pairs of a channel gate within the block that starts at `first`, and the zeros to their right. */
static void form_pairs_within(const ScanChunk *chunk, int64_t first, float *decayed_key) {
    const int64_t keys = chunk->keys;
    for (int64_t t = first; t < first + SCAN_BLOCK; t++) {
        row_clear(tile_row(chunk->p, t) + t, chunk->rows - t);
        row_clear(tile_row(chunk->a, t) + t, chunk->rows - t);
    }
    for (int64_t s = first; s < first + SCAN_BLOCK; s++) {
        const float *key = tile_row(chunk->k, s);
        tile_row(chunk->p, s)[s] = row_dot(tile_row(chunk->q, s), key, keys);
        for (int64_t t = s + 1; t < first + SCAN_BLOCK; t++, key = decayed_key) {
            const float *q = tile_row(chunk->q, t), *k = tile_row(chunk->k, t), *decay = tile_row(chunk->decay, t);
            Vec p = {0}, a = {0};
            for (int64_t c = 0; c < keys; c += LANES) {
                const Vec decayed = vec_load(key + c) * vec_load(decay + c);
                vec_store(decayed_key + c, decayed);
                p += decayed * vec_load(q + c);
                a += decayed * vec_load(k + c);
            }
            tile_row(chunk->p, t)[s] = vec_sum(p);
            tile_row(chunk->a, t)[s] = vec_sum(a);
        }
    }
}

/* Between blocks, E_ts = lead_t * (the whole blocks between) * trail_s, which folds into a product's operands. */
static void form_channel_pairs(const ScanChunk *chunk) {
    const int64_t keys = chunk->keys;
    const Tile earlier = chunk->spare_transposed; /* the keys before the block, decayed up to it */
    tile_transpose(earlier, scan_decayed(chunk, chunk->spare[0], 1, chunk->k, chunk->trail), chunk->rows, keys);
    const Tile q = scan_decayed(chunk, chunk->spare[0], 1, chunk->q, chunk->lead);
    const Tile k = scan_decayed(chunk, chunk->spare[1], 1, chunk->k, chunk->lead);
    for (int64_t first = 0; first < chunk->rows; first += SCAN_BLOCK) {
        const int64_t cols = whole_vectors(first);
        tile_multiply(
            &(TileProduct){tile_at(chunk->p, first, 0), tile_at(q, first, 0), earlier, SCAN_BLOCK, cols, keys});
        tile_multiply(
            &(TileProduct){tile_at(chunk->a, first, 0), tile_at(k, first, 0), earlier, SCAN_BLOCK, cols, keys});
        form_pairs_within(chunk, first, q.data); /* the first block's rows of q are spent */
        const float *block_decay = tile_row(chunk->lead, first + SCAN_BLOCK - 1);
        for (int64_t c = 0; c < keys; c++) row_scale(tile_row(earlier, c), tile_row(earlier, c), block_decay[c], first);
    }
}

void scan_form_pairs(const ScanChunk *chunk) {
    if (chunk->channel_gate) {
        form_channel_pairs(chunk);
        return;
    }
    tile_transpose(chunk->spare_transposed, chunk->k, chunk->rows, chunk->keys);
    form_scalar_pairs(chunk, chunk->p, chunk->q, chunk->spare_transposed);
    if (chunk->op->rule == SCAN_DELTA) form_scalar_pairs(chunk, chunk->a, chunk->k, chunk->spare_transposed);
}

/* The tiles start at the block. A's diagonal is never read. */
SPECIALISED void substitute_block(Tile a, const float *beta, bool transposed, Tile x, Tile minus_beta_x,
                                  int64_t width) {
    for (int64_t j = 0; j < width; j += LANES) {
        Vec solved[SCAN_BLOCK];
#pragma GCC unroll 8
        for (int step = 0; step < SCAN_BLOCK; step++) {
            const int t = transposed ? SCAN_BLOCK - 1 - step : step;
            Vec sum = vec_load(tile_row(x, t) + j);
#pragma GCC unroll 8
            for (int before = 0; before < step; before++) {
                const float weight = transposed ? tile_row(a, SCAN_BLOCK - 1 - before)[t] : tile_row(a, t)[before];
                sum += weight * solved[before];
            }
            solved[step] = -beta[t] * sum;
            vec_store(tile_row(x, t) + j, sum);
            vec_store(tile_row(minus_beta_x, t) + j, solved[step]);
        }
    }
}

void scan_substitute(const ScanChunk *chunk, bool transposed, Tile x, Tile minus_beta_x, int64_t width) {
    for (int64_t done = 0; done < chunk->rows; done += SCAN_BLOCK) {
        const int64_t first = transposed ? chunk->rows - done - SCAN_BLOCK : done;
        const int64_t solved = transposed ? first + SCAN_BLOCK : 0; /* the first of the rows that are done */
        const Tile block = tile_at(x, first, 0), results = tile_at(minus_beta_x, first, 0);
        const Tile weights = transposed ? tile_at(chunk->a, solved, first) : tile_at(chunk->a, first, solved);
        tile_multiply(&(TileProduct){block, weights, tile_at(minus_beta_x, solved, 0), SCAN_BLOCK, width, done,
                                     .transpose_a = transposed, .accumulate = true});
        const Tile diagonal = tile_at(chunk->a, first, first);
        if (transposed) {
            substitute_block(diagonal, chunk->beta + first, true, block, results, width);
        } else {
            substitute_block(diagonal, chunk->beta + first, false, block, results, width);
        }
    }
}
