/* The last kernel of the chunked scan under a channel gate (scan_channel_gradients.cuh), in its portable form. The
 * element-wise arithmetic and the reads of shared memory limit the speed. */
#include "kernels/cuda/scan_channel_gradients.cuh"
#include "kernels/cuda/scan_feed.cuh"

namespace {

/* Adds a slice's S dO, S dV, dS R and S dS^T. */
template <typename T, int KEYS>
__device__ __forceinline__ void add_state_products(Channels<T> &own, Sums &across, SliceStage<T, KEYS> &stage) {
#pragma unroll
    for (int j = 0; j < SLICE / SIDE; j++) {
        const Fragment s = load_state_block<KEYS>(stage.in.states[0], j),
                       ds = load_state_block<KEYS>(stage.in.states[1], j);
        multiply_add<T>(across, s, as_b(ds));
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) {
            multiply_add<T>(own.dq[i], s, load_b(stage.in.d_o.tile(), SIDE * i, SIDE * j));
            multiply_add<T>(own.d_read[i], s, load_b(stage.in.dv.tile(), SIDE * i, SIDE * j));
            multiply_add<T>(own.d_write[i], ds, load_b(stage.in.r.tile(), SIDE * i, SIDE * j));
        }
    }
}

/* Adds what the low part of R has of dS R. */
template <typename T, int KEYS>
__device__ __forceinline__ void add_low_products(Channels<T> &own, SliceStage<T, KEYS> &stage, Tile<T, SLICE> low_r) {
#pragma unroll
    for (int j = 0; j < SLICE / SIDE; j++) {
        const Fragment ds = load_state_block<KEYS>(stage.in.states[1], j);
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) multiply_add<T>(own.d_write[i], ds, load_b(low_r, SIDE * i, SIDE * j));
    }
}

template <typename T, int KEYS>
__device__ __forceinline__ void head_gradients(Feed<T, KEYS, CHANNEL_DELTA, ChannelParts<KEYS>> &feed,
                                               const ItemWalk &item, int member) {
    constexpr int TURNS = PAIR_BLOCKS<KEYS, CHANNEL_DELTA>;
    const int head = item.key_head * feed.scan.members + member;
    Channels<T> own = {};
    Sums log_decay[BLOCKS], pairs[TURNS] = {}, across = {};
    load_gate(feed.scan, feed.upcoming(), head, log_decay);
#pragma unroll 1
    for (int slice = 0; slice < feed.scan.slices; slice++) {
        SliceStage<T, KEYS> &stage = feed.take().slice;
        add_state_products(own, across, stage);
        const Tile<T, SLICE> low_r = feed.take_low_residuals(head, slice);
        add_low_products(own, stage, low_r);
        add_value_pairs<CHANNEL_DELTA>(pairs, stage, low_r);
    }
    auto &taken = feed.stages(feed.slices_taken - 1);
    KeyStage<T, KEYS> &key = feed.stages(item.count).key;
    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
        const PairBlock block = pair_block<KEYS, CHANNEL_DELTA>(turn);
        if (block.exists) share_pairs(taken, block, pairs[turn]);
    }
    const Frames frames = sum_gate(taken.slice, log_decay);
    __syncthreads();
    finish_head(feed.scan, taken, key, item.key_head, head, frames, across, own);
}

template <typename T, int KEYS>
__global__ void __launch_bounds__(2 * KEYS, 1) gradients(const Chunked scan, int ahead) {
    Feed<T, KEYS, CHANNEL_DELTA, ChannelParts<KEYS>> feed(scan, ahead);
    for (ItemWalk item(scan.op); item.exists(); item.advance(scan.op)) {
        for (int member = 0; member < scan.members; member++) head_gradients(feed, item, member);
    }
}

} // namespace

void channel_gradients(Launch *launch, const Chunked &scan) {
    dispatch_keys(scan.op, [&](auto element, auto keys) {
        using T = decltype(element);
        constexpr int KEYS = PANEL_OF<decltype(keys)::value>;
        launch_gradients<T, KEYS, ChannelParts<KEYS>>(launch, gradients<T, KEYS>, scan);
    });
}
