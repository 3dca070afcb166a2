/* The chunked scan on tensor cores: what its kernels hand to each other, and their common tools.
 *
 * In one chunk of one head, with q and k normalised, q scaled, the write key w = beta k, y_t the sum of log_decay from
 * the chunk's start to t, and E_ts = exp(y_t - y_s):
 *     A_ts = sum(k_t w_s E_ts), s < t       P_ts = sum(q_t w_s E_ts), s <= t       T = (I + A)^-1
 *     Q+ = q exp(y)        K+ = k exp(y)        W- = w exp(y_last - y)             D = exp(y_last)
 *     X = V - K+ S         R = T X              O = Q+ S + M X, with M = P T       S <- D S + W-^T R
 * The additive rule has R = X = V and M = P. scan_prepare.cu makes T and M for all chunks at once, scan_walk.cu carries
 * S or its gradient through each document, and the kernels of scan_gradients.cuh find the other gradients for all
 * chunks at once.
 *
 * Where keys repeat, each row of R takes back the one before, so a sum over R is far smaller than its terms and
 * magnifies their rounding. That is why O is not found as P R, and why some operands have a low part (low_part). */
#pragma once

#include <initializer_list>

#include "kernels/cuda/scan.cuh"
#include "kernels/cuda/tile.cuh"

enum ScanForm { SCALAR_DELTA, CHANNEL_DELTA, ADDITIVE };

constexpr int CHUNK = CHUNK_TOKENS;
constexpr int SIDE = 16, BLOCKS = CHUNK / SIDE; /* a chunk's tokens go in blocks of a fragment's side */
constexpr int SLICE = 64;                       /* value columns go in slices, which are independent */
constexpr int FRAGMENT_WORDS = 4 * WARP;
constexpr int PANEL_KEYS = 128, MOST_KEYS = 2 * PANEL_KEYS; /* the gradients take a panel of key channels at a time */
constexpr int HOPPER_KEYS = 128;                            /* the heads of scan_hopper.cuh */

/* Heads are padded with zeros to this many key channels: the KEYS of the kernels. */
inline int padded_keys(const Scan &op) {
    return op.key_dim <= 64 ? 64 : op.key_dim <= PANEL_KEYS ? PANEL_KEYS : MOST_KEYS;
}

template <int KEYS>
constexpr int PANEL_OF = KEYS < PANEL_KEYS ? KEYS : PANEL_KEYS;

/* No block of the portable kernels needs more. */
constexpr size_t shared_bytes_needed(int keys, int form) {
    return keys > PANEL_KEYS && form == CHANNEL_DELTA ? 136 << 10 : LEAST_SHARED_LIMIT;
}

inline int slice_count(const Scan &op) {
    return (op.value_dim + SLICE - 1) / SLICE;
}

inline ScanForm form_of(const Scan &op) {
    if (op.rule == SCAN_ADDITIVE) return ADDITIVE;
    return scan_has_channel_gate(&op) ? CHANNEL_DELTA : SCALAR_DELTA;
}

/* Of one token and value head. Sums of log_decay are in base 2 throughout. */
struct alignas(16) Gate {
    float y; /* of a scalar gate, and else 0 */
    float beta;
    float q_norm, k_norm; /* inverse_norm */
};

/* What is laid out by token takes the same room however short the chunks are. The rows of every matrix but those of a
 * scalar gate and beta are aligned to 16 bytes and less than 2^32 bytes apart, and heads are whole packs wide. */
struct Chunked {
    Scan op;
    int members, slices, panels; /* heads_per_key, slice_count, and those of padded_keys */
    /* Whether only the first chunk of each pair in a document has a saved state, at half its place, and R is not kept.
     * scan_hopper_feed.cuh finds both again. */
    bool paired;
    Gate *gates; /* [value_heads, tokens] */
    /* [tokens, value_heads * CHUNK]: of each chunk, T below the diagonal and M^T on and above it. Under the additive
     * rule it is [tokens, key_heads * CHUNK], and lacks E and beta, which cost less to apply than to move. */
    Matrix mixing;
    Matrix residuals, low_residuals; /* R and the delta rule's low part of it, like v. Optional in the forward pass. */
    /* S^T and its gradient between chunks, as fragments of a: [border places, value_heads, slices, panels,
     * SLICE / SIDE, a panel's keys / SIDE, FRAGMENT_WORDS]. Optional in the forward pass. */
    uint32_t *states, *d_states;
    /* Of a channel gate: Q+, K+ and W-, [tokens, value_heads * key_dim]. W- lacks beta and the norm, so that a channel
     * which does not decay is not rounded again. */
    Matrix queries, read_keys, write_keys;
    float *decays;        /* of a channel gate: D, [border places, value_heads, key_dim] */
    float *skip_products; /* optional, of the additive rule: v . d_o, [tokens, value_heads] */
    /* With several panels: the one whose gradients are being found, and dq and dk in fp32 with the norms held fixed. */
    int panel;
    Matrix wide_dq, wide_dk;
};

void prepare_chunks(Launch *launch, const Chunked &scan);
void walk_chunks(Launch *launch, const Chunked &scan, bool backward);
void scalar_gradients(Launch *launch, const Chunked &scan);
void channel_gradients(Launch *launch, const Chunked &scan);
void pass_norms(Launch *launch, const Chunked &scan);
void hopper_walk(Launch *launch, const Chunked &scan, bool backward);
void hopper_gradients(Launch *launch, const Chunked &scan);

/* Whether a chunk is the second of a pair. */
__device__ __forceinline__ bool follows(const Chunk &chunk) {
    return chunk.offset & CHUNK;
}

template <int VALUE>
using Constant = std::integral_constant<int, VALUE>;

/* Calls body(element, keys), whose types give T and KEYS. */
template <typename Body>
void dispatch_keys(const Scan &op, Body body) {
    dispatch_half_dtype(op.v.dtype, [&](auto element) {
        if (padded_keys(op) == 64) {
            body(element, Constant<64>());
        } else if (padded_keys(op) == PANEL_KEYS) {
            body(element, Constant<PANEL_KEYS>());
        } else {
            body(element, Constant<MOST_KEYS>());
        }
    });
}

/* Calls body(element, keys, form). */
template <typename Body>
void dispatch_form(const Scan &op, Body body) {
    dispatch_keys(op, [&](auto element, auto keys) {
        switch (form_of(op)) {
        case SCALAR_DELTA: return body(element, keys, Constant<SCALAR_DELTA>());
        case CHANNEL_DELTA: return body(element, keys, Constant<CHANNEL_DELTA>());
        case ADDITIVE: return body(element, keys, Constant<ADDITIVE>());
        }
    });
}

/* A decay below 2^-64 leaves nothing that fp32 could add to, and its logarithm would swamp the sums of the others. */
__device__ __forceinline__ float base_two(float log_decay) {
    const float scaled = log_decay * LOG2_E;
    return scaled < -64.0F ? -64.0F : scaled;
}

/* The decay between two tokens, in either order. It cannot overflow where it will be masked. */
__device__ __forceinline__ float decay_between(float y, float other_y) {
    return exp2_approx(-fabsf(y - other_y));
}

/* A chunk's rows of `columns` columns of a matrix. Addresses take one multiplication, which Region's cannot. */
template <typename T>
struct ChunkRows {
    T *corner; /* in the matrix's first row */
    unsigned row_bytes;
    int start, length, columns;

    __device__ __forceinline__ T *at(int t, unsigned column) const {
        return reinterpret_cast<T *>(reinterpret_cast<char *>(corner + column) +
                                     (uint64_t)(unsigned)(start + t) * row_bytes);
    }
    __device__ __forceinline__ bool has(int t, int column) const {
        return t < length && column < columns;
    }
};

template <typename T>
__device__ __forceinline__ ChunkRows<T> head_rows(const Matrix &m, const Chunk &chunk, int head, int width,
                                                  int first = 0) {
    return {static_cast<T *>(m.data) + (unsigned)(head * width + first), (unsigned)m.stride * (unsigned)sizeof(T),
            chunk.start, chunk.length, width - first};
}

template <typename T>
__device__ __forceinline__ ChunkRows<T> slice_rows(const Scan &op, const Matrix &m, const Chunk &chunk, int head,
                                                   int slice) {
    return head_rows<T>(m, chunk, head, op.value_dim, slice * SLICE);
}

/* Starts to fill a tile, with zeros beyond the source, by a block of THREADS. */
template <int THREADS, typename T, int COLUMNS>
__device__ __forceinline__ void load_chunk(Tile<T, COLUMNS> tile, const ChunkRows<T> &source) {
    constexpr int PANEL = Tile<T, COLUMNS>::PANEL, ACROSS = PANEL / PACK;
    const int row = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS * PACK;
#pragma unroll
    for (int t = 0; t < CHUNK; t += THREADS / ACROSS) {
#pragma unroll
        for (int panel = 0; panel < COLUMNS; panel += PANEL) {
            cp_async_16(tile.from(t).at(row, column) + 8 * panel, source.at(t + row, column) + panel,
                        source.has(t + row, column + panel));
        }
    }
}

template <int KEYS>
__device__ __forceinline__ uint32_t *slice_state(const Chunked &scan, uint32_t *states, int token, int head,
                                                 int slice) {
    const unsigned slices = scan.op.value_heads * scan.slices, own = head * scan.slices + slice;
    const uint64_t panel = ((uint64_t)border_place(token) * slices + own) * scan.panels + scan.panel;
    return states + panel * (PANEL_OF<KEYS> * SLICE / 2);
}

__device__ __forceinline__ Gate *head_gates(const Chunked &scan, const Chunk &chunk, int head) {
    return scan.gates + ((uint64_t)(unsigned)head * (unsigned)scan.op.borders.tokens + (unsigned)chunk.start);
}

/* Room for a Tile of a chunk's rows. */
template <typename T, int COLUMNS>
struct alignas(128) ChunkTile {
    char bytes[CHUNK * COLUMNS * sizeof(T)];
    __device__ __forceinline__ Tile<T, COLUMNS> tile() {
        return {bytes};
    }
};

/* The gates of a chunk, by token, and what turns raw q and k into Q+, K+, W- / beta and W- under a scalar gate. */
struct alignas(16) Factors {
    float y[CHUNK], beta[CHUNK], q_norm[CHUNK], k_norm[CHUNK];
    float query[CHUNK], read[CHUNK], write[CHUNK], written[CHUNK];
    float decay; /* D */
};

/* One token's gate on its way to Factors. The first CHUNK threads of a block carry one each, so that nobody waits
 * for the load. Tokens beyond the chunk get factors of 0. */
struct PendingGate {
    Gate gate;
    float last_y;

    __device__ __forceinline__ void fetch(const Chunked &scan, const Chunk &chunk, int head, unsigned t = threadIdx.x) {
        if (t >= CHUNK) return;
        const Gate *gates = head_gates(scan, chunk, head);
        gate = (int)t < chunk.length ? gates[t] : Gate{};
        last_y = gates[chunk.length - 1].y;
    }

    __device__ __forceinline__ void publish(Factors &factors, float scale, unsigned t = threadIdx.x) const {
        if (t >= CHUNK) return;
        const float from_start = exp2_approx(gate.y);
        factors.y[t] = gate.y;
        factors.beta[t] = gate.beta;
        factors.q_norm[t] = gate.q_norm;
        factors.k_norm[t] = gate.k_norm;
        factors.query[t] = scale * gate.q_norm * from_start;
        factors.read[t] = gate.k_norm * from_start;
        const float write = gate.k_norm * decay_between(last_y, gate.y);
        factors.write[t] = write;
        factors.written[t] = write * gate.beta;
        if (t == 0) factors.decay = exp2_approx(last_y);
    }
};

/* Sums whose every row is values[SIDE * block], ..., and sums whose every column is. */
__device__ __forceinline__ Sums by_column(const float *values, int block) {
    const float2 low = *reinterpret_cast<const float2 *>(values + SIDE * block + sum_column(0));
    const float2 high = *reinterpret_cast<const float2 *>(values + SIDE * block + sum_column(4));
    return {{{low.x, low.y, low.x, low.y}, {high.x, high.y, high.x, high.y}}};
}

__device__ __forceinline__ Sums by_row(const float *values, int block) {
    const float low = values[SIDE * block + sum_row(0)], high = values[SIDE * block + sum_row(2)];
    return {{{low, low, high, high}, {low, low, high, high}}};
}

/* Sums whose value i is value(i). */
template <typename Value>
__device__ __forceinline__ Sums make_sums(Value value) {
    Sums c;
#pragma unroll
    for (int i = 0; i < Sums::VALUES; i++) c[i] = value(i);
    return c;
}

/* A block of columns of `m`, in the layout of sums, whose row r is row token(r). */
template <int STRIDE, typename Token>
__device__ __forceinline__ Sums gather_rows(const float (*m)[STRIDE], int block, Token token) {
    const Sums low = by_column(m[token(sum_row(0))], block), high = by_column(m[token(sum_row(2))], block);
    return make_sums([&](int i) { return i / 2 % 2 ? high[i] : low[i]; });
}

/* Element by element. */
__device__ __forceinline__ Sums operator*(const Sums &a, const Sums &b) {
    return make_sums([&](int i) { return a[i] * b[i]; });
}
__device__ __forceinline__ Sums operator*(float a, const Sums &b) {
    return make_sums([&](int i) { return a * b[i]; });
}
__device__ __forceinline__ Sums operator+(const Sums &a, const Sums &b) {
    return make_sums([&](int i) { return a[i] + b[i]; });
}
__device__ __forceinline__ Sums operator-(const Sums &a, const Sums &b) {
    return make_sums([&](int i) { return a[i] - b[i]; });
}

__device__ __forceinline__ Sums decay_between(const Sums &y, const Sums &other_y) {
    return make_sums([&](int i) { return decay_between(y[i], other_y[i]); });
}

/* The inverse of to_fragment. */
template <typename T>
__device__ __forceinline__ Sums to_sums(const Fragment &a) {
    return make_sums([&](int i) {
        const float2 pair = unpack_pair<T>(a.words[i / 2]);
        return i % 2 ? pair.y : pair.x;
    });
}

/* What to_fragment leaves of `x`. A second product with it doubles an operand's bits. */
template <typename T>
__device__ __forceinline__ Fragment low_part(const Sums &x) {
    return to_fragment<T>(x - to_sums<T>(to_fragment<T>(x)));
}

template <typename T>
__device__ __forceinline__ Fragment times(const Fragment &a, const Fragment &b) {
    Fragment product;
#pragma unroll
    for (int i = 0; i < 4; i++) product.words[i] = multiply_pairs<T>(a.words[i], b.words[i]);
    return product;
}

/* A fragment of a[m, k], as the fragment of b that has n for m. */
__device__ __forceinline__ Fragment as_b(const Fragment &a) {
    return {{a.words[0], a.words[2], a.words[1], a.words[3]}};
}

/* A fragment of b with zeros where keep(n, k) is false. */
template <typename Keep>
__device__ __forceinline__ Fragment masked(Fragment b, Keep keep) {
    const unsigned n = threadIdx.x % WARP / 4, k = threadIdx.x % 4 * 2;
#pragma unroll
    for (unsigned i = 0; i < 4; i++) {
        const unsigned own_n = n + i / 2 * 8, own_k = k + i % 2 * 8;
        b.words[i] &= (keep(own_n, own_k) ? 0xffffU : 0U) | (keep(own_n, own_k + 1) ? 0xffff0000U : 0U);
    }
    return b;
}

template <typename T>
__device__ __forceinline__ Pack<T> add_packs(const Pack<T> &a, const Pack<T> &b) {
    Floats sum = unpack(a);
    const Floats other = unpack(b);
#pragma unroll
    for (int i = 0; i < PACK; i++) sum[i] += other[i];
    return to_pack<T>(sum);
}

/* Writes one block of tokens of the warp's SIDE columns of a tile, from a fragment of a[column, token]. */
template <typename T, int COLUMNS>
__device__ __forceinline__ void stage_columns(Tile<T, COLUMNS> tile, int block, const Fragment &a) {
    const int lane = lane_index();
    stmatrix_x4_trans(tile.in_block(SIDE * block, SIDE * warp_index(), lane % 8 + lane / 16 * 8, lane & 8), a.words);
}

/* Writes, or adds, the warp's SIDE columns of `destination` from their transpose: fragments of a[column, token].
 * They pass through the same columns of `staging`. */
template <typename T, int COLUMNS>
__device__ __forceinline__ void store_columns(const ChunkRows<T> &destination, Tile<T, COLUMNS> staging,
                                              const Fragment (&blocks)[BLOCKS], bool add = false) {
    const int lane = lane_index(), first = SIDE * warp_index(), row = lane / 2, column = lane % 2 * PACK;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < BLOCKS; i++) stage_columns(staging, i, blocks[i]);
    __syncwarp();
    Pack<T> packs[BLOCKS];
#pragma unroll
    for (int i = 0; i < BLOCKS; i++) packs[i] = load_aligned_pack(staging.in_block(SIDE * i, first, row, column));
#pragma unroll
    for (int i = 0; i < BLOCKS; i++) {
        if (!destination.has(SIDE * i + row, first + column)) continue;
        T *target = destination.at(SIDE * i + row, first + column);
        store_aligned_pack(target, add ? add_packs(load_aligned_pack(target), packs[i]) : packs[i]);
    }
}
