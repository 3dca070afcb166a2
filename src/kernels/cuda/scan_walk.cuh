/* What the two forms of the chunked scan's serial kernel share: scan_walk.cu and scan_hopper_walk.cu. */
#pragma once

#include "kernels/cuda/scan_chunks.cuh"

/* (value heads * slices, documents). The GPU hands out blocks as others end, which evens out the documents. A spare
 * block costs little. */
inline dim3 walk_grid(Launch *launch, const Scan &op, int blocks_per_multiprocessor) {
    const int64_t across = (int64_t)op.value_heads * slice_count(op);
    const int64_t rows = ceil_div((int64_t)cuda_device(launch)->multiprocessors * blocks_per_multiprocessor, across);
    return dim3((unsigned)across, (unsigned)min_i64(rows, op.borders.tokens));
}

__device__ __forceinline__ int chunk_count(const Document &document) {
    return (int)((unsigned)(document.length + CHUNK - 1) / CHUNK);
}

template <bool BACKWARD>
__device__ __forceinline__ Chunk chunk_at(const Document &document, int step) {
    const int offset = CHUNK * (BACKWARD ? chunk_count(document) - 1 - step : step);
    return {document.start + offset, min(CHUNK, document.length - offset), offset, 0};
}

/* A block's part of the work. */
struct WalkPlace {
    int head, key_head, slice;
    float skip;
};

__device__ __forceinline__ WalkPlace place_of_block(const Chunked &scan) {
    const int head = blockIdx.x / scan.slices, slice = blockIdx.x % scan.slices;
    return {head, head / scan.members, slice, scan.op.skip ? scan.op.skip[head] : 0.0F};
}

/* A warp's rows of S^T or dS^T. */
template <int KEYS>
struct State {
    Sums blocks[KEYS / SIDE];

    /* Calls visit(value, its index in a head's [key_dim, value_dim]) for all but the padding. */
    template <typename Visit>
    __device__ __forceinline__ void each(const Scan &op, int slice, Visit visit) {
#pragma unroll
        for (int j = 0; j < KEYS / SIDE; j++) {
#pragma unroll
            for (int i = 0; i < Sums::VALUES; i++) {
                const int channel = SIDE * j + sum_column(i), column = SLICE * slice + SIDE * warp_index() + sum_row(i);
                if (channel < op.key_dim && column < op.value_dim) visit(blocks[j][i], channel * op.value_dim + column);
            }
        }
    }
    /* These do nothing with NULL. */
    __device__ __forceinline__ void read(const Scan &op, const WalkPlace &place, const float *first) {
        if (first) each(op, place.slice, [&](float &value, int index) { value = first[index]; });
    }
    __device__ __forceinline__ void write(const Scan &op, const WalkPlace &place, float *last) {
        if (last) each(op, place.slice, [&](float value, int index) { last[index] = value; });
    }
};

/* Where this thread saves the state with which the walk enters a chunk that is not its first. NULL: it does not. */
template <int KEYS, bool BACKWARD>
__device__ __forceinline__ uint32_t *saved_words(const Chunked &scan, const WalkPlace &place, const Chunk &chunk) {
    uint32_t *states = BACKWARD ? scan.d_states : scan.states;
    const bool paired = !BACKWARD && scan.paired;
    if (!states || (paired && follows(chunk))) return nullptr;
    const int token = BACKWARD ? chunk.start + CHUNK : paired ? chunk.start / 2 : chunk.start;
    return slice_state<KEYS>(scan, states, token, place.head, place.slice) +
           (warp_index() * (PANEL_OF<KEYS> / SIDE) * FRAGMENT_WORDS + lane_index());
}

__device__ __forceinline__ void save_block(uint32_t *saved, int block, const Fragment &rounded) {
    constexpr int ACROSS = PANEL_KEYS / SIDE;
    const int fragment = block / ACROSS * ACROSS * (SLICE / SIDE) + block % ACROSS;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (saved) saved[FRAGMENT_WORDS * fragment + WARP * i] = rounded.words[i];
    }
}

template <int FORM, int KEYS>
struct Scaling {
    Factors factors;
    float decays[FORM == CHANNEL_DELTA ? KEYS : 1]; /* D of a channel gate */

    /* Multiplies the tokens of a block by a scalar gate's factors. A channel gate's are in the tiles, but for the
     * beta and the norm of W-. */
    __device__ __forceinline__ Sums as_query(const Sums &x, int block) const {
        return FORM == CHANNEL_DELTA ? x : x * by_column(factors.query, block);
    }
    __device__ __forceinline__ Sums as_read(const Sums &x, int block) const {
        return FORM == CHANNEL_DELTA ? x : x * by_column(factors.read, block);
    }
    __device__ __forceinline__ Sums as_written(const Sums &x, int block) const {
        return x * by_column(factors.written, block);
    }
    __device__ __forceinline__ Sums decayed(const Sums &state, int block) const {
        return FORM == CHANNEL_DELTA ? state * by_column(decays, block) : factors.decay * state;
    }
};

/* Completes a pack of the additive rule's P^T, by multiplying it with E and beta. `y` is that of its columns. */
template <typename T>
__device__ __forceinline__ Pack<T> weighed(const Pack<T> &pack, const Factors &factors, int row, const Floats &y) {
    Floats p = unpack(pack);
    const float own_y = factors.y[row], beta = factors.beta[row];
#pragma unroll
    for (int i = 0; i < PACK; i++) p[i] *= beta * decay_between(y[i], own_y);
    return to_pack<T>(p);
}

/* D of four channels. That of a document's first chunk is not stored, and matters only if it has a past. */
__device__ __forceinline__ float4 channel_decays(const Chunked &scan, const Chunk &chunk, int head, int quad,
                                                 bool has_past) {
    const Scan &op = scan.op;
    const int column = head * op.key_dim + 4 * quad;
    if (4 * quad >= op.key_dim) return {};
    if (chunk.offset > 0) {
        const int64_t row = (int64_t)border_place(chunk.start) * op.value_heads * op.key_dim;
        return *reinterpret_cast<const float4 *>(scan.decays + row + column);
    }
    const int length = has_past ? chunk.length : 0;
    float4 y = {};
#pragma unroll 4
    for (int t = 0; t < length; t++) {
        const float4 own = *reinterpret_cast<const float4 *>(element_at<float>(op.log_decay, chunk.start + t, column));
        y = make_float4(y.x + base_two(own.x), y.y + base_two(own.y), y.z + base_two(own.z), y.w + base_two(own.w));
    }
    return make_float4(exp2_approx(y.x), exp2_approx(y.y), exp2_approx(y.z), exp2_approx(y.w));
}
