/* How the last kernel of the chunked scan under a channel gate (scan_gradients.cuh) goes from its products over the
 * value columns to dq, dk, d_beta and d_log_decay.
 *
 * Channels do not mix, so once dP and dA are in shared memory a warp works alone, in its registers. For each channel
 * and block of tokens it picks a frame, a whole number F near y, and rounds q 2^(y - F), k 2^(y - F) and w 2^(F - y)
 * (with a low part) once. What is left of E is the power of two between two frames, which multiplies exactly. So every
 * product sees the same roundings, and the terms of dy cancel as they should.
 * Where the decay is gentle, F lies in the middle of its block. Else that would overflow: readers then take the frame
 * of their block's start and writers that of its end, and scan_channel_pairs.cuh adds the pairs within a block.
 * A token's reading of its own write has no decay, and is added last. Value heads that share a key head add to dq and
 * dk in memory, in order. */
#pragma once

#include "kernels/cuda/scan_channel_pairs.cuh"

/* The most that y may fall over a gentle block. bf16's covers a gate that is bounded at -5. */
template <typename T>
constexpr float GENTLE_FALL = std::is_same_v<T, __half> ? 2 : 120;

/* A warp's channels of one head's chunk. They start as S dO, S dV and dS R, and until the end of
 * finish_block become gradients of the rounded operands. */
template <typename T>
struct Channels {
    Sums dq[BLOCKS], d_read[BLOCKS], d_write[BLOCKS];
    Written<T> written[BLOCKS];
    float d_log_decay[2]; /* of this lane's two channels: the sum of dy after the blocks that remain */
};

/* Sums whose rows are this lane's two values. */
__device__ __forceinline__ Sums by_channel(const float (&values)[2]) {
    return make_sums([&](int i) { return values[i / 2 % 2]; });
}

/* Of this lane's two channels. */
struct Frames {
    float whole[BLOCKS][2], last_y[2];
    bool gentle; /* the same in all lanes */

    /* The entering state, as block -1, has the frame 0. */
    __device__ __forceinline__ Sums of(int block) const {
        return block < 0 ? Sums{} : by_channel(whole[block]);
    }
    /* What takes a sum from the frame before into this block's. */
    __device__ __forceinline__ Sums step(int block) const {
        return power_of_two(of(block) - of(block - 1));
    }
};

/* Leaves y in the stage. */
template <typename T, int KEYS>
__device__ __forceinline__ Frames sum_gate(SliceStage<T, KEYS> &stage, const Sums (&log_decay)[BLOCKS]) {
    Frames frames = {};
    float ends[BLOCKS + 1][2] = {};
    bool steep = false;
#pragma unroll
    for (int i = 0; i < BLOCKS; i++) {
        Sums y = make_sums([&](int j) { return base_two(log_decay[i][j]); });
        run_sums<false>(y, frames.last_y);
        store_y(stage, i, y);
#pragma unroll
        for (int row = 0; row < 2; row++) {
            ends[i + 1][row] = frames.last_y[row];
            steep |= ends[i][row] - ends[i + 1][row] > GENTLE_FALL<T>;
        }
    }
    frames.gentle = !__any_sync(ALL_LANES, steep);
#pragma unroll
    for (int i = 0; i < BLOCKS; i++) {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const float end = ends[i + 1][row];
            frames.whole[i][row] = rintf(frames.gentle ? 0.5F * (ends[i][row] + end) : end);
        }
    }
    return frames;
}

/* Rounds w, and turns dS R into a gradient. The diagonal of `across` has the row sums of S dS. */
template <typename T, int KEYS>
__device__ __forceinline__ void scale_state_terms(Channels<T> &own, const Sums &across, const Frames &frames,
                                                  SliceStage<T, KEYS> &stage, KeyStage<T, KEYS> &key) {
    const Sums last_y = by_channel(frames.last_y), decayed = across * power_of_two(last_y);
    Sums dy_last = make_sums([&](int j) { return sum_row(j) == sum_column(j) ? decayed[j] : 0.0F; });
#pragma unroll
    for (int i = 0; i < BLOCKS; i++) {
        const Sums weights = by_column(stage.factors.k_norm, i) * by_column(stage.factors.beta, i);
        const Sums down = power_of_two(frames.of(i) - load_y(stage, i));
        own.written[i] = Written<T>::of(to_sums<T>(own_channels(key.k, i)) * weights * down);
        own.d_write[i] = own.d_write[i] * power_of_two(last_y - frames.of(i));
        dy_last = dy_last + own.written[i].whole() * own.d_write[i];
    }
    own.d_log_decay[0] = warp_sum(dy_last[0] + dy_last[1] + dy_last[4] + dy_last[5], 4);
    own.d_log_decay[1] = warp_sum(dy_last[2] + dy_last[3] + dy_last[6] + dy_last[7], 4);
}

/* Adds the pairs whose t is in `block`. The sums of the readers go forward from frame to frame, and the readers
 * themselves back. */
template <typename T, int KEYS>
__device__ __forceinline__ void add_block_pairs(SliceStage<T, KEYS> &stage, int block, const Frames &frames,
                                                Readers<T> readers, Channels<T> &own) {
    const auto read = [&](int s) {
        own.dq[block] = own.dq[block] * frames.step(s);
        own.d_read[block] = own.d_read[block] * frames.step(s);
        add_reads(own.dq[block], own.d_read[block], own.written[s], pairs_over_s(stage, block, s));
    };
    const auto write = [&](int s) {
        add_writes(own.d_write[s], readers, pairs_over_t(stage, block, s));
        readers = readers.times(to_fragment<T>(frames.step(s)));
    };
    own.d_read[block] = -1.0F * own.d_read[block];
    if (frames.gentle) write(block);
#pragma unroll
    for (int s = 0; s < BLOCKS - 1; s++) {
        if (s >= block) continue;
        read(s);
        write(block - 1 - s);
    }
    if (frames.gentle) read(block);
}

/* Completes a block, if the later ones are done. Writes its d_log_decay and the warp's k . dw, and leaves the gradients
 * of the raw q and k in dq and d_read. */
template <typename T, int KEYS>
__device__ __forceinline__ void finish_block(const Chunked &scan, ChannelStages<T, KEYS> &taken, KeyStage<T, KEYS> &key,
                                             int head, int block, const Frames &frames, Channels<T> &own) {
    const BlockKeys<T, KEYS> keys = {key, taken.slice.factors, scan.op.scale, block};
    const Sums frame = make_sums([&](int i) { return frames.gentle ? frames.of(block)[i] : frames.of(block - 1)[i]; });
    const Sums up = power_of_two(load_y(taken.slice, block) - frame);
    const Readers<T> readers = {to_fragment<T>(keys.q() * up), to_fragment<T>(keys.k() * up)};
    add_block_pairs(taken.slice, block, frames, readers, own);

    const BlockGradients found = {own.dq[block], own.d_read[block], own.d_write[block]};
    Sums dy = found.dy(readers, own.written[block]);
    run_sums<true>(dy, own.d_log_decay);
    store_channels(scan, scan.op.d_log_decay, taken.slice.chunk, head, block, dy);

    const Sums diagonal = by_column(taken.extra.own, block), beta = keys.beta(), k = keys.k();
    const Sums down = power_of_two(frames.of(block) - load_y(taken.slice, block));
    const Sums d_write = found.d_write * down + diagonal * keys.q();
    store_column_sums(taken.extra.k_dw[warp_index()] + SIDE * block, add_rows(k * d_write));
    own.dq[block] = (found.dq * up + diagonal * beta * k) * keys.q_factor();
    own.d_read[block] = (found.d_read * up + beta * d_write) * keys.k_factor();
}

template <typename T, int KEYS>
__device__ __forceinline__ void share_pairs(ChannelStages<T, KEYS> &taken, const PairBlock &block, Sums pairs) {
    if (block.t == block.s) {
        float *diagonal = block.of_a ? taken.extra.along_r : taken.extra.own;
#pragma unroll
        for (int i : {0, 1, 6, 7}) {
            if (sum_row(i) == sum_column(i)) diagonal[SIDE * block.t + sum_row(i)] = pairs[i];
        }
        pairs = make_sums([&](int i) { return sum_column(i) < sum_row(i) ? pairs[i] : 0.0F; });
    }
    store_pairs<CHANNEL_DELTA>(taken.slice, block, (block.of_a ? -1.0F : 1.0F) * pairs);
}

__device__ __forceinline__ void load_gate(const Chunked &scan, const Chunk &chunk, int head,
                                          Sums (&log_decay)[BLOCKS]) {
#pragma unroll
    for (int i = 0; i < BLOCKS; i++) log_decay[i] = load_channels(scan, scan.op.log_decay, chunk, head, i);
}

/* After share_pairs, sum_gate and a barrier. It has a barrier itself. */
template <typename T, int KEYS>
__device__ __forceinline__ void finish_head(const Chunked &scan, ChannelStages<T, KEYS> &taken, KeyStage<T, KEYS> &key,
                                            int key_head, int head, const Frames &frames, const Sums &across,
                                            Channels<T> &own) {
    scale_state_terms(own, across, frames, taken.slice, key);
#pragma unroll
    for (int block = BLOCKS - 1; block >= 0; block--) {
        if (SIDE * block < taken.slice.chunk.length) finish_block(scan, taken, key, head, block, frames, own);
    }
    if (!frames.gentle) add_steep_pairs(scan, taken, key, head, own.dq, own.d_read);
    store_key_gradients(scan, taken.slice, key, key_head, own.dq, own.d_read, head > key_head * scan.members);

    const int t = (int)threadIdx.x;
    if (t >= taken.slice.chunk.length) return;
    float k_dw = 0;
#pragma unroll
    for (int w = 0; w < KEYS / SIDE; w++) k_dw += taken.extra.k_dw[w][t];
    const float d_beta = beta_gradient(scan, taken.slice.factors.beta[t], k_dw, taken.extra.along_r[t]);
    store_head_sum(scan, scan.op.d_beta, taken.slice.chunk.start + t, head, d_beta);
}
