/* How the portable kernels of scan_gradients.cuh get their work.
 *
 * One block stays on each multiprocessor, and takes a chunk of a key head at a time: its value heads in order, and
 * their slices in order, each fetched while the one before is worked on. */
#pragma once

#include "kernels/cuda/scan_gradients.cuh"

/* A block's items in turn. Item i is key head i % key_heads of chunk i / key_heads, and they are dealt out in order. */
struct ItemWalk {
    int chunks, index, key_head;
    int count = 0; /* of the items before this one; its parity chooses a KeyStage */

    __device__ __forceinline__ explicit ItemWalk(const Scan &op)
        : chunks(op.borders.counts->chunks), index((int)blockIdx.x / op.key_heads),
          key_head((int)blockIdx.x % op.key_heads) {}
    __device__ __forceinline__ bool exists() const {
        return index < chunks;
    }
    __device__ __forceinline__ int next_index(const Scan &op) const {
        return index + (int)((key_head + gridDim.x) / op.key_heads);
    }
    __device__ __forceinline__ void advance(const Scan &op) {
        index = next_index(op);
        key_head = (int)((key_head + gridDim.x) % op.key_heads);
        count++;
    }
};

/* Fills a stage's state from the saved one, else from the caller's fp32 `given`, else with zeros. */
template <typename T, int KEYS>
__device__ __forceinline__ void load_state(const Chunked &scan, uint32_t *words, const uint32_t *saved,
                                           const float *given, int slice) {
    constexpr int WORDS = KEYS * SLICE / 2, THREADS = 2 * KEYS;
    const Scan &op = scan.op;
    if (!given) {
        const uint32_t *source = saved ? saved + 4 * threadIdx.x : static_cast<const uint32_t *>(op.kept);
#pragma unroll
        for (int i = 0; i < WORDS; i += 4 * THREADS) cp_async_16(words + i + 4 * threadIdx.x, source + i, saved);
        return;
    }
#pragma unroll 1
    for (int i = threadIdx.x; i < WORDS; i += THREADS) {
        const int fragment = i / FRAGMENT_WORDS, value = i / WARP % 4 * 2;
        const int channel = PANEL_KEYS * scan.panel + fragment % (KEYS / SIDE) * SIDE + sum_column(value);
        const int column = SLICE * slice + fragment / (KEYS / SIDE) * SIDE + sum_row(value);
        const auto at = [&](int c) {
            return c < op.key_dim && column < op.value_dim ? given[c * op.value_dim + column] : 0.0F;
        };
        words[i] = pack_pair<T>(at(channel), at(channel + 1));
    }
}

/* Feeds a block its slices. `ahead` is 1 if there are two Stages, and 0 if there is room for only one. Under the delta
 * rule, two Stages are followed by a tile for each, with the low part of R. */
template <typename T, int KEYS, int FORM, typename Extra>
struct Feed {
    const Chunked &scan;
    const int ahead;
    int slices_taken = 0; /* its parity chooses a SliceStage */
    /* The slice to fetch next. Its chunk was read an item earlier, so that nobody waits for it. */
    ItemWalk item;
    int member = 0, slice = 0;
    /* To spare registers, a lane holds one word of that Chunk and the one after it, and the same of the next item's. */
    int32_t word, next_word;
    PendingGate gate;

    __device__ __forceinline__ Feed(const Chunked &work, int stages_ahead)
        : scan(work), ahead(stages_ahead), item(work.op) {
        look_up(item.index);
        enter_item();
        if (ahead) fetch(0);
        __syncthreads();
    }

    __device__ __forceinline__ Stages<T, KEYS, Extra> &stages(int count) const {
        return dynamic_shared<Stages<T, KEYS, Extra>>()[count & ahead];
    }

    /* The chunk of the slice that `take` will give. */
    __device__ __forceinline__ Chunk upcoming() const {
        return ahead ? stages(slices_taken).slice.chunk : described(0);
    }

    /* Waits for the next slice. All threads have then left the one before. */
    __device__ __forceinline__ Stages<T, KEYS, Extra> &take() {
        Stages<T, KEYS, Extra> &taken = stages(slices_taken);
        if (ahead) arrive(taken.slice);
        __syncthreads();
        fetch(slices_taken + ahead);
        if (!ahead) {
            arrive(taken.slice);
            __syncthreads();
        }
        slices_taken++;
        return taken;
    }

    /* The low part of the taken slice's R. With one stage it comes only now, and takes the place of S. */
    __device__ __forceinline__ Tile<T, SLICE> take_low_residuals(int head, int taken_slice) const {
        if (FORM == ADDITIVE) return {};
        if (ahead) return low_residuals(slices_taken - 1);
        SliceStage<T, KEYS> &stage = stages(0).slice;
        const Tile<T, SLICE> tile = {reinterpret_cast<char *>(stage.in.states[0])};
        __syncthreads();
        load_chunk<2 * KEYS>(tile, slice_rows<T>(scan.op, scan.low_residuals, stage.chunk, head, taken_slice));
        cp_async_commit();
        cp_async_wait<0>();
        __syncthreads();
        return tile;
    }

  private:
    static constexpr int CHUNK_WORDS = sizeof(Chunk) / sizeof(int32_t);

    __device__ __forceinline__ Tile<T, SLICE> low_residuals(int count) const {
        return reinterpret_cast<ChunkTile<T, SLICE> *>(&stages(0) + 2)[count & 1].tile();
    }

    __device__ __forceinline__ void look_up(int index) {
        const int place = lane_index() % (2 * CHUNK_WORDS);
        const int32_t *words = reinterpret_cast<const int32_t *>(scan.op.borders.chunks + index);
        next_word = index + place / CHUNK_WORDS < item.chunks ? words[place] : 0;
    }

    __device__ __forceinline__ Chunk described(int which) const {
        const auto field = [&](int i) { return __shfl_sync(ALL_LANES, word, CHUNK_WORDS * which + i); };
        return {field(0), field(1), field(2), field(3)};
    }

    __device__ __forceinline__ void enter_item() {
        word = next_word;
        look_up(item.next_index(scan.op));
    }

    __device__ __forceinline__ void arrive(SliceStage<T, KEYS> &stage) const {
        gate.publish(stage.factors, scan.op.scale);
        cp_async_wait<0>();
    }

    __device__ __forceinline__ void fetch_state(uint32_t *words, const Chunk &chunk, int head, bool gradient) const {
        const Scan &op = scan.op;
        const uint32_t *saved = nullptr;
        const float *given = nullptr;
        if ((gradient ? described(1) : chunk).offset > 0) {
            saved = slice_state<KEYS>(scan, gradient ? scan.d_states : scan.states,
                                      chunk.start + (gradient ? CHUNK : 0), head, slice);
        } else if (gradient ? op.d_final_state : op.initial_state) {
            given = first_state(op, op.borders.documents[chunk.document], head, gradient);
        }
        load_state<T, KEYS>(scan, words, saved, given, slice);
    }

    __device__ __forceinline__ void fetch(int count) {
        if (!item.exists()) return;
        const Scan &op = scan.op;
        const int head = item.key_head * scan.members + member;
        SliceStage<T, KEYS> &stage = stages(count).slice;
        const Chunk chunk = described(0);
        gate.fetch(scan, chunk, head);
        if (threadIdx.x == 0) stage.chunk = chunk;
        if (member == 0 && slice == 0) {
            KeyStage<T, KEYS> &key = stages(item.count).key;
            load_chunk<2 * KEYS>(key.q.tile(), panel_rows<T>(scan, op.q, chunk, item.key_head));
            load_chunk<2 * KEYS>(key.k.tile(), panel_rows<T>(scan, op.k, chunk, item.key_head));
        }
        load_chunk<2 * KEYS>(stage.in.d_o.tile(), slice_rows<T>(op, op.d_o, chunk, head, slice));
        load_chunk<2 * KEYS>(stage.in.r.tile(), slice_rows<T>(op, scan.residuals, chunk, head, slice));
        if (FORM != ADDITIVE) {
            load_chunk<2 * KEYS>(stage.in.dv.tile(), slice_rows<T>(op, op.dv, chunk, head, slice));
        }
        if (FORM != ADDITIVE && ahead) {
            load_chunk<2 * KEYS>(low_residuals(count), slice_rows<T>(op, scan.low_residuals, chunk, head, slice));
        }
        fetch_state(stage.in.states[0], chunk, head, false);
        fetch_state(stage.in.states[1], chunk, head, true);
        cp_async_commit();

        if (++slice < scan.slices) return;
        slice = 0;
        if (++member < scan.members) return;
        member = 0;
        item.advance(op);
        enter_item();
    }
};

/* `kernel` takes (Chunked, ahead). */
template <typename T, int KEYS, typename Extra, typename Kernel>
void launch_gradients(Launch *launch, Kernel kernel, const Chunked &scan) {
    constexpr size_t BYTES = sizeof(Stages<T, KEYS, Extra>), STATIC_BYTES = 640;
    static_assert(BYTES + STATIC_BYTES <= LEAST_SHARED_LIMIT);
    const CudaDevice *device = cuda_device(launch);
    const size_t two_stages = 2 * (BYTES + (form_of(scan.op) == ADDITIVE ? 0 : sizeof(ChunkTile<T, SLICE>)));
    const int ahead = two_stages + STATIC_BYTES <= device->shared_limit ? 1 : 0;
    const size_t bytes = ahead ? two_stages : BYTES;
    const int resident = KEYS < PANEL_KEYS && 2 * bytes < device->shared_limit ? 2 : 1;
    launch_kernel(launch, kernel, device->multiprocessors * resident, 2 * KEYS, bytes, scan, ahead);
}
