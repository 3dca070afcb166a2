/* A dense product on wgmma, for epilogues that cuBLASLt lacks. Blocks stay on their multiprocessors, in pairs that take
 * two tiles one above the other: each fetches half of b for both. One warpgroup loads. Two multiply whole tiles in
 * turn, so that one's epilogue runs beside the other's products. The order of every sum is fixed.
 *
 * An Epilogue names the product's form and finishes a warp's part of a tile, which is 16 rows in each block of 64:
 *
 *     using Element;  int BLOCKS, COLUMNS, STAGES                    the tile, in blocks and columns, and its buffers
 *     int BAND_BYTES;  bool DOWN_B                                   of a in a band of jobs; whether b is [k, n]
 *     struct Shared;                                                 a warp's own, as is the barrier
 *     Prepared prepare(Shared &, Mbarrier &, Corner)                 before the tile is multiplied
 *     void finish(Shared &, Mbarrier &, Corner, Prepared, Sums (&)[BLOCKS][COLUMNS / 16], Turns &) */
#pragma once

#include "kernels/cuda/hopper.cuh"

namespace dense {

constexpr int DEPTH_STEP = PANEL_COLUMNS, BLOCK_ROWS = GROUP_ROWS, PAIR = 2;
constexpr int SLICE_BLOCKS = PANEL_COLUMNS / 16;
constexpr int MULTIPLIERS = 2, THREADS = (MULTIPLIERS + 1) * WARPGROUP;
constexpr int LOADING_REGISTERS = 24, MULTIPLYING_REGISTERS = 240;

struct Product {
    CUtensorMap a, b;
    int depth;
    unsigned pairs_down, across, band; /* jobs go down a band of pairs of tiles first, whose rows of a stay in L2 */
    int b_step, b_half;                /* tile j starts at b's column j * b_step, and its second half b_half later */
    const int *wanted;                 /* optional: if it holds 0, the kernel does nothing */
};

/* The first row of a warp in a tile, and which tile across it is. */
struct Corner {
    int row, tile;
};

/* How many boxes a warp has sent and received. */
struct Turns {
    unsigned sent, received;
};

__device__ __forceinline__ void synchronise_pair() {
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

__device__ __forceinline__ void arrive_in_block(Mbarrier &barrier, unsigned block) {
    asm volatile("{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, %0, %1;\n"
                 "mbarrier.arrive.shared::cluster.b64 _, [remote];\n}"
                 :
                 : "r"(shared_address(&barrier)), "r"(block)
                 : "memory");
}

__device__ __forceinline__ void load_box(void *box, const CUtensorMap &map, int row, int column, Mbarrier &landed) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
        :
        : "r"(shared_address(box)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&landed))
        : "memory");
}

/* To the same place, and the same barrier, in both blocks. */
__device__ __forceinline__ void load_box_for_pair(void *box, const CUtensorMap &map, int row, int column,
                                                  Mbarrier &landed) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3}], [%4], %5;"
                 :
                 : "r"(shared_address(box)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&landed)),
                   "h"((uint16_t)0b11)
                 : "memory");
}

/* A warp's 16 rows of a panel. */
template <typename T>
struct alignas(SWIZZLE_BYTES) Slice {
    char bytes[WARP_ROWS * PANEL_COLUMNS * sizeof(T)];

    __device__ __forceinline__ Tile<T, PANEL_COLUMNS> tile() {
        return {bytes};
    }
};

/* The way from a warp's registers to global memory. */
template <typename T, int SLICES>
struct Outbox {
    Slice<T> slices[SLICES];

    __device__ __forceinline__ void send(const CUtensorMap &map, int row, int column,
                                         const Fragment (&values)[SLICE_BLOCKS], Turns &turns) {
        const unsigned lane = threadIdx.x % WARP;
        const Tile<T, PANEL_COLUMNS> tile = slices[turns.sent++ % SLICES].tile();
        if (is_first_lane()) await_sent<SLICES - 1>();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < SLICE_BLOCKS; i++) {
            stmatrix_x4(tile.in_block(0, 16 * i, lane % 16, lane / 16 * PACK), values[i].words);
        }
        fence_async_proxy();
        __syncwarp();
        if (!is_first_lane()) return;
        asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.tile.bulk_group [%0, {%1, %2}], [%3];"
                     :
                     : "l"(&map), "r"(column), "r"(row), "r"(shared_address(tile.data))
                     : "memory");
        commit_boxes();
    }
};

template <typename E>
struct Pipeline {
    using T = typename E::Element;
    static constexpr int ROWS = E::BLOCKS * BLOCK_ROWS, COLUMNS = E::COLUMNS, STAGES = E::STAGES;

    struct Stage {
        Panels<T, ROWS, DEPTH_STEP> a;
        Panels<T, E::DOWN_B ? DEPTH_STEP : COLUMNS, E::DOWN_B ? COLUMNS : DEPTH_STEP> b;
    } stages[STAGES];
    typename E::Shared of_warp[MULTIPLIERS * GROUP_WARPS];
    Ring<STAGES, ReadBy::WGMMA> ring;
    Mbarrier may_multiply[MULTIPLIERS], landed_for_warp[MULTIPLIERS * GROUP_WARPS];

    __device__ __forceinline__ void start() {
        ring.start(1, PAIR * GROUP_WARPS);
        for (Mbarrier &barrier : may_multiply) barrier.start(GROUP_WARPS);
        for (Mbarrier &barrier : landed_for_warp) barrier.start(1);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        fence_async_proxy();
    }

    static __device__ __forceinline__ Corner corner_of(const Product &p, unsigned job) {
        const unsigned first = job / (p.band * p.across) * p.band, within = job - first * p.across;
        const unsigned height = min(p.band, p.pairs_down - first);
        return {(int)(((first + within % height) * PAIR + blockIdx.x % PAIR) * ROWS), (int)(within / height)};
    }

    __device__ __forceinline__ void load_b(Stage &stage, const Product &p, int column, int depth, Mbarrier &landed) {
        const int half = blockIdx.x % PAIR;
        if constexpr (E::DOWN_B) {
            const int row = half * DEPTH_STEP / PAIR;
#pragma unroll
            for (int i = 0; i < COLUMNS / PANEL_COLUMNS; i++) {
                load_box_for_pair(stage.b.bytes[i] + row * PANEL_ROW_BYTES, p.b, depth + row,
                                  column + i * PANEL_COLUMNS, landed);
            }
        } else {
            load_box_for_pair(stage.b.bytes[0] + half * (COLUMNS / PAIR) * PANEL_ROW_BYTES, p.b,
                              column + half * p.b_half, depth, landed);
        }
    }

    /* By one thread. */
    __device__ __forceinline__ void load(const Product &p) {
        unsigned turn = 0;
        for (unsigned job = blockIdx.x / PAIR; job < p.pairs_down * p.across; job += gridDim.x / PAIR) {
            const Corner corner = corner_of(p, job);
#pragma unroll 1
            for (int depth = 0; depth < p.depth; depth += DEPTH_STEP, turn++) {
                Stage &stage = stages[turn % STAGES];
                Mbarrier &landed = ring.claim(turn);
                landed.arrive_expecting(sizeof(Stage));
                load_box(&stage.a, p.a, corner.row, depth, landed);
                load_b(stage, p, corner.tile * p.b_step, depth, landed);
            }
        }
    }

    /* A stage is free when the warps of both blocks have read it. */
    __device__ __forceinline__ void release(unsigned turn) {
        const unsigned lane = threadIdx.x % WARP;
        if (lane < PAIR) arrive_in_block(ring.emptied[turn % STAGES], lane);
        __syncwarp();
    }

    __device__ __forceinline__ void sum(Sums (&c)[E::BLOCKS][COLUMNS / 16], unsigned first, unsigned end, int group) {
#pragma unroll 1
        for (unsigned turn = first; turn < end; turn++) {
            const Stage &stage = stages[turn % STAGES];
            const auto a = describe(stage.a);
            const auto b = describe<E::DOWN_B>(stage.b);
            ring.await(turn);
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < DEPTH_STEP; k += 16) {
#pragma unroll
                for (int i = 0; i < E::BLOCKS; i++) wgmma(c[i], a.from(i * BLOCK_ROWS), b, k, k > 0 || turn > first);
            }
            wgmma_commit();
            wgmma_wait<1>();
            if (turn > first) release(turn - 1);
        }
        if (is_first_lane()) may_multiply[1 - group].arrive();
        __syncwarp();
        wgmma_wait<0>();
#pragma unroll
        for (int i = 0; i < E::BLOCKS; i++) settle(c[i]);
        release(end - 1);
    }

    __device__ __forceinline__ void multiply(const Product &p, const E &epilogue, int group) {
        const int warp = uniform((int)threadIdx.x / WARP % GROUP_WARPS);
        typename E::Shared &own = of_warp[group * GROUP_WARPS + warp];
        Mbarrier &landed = landed_for_warp[group * GROUP_WARPS + warp];
        const unsigned steps = (p.depth + DEPTH_STEP - 1) / DEPTH_STEP;
        Turns turns = {};
        Sums c[E::BLOCKS][COLUMNS / 16] = {};
        for (unsigned index = group;; index += MULTIPLIERS) {
            const unsigned job = blockIdx.x / PAIR + index * (gridDim.x / PAIR);
            if (job >= p.pairs_down * p.across) break;
            Corner corner = corner_of(p, job);
            corner.row += warp * WARP_ROWS;
            const auto prepared = epilogue.prepare(own, landed, corner);
            if (index > 0) may_multiply[group].wait((index - 1) / MULTIPLIERS & 1);
            sum(c, index * steps, (index + 1) * steps, group);
            epilogue.finish(own, landed, corner, prepared, c, turns);
            __syncwarp();
        }
        if (is_first_lane()) await_sent<0>();
    }
};

template <typename E>
__global__ void __launch_bounds__(THREADS, 1)
    product_kernel(const __grid_constant__ Product p, const __grid_constant__ E epilogue) {
    if constexpr (HOPPER_CODE) {
        if (p.wanted && !*p.wanted) return;
        auto &pipeline = swizzled_shared<Pipeline<E>>();
        if (threadIdx.x == 0) pipeline.start();
        __syncwarp();
        synchronise_pair();
        const int group = warpgroup_index();
        if (group == 0) {
            lower_registers<LOADING_REGISTERS>();
            if (threadIdx.x == 0) pipeline.load(p);
        } else {
            raise_registers<MULTIPLYING_REGISTERS>();
            pipeline.multiply(p, epilogue, group - 1);
        }
        __syncwarp();
        synchronise_pair(); /* the other block may still arrive at this one's barriers */
    }
}

/* Whether the copy engine can take the matrix. An absent one passes. */
inline bool is_boxed(const Matrix &m) {
    return !m.data || (dtype_size(m.dtype) == 2 && rows_aligned(m) && m.rows > 0 && m.cols > 0 && m.rows < 1 << 30 &&
                       m.cols < 1 << 30);
}

/* a b^T, or under DOWN_B, a b. With `gated`, each tile has columns of b's first half beside those of its second. */
template <typename E>
void launch_product(Launch *launch, const Matrix &a, const Matrix &b, bool gated, const E &epilogue,
                    const int *wanted = nullptr) {
    constexpr int ROWS = Pipeline<E>::ROWS, COLUMNS = E::COLUMNS;
    CudaDevice *device = cuda_device(launch);
    if (launch->measuring || device->failure.kind != ERROR_NONE) return;
    Product p = {boxes_map(launch, a, ROWS), boxes_map(launch, b, (E::DOWN_B ? DEPTH_STEP : COLUMNS) / PAIR),
                 (int)a.cols};
    const int64_t columns = E::DOWN_B ? b.cols : b.rows;
    p.pairs_down = ceil_div(a.rows, PAIR * ROWS);
    p.across = ceil_div(columns, COLUMNS);
    p.band = ceil_div(p.pairs_down, ceil_div(a.rows * a.cols * 2, E::BAND_BYTES));
    p.b_step = gated ? COLUMNS / 2 : COLUMNS;
    p.b_half = gated ? columns / 2 : COLUMNS / 2;
    p.wanted = wanted;

    static_assert(sizeof(Pipeline<E>) <= HOPPER_SHARED_LIMIT);
    allow_shared_bytes(device, reinterpret_cast<const void *>(product_kernel<E>), sizeof(Pipeline<E>));
    cudaLaunchAttribute pairs = {cudaLaunchAttributeClusterDimension};
    pairs.val.clusterDim = {PAIR, 1, 1};
    const unsigned blocks = PAIR * min_i64((int64_t)p.pairs_down * p.across, device->multiprocessors / PAIR);
    const cudaLaunchConfig_t config = {blocks, THREADS, sizeof(Pipeline<E>), device->stream, &pairs, 1};
    cuda_check(device, cudaLaunchKernelEx(&config, product_kernel<E>, p, epilogue), "launch a kernel");
}

} // namespace dense
