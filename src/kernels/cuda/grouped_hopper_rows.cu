/* On Hopper, the grouped products whose results have a row for each place. The multiplying warpgroups stage a job as
 * two tiles and start the next; meanwhile a fourth warpgroup runs the epilogue. */
#include "kernels/cuda/grouped_hopper.cuh"
#include "kernels/cuda/grouped_hopper_epilogues.cuh"

namespace {

constexpr int WARPGROUPS = MULTIPLIERS + 2, THREADS = WARPGROUPS * WARPGROUP;
constexpr int LOADING_REGISTERS = 64, MULTIPLYING_REGISTERS = 160; /* the epilogue keeps its 128 */

template <typename T, Form FORM, Gathers GATHERS>
struct Shared {
    Pipeline<T, FORM, GATHERS> pipeline;
    alignas(16) T tiles[2][Staged<T>::BYTES / sizeof(T)];
    Ring<2> tile_ring;
};

/* The inverse of ldmatrix_x4. */
__device__ __forceinline__ void stmatrix_x4(void *row, const uint32_t (&r)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
                 :
                 : "r"(shared_address(row)), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
                 : "memory");
}

template <typename T, Form FORM, Gathers GATHERS>
__device__ __forceinline__ void multiply_jobs(Shared<T, FORM, GATHERS> &shared, int group) {
    const int lane = threadIdx.x % WARP, row = group * BOX + threadIdx.x % WARPGROUP / WARP * 16 + lane % 16;
    unsigned turn = 0, tile_turn = 0;
    JobSums c = {};
    shared.pipeline.for_each_job([&](const WideJob &job) {
        const bool has_rows = shared.pipeline.multiply(c, job, group, turn);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (!job.has_half(half)) continue;
            Mbarrier &filled = shared.tile_ring.claim(tile_turn);
            T *own = Staged<T>{shared.tiles[tile_turn++ % 2]}.at(row, lane / 16 * PACK);
            if (has_rows) {
#pragma unroll
                for (int i = 0; i < HALF_BLOCKS; i++) {
                    stmatrix_x4(own + 16 * i, to_fragment<T>(c[half * HALF_BLOCKS + i]).words);
                }
            }
            __syncwarp();
            if (lane == 0) filled.arrive();
        }
    });
}

template <typename T, Form FORM, Gathers GATHERS, typename Epilogue>
__device__ __forceinline__ void finish_jobs(Shared<T, FORM, GATHERS> &shared, const Epilogue &epilogue) {
    unsigned turn = 0;
    shared.pipeline.for_each_job([&](const WideJob &job) {
        epilogue.prefetch(job.half_tile(0));
#pragma unroll 1
        for (int half = 0; job.has_half(half); half++, turn++) {
            shared.tile_ring.await(turn);
            if (job.has_half(half + 1)) epilogue.prefetch(job.half_tile(half + 1));
            finish_tile(epilogue, job.half_tile(half), Staged<T>{shared.tiles[turn % 2]});
            shared.tile_ring.release(turn);
        }
    });
}

template <typename T, Form FORM, Gathers GATHERS, typename Epilogue>
__global__ void __launch_bounds__(THREADS, 1)
    hopper_rows_kernel(const __grid_constant__ HopperProduct p, const __grid_constant__ Epilogue epilogue) {
    if constexpr (HOPPER_CODE) {
        auto &shared = swizzled_shared<Shared<T, FORM, GATHERS>>();
        if (threadIdx.x == 0) {
            shared.pipeline.start();
            shared.tile_ring.start(MULTIPLIERS * GROUP_WARPS, GROUP_WARPS);
            fence_async_proxy();
        }
        __syncthreads();
        const int group = warpgroup_index();
        if (group == 0) { /* epilogues count on being the block's first threads */
            finish_jobs(shared, epilogue);
        } else if (group <= MULTIPLIERS) {
            raise_registers<MULTIPLYING_REGISTERS>();
            multiply_jobs(shared, group - 1);
        } else {
            lower_registers<LOADING_REGISTERS>();
            shared.pipeline.load(p, [](const WideJob &, int) {});
        }
    }
}

} // namespace

template <typename T, Form FORM, Gathers GATHERS, typename Epilogue>
bool HopperGrouped<T, FORM, GATHERS, Epilogue>::run(Launch *launch, const GroupedProduct &p, const Epilogue &epilogue) {
    return launch_hopper_product<FORM>(launch, hopper_rows_kernel<T, FORM, GATHERS, Epilogue>, WARPGROUPS,
                                       sizeof(Shared<T, FORM, GATHERS>), p, epilogue);
}

template struct HopperGrouped<__nv_bfloat16, Form::FORWARD, GATHERS_BOTH, ActivateRows<__nv_bfloat16>>;
template struct HopperGrouped<__nv_bfloat16, Form::FORWARD, GATHERS_NEITHER, StoreRows<__nv_bfloat16>>;
template struct HopperGrouped<__nv_bfloat16, Form::INPUT_GRADIENT, GATHERS_A, ActivateRowsBackward<__nv_bfloat16>>;
template struct HopperGrouped<__nv_bfloat16, Form::INPUT_GRADIENT, GATHERS_NEITHER, StoreRows<__nv_bfloat16>>;
template struct HopperGrouped<__half, Form::FORWARD, GATHERS_BOTH, ActivateRows<__half>>;
template struct HopperGrouped<__half, Form::FORWARD, GATHERS_NEITHER, StoreRows<__half>>;
template struct HopperGrouped<__half, Form::INPUT_GRADIENT, GATHERS_A, ActivateRowsBackward<__half>>;
template struct HopperGrouped<__half, Form::INPUT_GRADIENT, GATHERS_NEITHER, StoreRows<__half>>;
