/* A grouped product's main loop on wgmma. A block has one warp that draws jobs (grouped_hopper_jobs.cuh), three that
 * load (grouped_hopper_loads.cuh), and two warpgroups that multiply, 64 rows each. Those have nothing to do while the
 * tensor cores work, so each warp keeps its finished sums as a "backlog", and takes that to global memory a little at
 * each step of the next job. A backlog has take(sums, tile), then needs ticks_left() calls of tick(), and at the very
 * end finish(). */
#pragma once

#include "kernels/cuda/grouped_hopper_loads.cuh"

constexpr int MULTIPLIERS = TILE_ROWS / GROUP_ROWS;
constexpr int MULTIPLYING_WARPS = MULTIPLIERS * GROUP_WARPS, HOPPER_THREADS = (1 + MULTIPLIERS) * WARPGROUP;
constexpr int JOB_BLOCKS = JOB_COLUMNS / 16;

using JobSums = Sums[JOB_BLOCKS];

template <typename T, Form FORM, Gathers GATHERS, int DEPTH, int STAGES>
struct Pipeline {
    using Loads = Operands<T, FORM, GATHERS, DEPTH, STAGES>;
    Loads operands;

    struct Turns {
        unsigned job, step;
    };

    template <int BLOCKS>
    __device__ __forceinline__ void start_step(JobSums &c, unsigned turn, int group, bool adds) const {
        const auto &stage = operands.stages[turn % STAGES];
        const auto a = describe<Loads::DOWN_A>(stage.a[group]);
        const auto b = describe<Loads::DOWN_B>(stage.b[0]); /* the other boxes follow it, as rows or as panels */
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < DEPTH; k += 16) wgmma(reinterpret_cast<Sums(&)[BLOCKS]>(c), a, b, k, adds || k > 0);
        wgmma_commit();
    }

    /* Sums the first BLOCKS blocks of 16 columns, which may be none, and returns the next job. The backlog is spread
     * evenly over the steps, and where it can be, the two warpgroups' over different ones. */
    template <int BLOCKS, typename Backlog>
    __device__ __forceinline__ WideJob sum(JobSums &c, int length, int group, Turns &turns, Backlog &backlog) {
        const int steps = (unsigned)(length + DEPTH - 1) / DEPTH, ticks = backlog.ticks_left();
        int credit = group == 0 ? steps - 1 : (steps - 1) / 2;
#pragma unroll 1
        for (int step = 0; step < steps; step++, turns.step++) {
            operands.ring.await(turns.step);
            if constexpr (BLOCKS > 0) start_step<BLOCKS>(c, turns.step, group, step > 0);
            wgmma_wait<1>();
            if (step > 0) operands.ring.release(turns.step - 1);
#pragma unroll 1
            for (credit += ticks; credit >= steps; credit -= steps) backlog.tick();
        }
        const WideJob next = operands.board.take(turns.job++);
        wgmma_wait<0>();
        settle(c);
        operands.ring.release(turns.step - 1);
        __syncwarp(); /* or the compiler takes the loop over jobs to diverge, and keeps nothing in uniform registers */
        return next;
    }

    /* A multiplying warp's whole work. */
    template <typename Backlog>
    __device__ __forceinline__ void multiply(int warp, Backlog backlog) {
        const int group = warp / GROUP_WARPS, skipped = warp * WARP_ROWS;
        JobSums c = {};
        Turns turns = {};
        for (WideJob job = operands.board.take(turns.job++); job.depth > 0;) {
            const ResultTile tile = {job.expert, job.row + skipped, job.column, job.rows - skipped, job.columns};
            if (group * BOX >= job.rows) {
                job = sum<0>(c, job.depth, group, turns, backlog);
                continue;
            }
            job = job.columns == JOB_COLUMNS ? sum<JOB_BLOCKS>(c, job.depth, group, turns, backlog)
                                             : sum<(JOB_COLUMNS - BOX) / 16>(c, job.depth, group, turns, backlog);
            backlog.take(c, tile);
        }
#pragma unroll 1
        while (backlog.ticks_left() > 0) backlog.tick();
        backlog.finish();
    }

    /* The whole kernel. make_backlog(warp) is called by each multiplying warp. */
    template <typename MakeBacklog>
    __device__ __forceinline__ void run(const HopperProduct &p, MakeBacklog make_backlog) {
        constexpr int LOADING_REGISTERS = 56, MULTIPLYING_REGISTERS = 224;
        if (threadIdx.x == 0) {
            operands.start(MULTIPLYING_WARPS);
            fence_async_proxy();
        }
        __syncthreads();
        const int warp = uniform((int)threadIdx.x / WARP);
        if (warp < GROUP_WARPS) {
            lower_registers<LOADING_REGISTERS>();
            if (warp < Loads::LOADERS) {
                operands.load(p, warp);
            } else {
                operands.post_jobs(p);
            }
        } else {
            raise_registers<MULTIPLYING_REGISTERS>();
            multiply(warp - GROUP_WARPS, make_backlog(warp - GROUP_WARPS));
        }
    }
};

inline bool has_whole_boxes(const Matrix &m, int64_t rows) {
    return rows_aligned(m) && m.cols % BOX == 0 && rows > 0 && rows < INT32_MAX - 2 * TILE_ROWS && m.stride < INT32_MAX;
}

/* Returns false, and does nothing, unless both operands are made of whole, aligned boxes. */
template <Form FORM, typename Kernel, typename... Arguments>
bool launch_hopper_product(Launch *launch, Kernel kernel, int depth, size_t shared_bytes, const GroupedProduct &p,
                           const Arguments &...arguments) {
    Matrix b = p.b.matrix;
    if (FORM != Form::WEIGHT_GRADIENT) b.rows *= p.groups.experts;
    /* A list of an expert's rows pairs gates with ups, and then a job takes whole pairs of boxes. */
    const int unit = FORM == Form::FORWARD && p.b.row_at ? TILE_COLUMNS : BOX;
    if (!has_whole_boxes(p.a.matrix, p.a.matrix.rows) || !has_whole_boxes(b, b.rows)) return false;
    if (FORM == Form::FORWARD && p.b.matrix.rows % unit != 0) return false;

    HopperProduct h = {p, panels_map(launch, p.a.matrix, depth, BOX), panels_map(launch, b, depth, BOX)};
    h.drawn = scratch_array<unsigned>(launch, 1);
    h.unit = unit;
    h.units = p.columns / unit;
    h.down_an_expert = ceil_div(p.a.matrix.cols, TILE_ROWS);
    const int64_t down = FORM == Form::WEIGHT_GRADIENT ? p.groups.experts * h.down_an_expert : p.groups.most_runs;
    /* With few rows, as in decoding, narrower jobs let more multiprocessors read the weights. */
    CudaDevice *device = cuda_device(launch);
    h.across = max_i64(ceil_div(p.columns, JOB_COLUMNS), min_i64(h.units, device->multiprocessors / down));
    h.jobs = h.across * down;
    if (!launch->measuring) {
        cuda_check(device, cudaMemsetAsync(h.drawn, 0, sizeof *h.drawn, device->stream), "clear a counter");
    }
    launch_kernel(launch, kernel, min_i64(h.jobs, device->multiprocessors), HOPPER_THREADS, shared_bytes, h,
                  arguments...);
    return true;
}
