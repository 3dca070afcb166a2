/* What the two last kernels of the chunked scan on wgmma share: their items, and S and dS in shared memory. They take
 * the delta rule with a square state of HOPPER_KEYS, and hold both its slices at once. */
#pragma once

#include "kernels/cuda/scan_gradients.cuh"
#include "kernels/cuda/scan_hopper.cuh"

constexpr int HEAD_SLICES = HOPPER_KEYS / SLICE, SLICE_WORDS = HOPPER_KEYS * SLICE / 2;

void hopper_channel_gradients(Launch *launch, const Chunked &scan);

/* One chunk of one value head. A length of 0 follows a block's last. */
struct Item {
    Chunk chunk;
    int head, key_head;
    int member; /* among the value heads of its key head */
    int place;  /* among the chunks of a job of scan_hopper_feed.cuh */
    bool ends_document;
};

/* No load waits for another: the table has room for a chunk a token. */
__device__ __forceinline__ Item item_at(const Chunked &scan, int index, int key_head, int member, int place = 0) {
    const Borders &borders = scan.op.borders;
    const int chunks = borders.counts->chunks, last_room = (int)borders.tokens - 1;
    Chunk chunk = borders.chunks[min(index, last_room)];
    const int next_offset = borders.chunks[min(index + 1, last_room)].offset;
    if (index >= chunks) chunk.length = 0;
    return {chunk, key_head * scan.members + member, key_head, member, place, index + 1 == chunks || next_offset == 0};
}

/* S and dS, as they are saved. */
using HeadStates = uint32_t[2][HEAD_SLICES * SLICE_WORDS];

/* wgmma's descriptor of one block of value columns of S or dS, as a transposed operand, from a block of channels on.
 * It has unswizzled matrices of 8 x 8, which lie 128 bytes apart along the columns and 256 along the channels. */
__device__ __forceinline__ uint64_t describe_state(const uint32_t *state, int value_block, int key_block = 0) {
    constexpr uint64_t STEPS = (uint64_t)(256 / 16) << 32 | (128 / 16) << 16;
    return STEPS | (descriptor_start(state) + (value_block * KEY_BLOCKS + key_block) * (FRAGMENT_WORDS / 4));
}

/* The warp's block of a product's rows. */
__device__ __forceinline__ int own_block() {
    return warp_index() % BLOCKS;
}

/* This thread's first word of a slice of S or dS. */
__device__ __forceinline__ uint32_t *own_words(uint32_t *state, int slice) {
    return state + (SLICE_WORDS * slice + own_block() * KEY_BLOCKS * FRAGMENT_WORDS + lane_index());
}

/* Fills S or dS at an end of a document: from the caller's, else with zeros. By a warpgroup. */
template <typename T>
__device__ __forceinline__ void fill_end_state(const Scan &op, uint32_t *state, const Item &item, bool gradient) {
    const float *given = nullptr;
    if (gradient ? op.d_final_state : op.initial_state) {
        given = first_state(op, op.borders.documents[item.chunk.document], item.head, gradient);
    }
#pragma unroll 2
    for (int fragment = 0; fragment < HEAD_SLICES * KEY_BLOCKS; fragment++) {
        const int slice = fragment / KEY_BLOCKS, block = fragment % KEY_BLOCKS;
        const int corner = SIDE * block * HOPPER_KEYS + SLICE * slice + SIDE * own_block();
        const Sums values =
            make_sums([&](int i) { return given ? given[corner + sum_column(i) * HOPPER_KEYS + sum_row(i)] : 0.0F; });
        save_block(own_words(state, slice), block, to_fragment<T>(values));
    }
}

/* By the first warpgroup: brings in an item's states, but for an S that is not saved. Thread 0 arrives at `landed`. The
 * states at a document's ends need fence_async_proxy and a barrier instead. */
template <typename T>
__device__ __forceinline__ void fetch_states(const Chunked &scan, HeadStates &states, const Item &item,
                                             Mbarrier &landed) {
    constexpr unsigned BYTES = sizeof states[0];
    const Chunk &chunk = item.chunk;
    if (threadIdx.x == 0) {
        const bool saved = chunk.offset > 0 && !(scan.paired && follows(chunk));
        const auto at = [&](uint32_t *all, int token) {
            return slice_state<HOPPER_KEYS>(scan, all, token, item.head, 0);
        };
        landed.arrive_expecting((saved + !item.ends_document) * BYTES);
        if (saved) load_bytes(states[0], at(scan.states, scan.paired ? chunk.start / 2 : chunk.start), BYTES, landed);
        if (!item.ends_document) load_bytes(states[1], at(scan.d_states, chunk.start + CHUNK), BYTES, landed);
    }
    __syncwarp();
#pragma unroll 1
    for (int gradient = 0; gradient < 2; gradient++) {
        const bool at_end = gradient ? item.ends_document : chunk.offset == 0;
        if (at_end) fill_end_state<T>(scan.op, states[gradient], item, gradient);
    }
}

/* By one thread. */
template <typename T>
__device__ __forceinline__ void load_head(KeyPanels<T> &tile, const CUtensorMap &map, const Chunk &chunk, int head,
                                          Mbarrier &landed) {
    load_panels(tile, map, chunk.start, chunk.length, HOPPER_KEYS * head, landed);
}

/* Starts pairs = values (r + low_r)^T. */
template <typename T>
__device__ __forceinline__ void start_pairs(Sums (&pairs)[BLOCKS], const KeyPanels<T> &values, const KeyPanels<T> &r,
                                            const KeyPanels<T> &low_r) {
#pragma unroll
    for (int column = 0; column < HEAD_SLICES * SLICE; column += SIDE) {
        wgmma(pairs, describe(values), describe(r), column, column > 0);
        wgmma(pairs, describe(values), describe(low_r), column);
    }
}
