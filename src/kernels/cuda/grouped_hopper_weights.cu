/* On Hopper, the experts' weight gradients. The copy engine takes them from shared memory, and stores them or adds them
 * in the L2 cache. An element gets one addition a launch, so there is no order to vary. */
#include "kernels/cuda/grouped_hopper.cuh"

namespace {

constexpr int DEPTH = 48, STAGES = 4;
constexpr int HALF_ROWS = WARP_ROWS / 2, PANEL_FLOATS = PANEL_ROW_BYTES / sizeof(float), BOXES = JOB_COLUMNS / BOX;

/* Half of a warp's rows, as floats_map lays them out. */
struct alignas(SWIZZLE_BYTES) Half {
    char panels[JOB_COLUMNS / PANEL_FLOATS][HALF_ROWS][PANEL_ROW_BYTES];
};

template <typename T, Gathers GATHERS>
struct Shared {
    Pipeline<T, Form::WEIGHT_GRADIENT, GATHERS, DEPTH, STAGES> pipeline;
    Half halves[MULTIPLYING_WARPS];
};

/* HALF_ROWS x BOX elements of the gradient. */
struct GradientBox {
    const CUtensorMap &map;
    unsigned panel, half;

    __device__ __forceinline__ void start_storing(const void *shared) const {
        asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.tile.bulk_group [%0, {0, 0, 0, %1, %2}], [%3];"
                     :
                     : "l"(&map), "r"(panel), "r"(half), "r"(shared_address(shared))
                     : "memory");
    }
    __device__ __forceinline__ void start_adding(const void *shared) const {
        asm volatile(
            "cp.reduce.async.bulk.tensor.5d.global.shared::cta.add.tile.bulk_group [%0, {0, 0, 0, %1, %2}], [%3];"
            :
            : "l"(&map), "r"(panel), "r"(half), "r"(shared_address(shared))
            : "memory");
    }
    __device__ __forceinline__ void prefetch() const {
        asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {0, 0, 0, %1, %2}];"
                     :
                     : "l"(&map), "r"(panel), "r"(half));
    }
};

/* By a warp: waits until its closed groups have left shared memory. */
__device__ __forceinline__ void await_boxes() {
    await_sent<0>();
    __syncwarp();
}

/* A warp's sums: the upper rows in shared memory, and the lower in registers until the upper have left. A half takes a
 * tick for each box, and one in which they drain. Going slowly leaves the copy engine free for the operands. */
template <bool OVERWRITE>
struct Backlog {
    static constexpr int HALF_TICKS = BOXES + 1;
    const CUtensorMap &map;
    Half &staged;
    float2 held[2 * JOB_BLOCKS];
    unsigned first_panel, first_half, boxes;
    int left;

    /* pair(i) is this lane's two sums among the 8 columns from 8 i on. */
    template <typename Pair>
    __device__ __forceinline__ void stage(Pair pair) const {
        const unsigned row = sum_row(0) % 4 * 2 + sum_row(0) / 4;
        const unsigned own = row * PANEL_ROW_BYTES + (sum_column(0) * sizeof(float) ^ row * 16);
        await_boxes();
#pragma unroll
        for (int i = 0; i < 2 * JOB_BLOCKS; i++) {
            const int column = 8 * i;
            char *panel = staged.panels[column / PANEL_FLOATS][0];
            *reinterpret_cast<float2 *>(panel + (own ^ column % PANEL_FLOATS * sizeof(float))) = pair(i);
        }
        fence_async_proxy();
        __syncwarp();
    }

    __device__ __forceinline__ GradientBox box_at(unsigned half, unsigned box) const {
        return {map, first_panel + box * (BOX / PANEL_FLOATS), first_half + half};
    }

    __device__ __forceinline__ void take(const JobSums &c, const ResultTile &tile) {
        first_panel = (unsigned)tile.column / PANEL_FLOATS;
        first_half = (unsigned)tile.row / HALF_ROWS;
        boxes = (unsigned)tile.columns / BOX;
        left = 2 * HALF_TICKS;
        if (!OVERWRITE && is_elected()) {
#pragma unroll
            for (int box = 0; box < BOXES; box++) {
                if (box < boxes) box_at(0, box).prefetch();
            }
        }
        __syncwarp();
        stage([&](int i) { return make_float2(c[i / 2].halves[i % 2][0], c[i / 2].halves[i % 2][1]); });
        /* Zeros are added because ptxas would merge a plain copy with the sums, and serialise wgmma. */
#pragma unroll
        for (int i = 0; i < 2 * JOB_BLOCKS; i++) {
            held[i] = make_float2(c[i / 2].halves[i % 2][2] + 0.0F, c[i / 2].halves[i % 2][3] + 0.0F);
        }
    }

    __device__ __forceinline__ int ticks_left() const {
        return left;
    }

    __device__ __forceinline__ void tick() {
        if (left == HALF_TICKS) stage([&](int i) { return held[i]; });
        const unsigned half = left <= HALF_TICKS, box = (2 - half) * HALF_TICKS - left;
        left--;
        if (box >= boxes) return commit_boxes();
        if (is_elected()) {
            const char *source = staged.panels[box * (BOX / PANEL_FLOATS)][0];
            if (!OVERWRITE && half == 0) box_at(1, box).prefetch();
            if (OVERWRITE) box_at(half, box).start_storing(source);
            if (!OVERWRITE) box_at(half, box).start_adding(source);
        }
        __syncwarp();
    }

    __device__ __forceinline__ void finish() const {
        await_boxes();
    }
};

template <typename T, Gathers GATHERS, bool OVERWRITE>
__global__ void __launch_bounds__(HOPPER_THREADS, 1)
    hopper_weights_kernel(const __grid_constant__ HopperProduct p, const __grid_constant__ CUtensorMap gradient) {
    if constexpr (HOPPER_CODE) {
        auto &shared = swizzled_shared<Shared<T, GATHERS>>();
        shared.pipeline.run(p, [&](int warp) { return Backlog<OVERWRITE>{gradient, shared.halves[warp]}; });
    }
}

} // namespace

template <typename T, Form FORM, Gathers GATHERS, typename Epilogue>
bool HopperGrouped<T, FORM, GATHERS, Epilogue>::run(Launch *launch, const GroupedProduct &p, const Epilogue &epilogue) {
    const Matrix &gradient = epilogue.gradient;
    if (!has_whole_boxes(gradient, gradient.rows) || p.a.matrix.cols % BOX != 0) return false;
    const auto kernel =
        epilogue.overwrite ? hopper_weights_kernel<T, GATHERS, true> : hopper_weights_kernel<T, GATHERS, false>;
    return launch_hopper_product<FORM>(launch, kernel, DEPTH, sizeof(Shared<T, GATHERS>), p,
                                       floats_map(launch, gradient, BOX));
}

template struct HopperGrouped<__nv_bfloat16, Form::WEIGHT_GRADIENT, GATHERS_A, AddToGradient>;
template struct HopperGrouped<__nv_bfloat16, Form::WEIGHT_GRADIENT, GATHERS_B, AddToGradient>;
template struct HopperGrouped<__half, Form::WEIGHT_GRADIENT, GATHERS_A, AddToGradient>;
template struct HopperGrouped<__half, Form::WEIGHT_GRADIENT, GATHERS_B, AddToGradient>;
