/* On Hopper, the experts' weight gradients. Each warp passes its sums through shared memory, a slice at a time, to the
 * copy engine, which adds them to the gradient in the L2 cache while the next job is multiplied. An element gets one
 * addition a launch, so there is no order to vary. */
#include "kernels/cuda/grouped_hopper.cuh"

namespace {

constexpr int WARPGROUPS = MULTIPLIERS + 1, THREADS = WARPGROUPS * WARPGROUP;
constexpr int SLICES = 5, SLICE_ROWS = 16, SLICE_COLUMNS = PANEL_ROW_BYTES / sizeof(float);

/* Swizzled like a panel. */
struct alignas(SWIZZLE_BYTES) Slice {
    char rows[SLICE_ROWS][PANEL_ROW_BYTES];
};

template <typename T, Gathers GATHERS>
struct Shared {
    Pipeline<T, Form::WEIGHT_GRADIENT, GATHERS> pipeline;
    Slice slices[MULTIPLIERS * GROUP_WARPS][SLICES];
};

__device__ __forceinline__ void start_adding(const CUtensorMap &map, int row, int column, const Slice &slice) {
    asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.tile.bulk_group [%0, {%1, %2}], [%3];\n"
                 "cp.async.bulk.commit_group;"
                 :
                 : "l"(&map), "r"(column), "r"(row), "r"(shared_address(&slice))
                 : "memory");
}

__device__ __forceinline__ void start_storing(const CUtensorMap &map, int row, int column, const Slice &slice) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.tile.bulk_group [%0, {%1, %2}], [%3];\n"
                 "cp.async.bulk.commit_group;"
                 :
                 : "l"(&map), "r"(column), "r"(row), "r"(shared_address(&slice))
                 : "memory");
}

/* Waits until all but this thread's newest PENDING slices have left shared memory. */
template <int PENDING>
__device__ __forceinline__ void await_slices() {
    asm volatile("cp.async.bulk.wait_group.read %0;" : : "n"(PENDING) : "memory");
}

/* Odd rows write the two blocks in the other order, so that neighbouring rows meet no bank twice. */
__device__ __forceinline__ void fill_slice(Slice &slice, const Sums &left, const Sums &right) {
    const bool odd = sum_row(0) % 2;
#pragma unroll
    for (int i = 0; i < 2 * Sums::VALUES; i += 2) {
        const int v = i % Sums::VALUES, row = sum_row(v);
        const bool from_right = odd != (i >= Sums::VALUES);
        const int offset = (from_right * 16 + sum_column(v)) * (int)sizeof(float) ^ row % 8 * 16;
        *reinterpret_cast<float2 *>(&slice.rows[row][offset]) =
            make_float2(from_right ? right[v] : left[v], from_right ? right[v + 1] : left[v + 1]);
    }
}

template <typename S>
__device__ __forceinline__ void multiply_jobs(S &shared, const CUtensorMap &gradient, bool overwrite, int group) {
    const int warp = __shfl_sync(ALL_LANES, (int)threadIdx.x / WARP - GROUP_WARPS, 0);
    const bool leads = threadIdx.x % WARP == 0;
    unsigned turn = 0, slice_turn = 0;
    JobSums c = {};
    shared.pipeline.for_each_job([&](const WideJob &job) {
        if (!shared.pipeline.multiply(c, job, group, turn)) return;
#pragma unroll
        for (int column = 0; column < JOB_COLUMNS; column += SLICE_COLUMNS) {
            if (column >= job.tile.columns) continue;
            Slice &slice = shared.slices[warp][slice_turn++ % SLICES];
            if (leads) await_slices<SLICES - 1>();
            __syncwarp();
            fill_slice(slice, c[column / 16], c[column / 16 + 1]);
            fence_async_proxy();
            __syncwarp();
            const int row = (int)job.tile.row + warp * SLICE_ROWS;
            if (leads && overwrite) start_storing(gradient, row, job.tile.column + column, slice);
            if (leads && !overwrite) start_adding(gradient, row, job.tile.column + column, slice);
        }
    });
    if (leads) await_slices<0>();
}

/* Jobs are about equally long. Blocks that began together would all multiply, and then all wait for memory. */
__device__ __forceinline__ void stagger(const HopperProduct &p) {
    constexpr unsigned STEP_NANOSECONDS = 700, ADDING_NANOSECONDS = 4000, FEWEST_JOBS = 8;
    constexpr int MOST_STEPS = 64;
    if (p.jobs < FEWEST_JOBS * gridDim.x) return;
    const unsigned steps = min(p.groups.starts[p.groups.experts] / p.groups.experts / BOX, MOST_STEPS);
    __nanosleep((steps * STEP_NANOSECONDS + ADDING_NANOSECONDS) / gridDim.x * blockIdx.x);
}

/* Over a job's last steps, each loading thread brings one row of its gradient into the L2 cache. Any earlier, and
 * the blocks' tiles would push each other out. */
__device__ __forceinline__ void prefetch_gradient(const Matrix &gradient, const WideJob &job, int depth) {
    constexpr int STEPS = 4;
    const int steps = min(STEPS, (job.depth + BOX - 1) / BOX), left = (job.depth - 1 - depth) / BOX;
    if (left != (int)(threadIdx.x % WARP) * steps / WARP || (int)threadIdx.x >= job.tile.rows) return;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                 :
                 : "l"(element_at<float>(gradient, job.tile.row + threadIdx.x, job.tile.column)),
                   "r"(job.tile.columns * (int)sizeof(float)));
}

template <typename T, Gathers GATHERS>
__global__ void __launch_bounds__(THREADS, 1)
    hopper_weights_kernel(const __grid_constant__ HopperProduct p, const __grid_constant__ CUtensorMap map,
                          Matrix gradient, bool overwrite) {
    if constexpr (HOPPER_CODE) {
        auto &shared = swizzled_shared<Shared<T, GATHERS>>();
        if (threadIdx.x == 0) {
            shared.pipeline.start();
            fence_async_proxy();
        }
        __syncthreads();
        const int group = warpgroup_index();
        if (group == 0) {
            stagger(p);
            shared.pipeline.load(p, [&](const WideJob &job, int depth) {
                if (!overwrite) prefetch_gradient(gradient, job, depth);
            });
        } else {
            multiply_jobs(shared, map, overwrite, group - 1);
        }
    }
}

} // namespace

template <typename T, Form FORM, Gathers GATHERS, typename Epilogue>
bool HopperGrouped<T, FORM, GATHERS, Epilogue>::run(Launch *launch, const GroupedProduct &p, const Epilogue &epilogue) {
    const Matrix &gradient = epilogue.gradient;
    /* With few pairs the work is moving the gradient, which the portable form's loads and stores do faster. */
    constexpr int64_t FEW_PAIRS = 512, CACHED_ELEMENTS = 1 << 24;
    const int64_t pairs = (GATHERS == GATHERS_A ? p.b : p.a).matrix.rows;
    if (!epilogue.overwrite && pairs < FEW_PAIRS * p.groups.experts && gradient.rows * gradient.cols > CACHED_ELEMENTS)
        return false;
    return has_whole_boxes(gradient, gradient.rows) &&
           launch_hopper_product<FORM>(launch, hopper_weights_kernel<T, GATHERS>, WARPGROUPS,
                                       sizeof(Shared<T, GATHERS>), p, floats_map(launch, gradient, SLICE_ROWS),
                                       gradient, epilogue.overwrite);
}

template struct HopperGrouped<__nv_bfloat16, Form::WEIGHT_GRADIENT, GATHERS_A, AddToGradient>;
template struct HopperGrouped<__nv_bfloat16, Form::WEIGHT_GRADIENT, GATHERS_B, AddToGradient>;
template struct HopperGrouped<__half, Form::WEIGHT_GRADIENT, GATHERS_A, AddToGradient>;
template struct HopperGrouped<__half, Form::WEIGHT_GRADIENT, GATHERS_B, AddToGradient>;
