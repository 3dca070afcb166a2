/* output = gain * rms(input) over each run of columns, and its gradient: the core of norm, gated_norm and rope.
 *
 * A team of threads keeps to one run and walks down the rows. Each thread holds one pack, its gains and their
 * gradients in registers, and loads the next row before it works on this one. Runs too wide for that are read again
 * from the cache for each step. A kernel's own file supplies what comes before and after the norm, as `Steps`:
 *
 *     static constexpr bool BACKWARD, TUNED             without TUNED, only the rereading kernel is compiled
 *     Loaded load(RunPlace)                             its operands, still packed
 *     Floats input(Loaded)                              of the norm
 *     Floats output_gradient(Loaded, RunPlace)          backward only
 *     void store(Loaded, RunPlace, Normalised) */
#pragma once

#include <utility>

#include "kernels/cuda/walk.cuh"
#include "kernels/operands/norm.h"

struct Runs {
    int64_t rows, columns, width;
    Gain gain;
    int64_t gain_count; /* `width` or `columns` */
    bool normalises;    /* if not, output = input */
    bool subtracts_mean;
};

struct RunPlace : Place {
    int64_t offset; /* in the run */
};

struct Normalised {
    float inverse_rms;
    Floats output;
    Floats input_gradient; /* backward only */
};

__device__ __forceinline__ Floats load_gains(const Gain &gain, int64_t first, int count) {
    const Floats weight = load_floats(gain.weight + first, gain.weight ? count : 0);
    const float centre = gain.zero_centred || !gain.weight ? 1.0F : 0.0F;
    return make_floats([&](int i) { return centre + weight[i]; });
}

namespace normalising {

/* A kernel is compiled for a number of threads on a multiprocessor, which leaves each 64, 80 or 128 registers. The
 * backward pass spills with 64, so it takes those only for runs that need as many threads. */
constexpr int MOST_THREADS = 1024, LEAN_THREADS = 768, ROOMY_THREADS = 512, SMALL_TEAMS_BLOCK = 128;

/* Steps whose backward pass fits 80 registers say so, and have more rows in flight. */
template <typename Steps>
constexpr bool is_lean = false;

/* With x the centred input and g = gain * output_gradient: the sums of x^2, g x and g. */
struct Sums {
    float squares, along, gradient;
};

/* A team is the blockDim.x threads of one threadIdx.y: part of a warp, or the whole block. */
struct Team {
    int64_t first_row, first_column;
    bool has_work;
    int turn;

    __device__ __forceinline__ Team(const Runs &runs, int row_step) : turn(0) {
        const unsigned index = blockIdx.x * blockDim.y + threadIdx.y, per_row = runs.columns / runs.width;
        first_row = index / per_row;
        first_column = index % per_row * runs.width;
        has_work = first_row < row_step;
    }

    __device__ __forceinline__ RunPlace place(const Runs &runs, int64_t rows_down, int64_t offset) const {
        const int64_t row = first_row + rows_down;
        return {{row, first_column + offset, has_work && row < runs.rows ? pack_count(offset, runs.width) : 0}, offset};
    }

    __device__ __forceinline__ Floats gains(const Runs &runs, int64_t offset) const {
        const int64_t first = runs.gain_count == runs.width ? offset : first_column + offset;
        return load_gains(runs.gain, first, pack_count(offset, runs.width));
    }

    /* Two buffers take turns, so one barrier is enough. */
    __device__ __forceinline__ Sums sum(Sums own, bool has_along, bool has_gradient) {
        __shared__ float4 of_warp[2][MOST_THREADS / WARP];
        own.squares = warp_sum(own.squares, blockDim.x);
        if (has_along) own.along = warp_sum(own.along, blockDim.x);
        if (has_gradient) own.gradient = warp_sum(own.gradient, blockDim.x);
        if (blockDim.x <= WARP) return own;
        turn ^= 1;
        if (threadIdx.x % WARP == 0)
            of_warp[turn][threadIdx.x / WARP] = make_float4(own.squares, own.along, own.gradient, 0.0F);
        __syncthreads();
        Sums all = {};
#pragma unroll 2
        for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) {
            const float4 part = of_warp[turn][warp];
            all = {all.squares + part.x, all.along + part.y, all.gradient + part.z};
        }
        return all;
    }

    __device__ __forceinline__ float sum(float own) {
        return sum({own, 0.0F, 0.0F}, false, false).squares;
    }
};

/* One pack on its way through the norm. */
struct Operands {
    Floats x, gain, output_gradient;

    __device__ __forceinline__ Operands(const Floats &input, const Floats &gains, const Floats &gradient)
        : x(input), gain(gains), output_gradient(gradient) {}

    template <typename Steps>
    __device__ __forceinline__ Operands(const Steps &steps, const typename Steps::Loaded &loaded, const RunPlace &at,
                                        const Floats &gains)
        : x(steps.input(loaded)), gain(gains), output_gradient() {
        if constexpr (Steps::BACKWARD) output_gradient = steps.output_gradient(loaded, at);
    }

    __device__ __forceinline__ void centre(float mean, int count) {
        x = make_floats([&](int i) { return i < count ? x[i] - mean : 0.0F; });
    }

    __device__ __forceinline__ Sums sums() const {
        const Floats g = gain * output_gradient;
        return {total(x * x), total(g * x), total(g)};
    }

    /* Also adds to `d_gain`. */
    __device__ __forceinline__ Normalised finish(const Runs &runs, const Sums &sums, float per_column,
                                                 Floats &d_gain) const {
        if (!runs.normalises) return {1.0F, x, output_gradient};
        const float inverse = rsqrtf(sums.squares * per_column + runs.gain.eps);
        const float along = sums.along * per_column * inverse;
        const float mean_gradient = runs.subtracts_mean ? sums.gradient * per_column : 0.0F;
        const Floats unit = x * inverse, g = gain * output_gradient;
        d_gain = d_gain + output_gradient * unit;
        return {inverse, unit * gain,
                make_floats([&](int i) { return inverse * (g[i] - mean_gradient - along * unit[i]); })};
    }
};

/* `partials` is [teams down the rows, columns]; it has no data unless the gains' gradient is wanted. */
template <typename Steps, int THREADS>
__global__ void __launch_bounds__(THREADS) held_kernel(Steps steps, Runs runs, Matrix partials) {
    const int row_step = partials.rows, offset = threadIdx.x * PACK;
    const float per_column = 1.0F / runs.width;
    Team team(runs, row_step);
    const Floats gains = team.gains(runs, offset);
    Floats d_gain = {};
    typename Steps::Loaded next = steps.load(team.place(runs, 0, offset));
    for (int64_t down = 0; down < runs.rows; down += row_step) {
        const RunPlace at = team.place(runs, down, offset);
        const typename Steps::Loaded loaded = next;
        next = steps.load(team.place(runs, down + row_step, offset));
        Operands own(steps, loaded, at, gains);
        if (runs.subtracts_mean) own.centre(team.sum(total(own.x)) * per_column, at.count);
        Sums sums = {};
        if (runs.normalises) sums = team.sum(own.sums(), Steps::BACKWARD, Steps::BACKWARD && runs.subtracts_mean);
        if (at.count > 0) steps.store(loaded, at, own.finish(runs, sums, per_column, d_gain));
    }
    if (Steps::BACKWARD && partials.data) store_floats<float>(partials, team.place(runs, 0, offset), d_gain);
}

template <typename Steps>
__global__ void __launch_bounds__(ROOMY_THREADS) rereading_kernel(Steps steps, Runs runs, Matrix partials) {
    const int row_step = partials.rows, first = threadIdx.x * PACK, step = blockDim.x * PACK;
    const float per_column = 1.0F / runs.width;
    Team team(runs, row_step);
    for (int64_t down = 0; down < runs.rows; down += row_step) {
        float mean = 0.0F;
        if (runs.subtracts_mean) {
            for (int64_t offset = first; offset < runs.width; offset += step) {
                mean += total(steps.input(steps.load(team.place(runs, down, offset))));
            }
            mean = team.sum(mean) * per_column;
        }
        /* The first pass sums and the second stores. They are one loop so that the code is there once. */
        Sums sums = {};
#pragma unroll 1
        for (int pass = 0; pass < 2; pass++) {
            if (pass == 1) sums = team.sum(sums, Steps::BACKWARD, Steps::BACKWARD);
            for (int64_t offset = first; offset < runs.width; offset += step) {
                const RunPlace at = team.place(runs, down, offset);
                const typename Steps::Loaded loaded = steps.load(at);
                Operands own(steps, loaded, at, team.gains(runs, offset));
                own.centre(mean, at.count);
                if (pass == 0) {
                    const Sums more = own.sums();
                    sums = {sums.squares + more.squares, sums.along + more.along, sums.gradient + more.gradient};
                    continue;
                }
                if (at.count == 0) continue;
                const Place partial = team.place(runs, 0, offset);
                Floats d_gain = {};
                if (Steps::BACKWARD && down > 0) d_gain = unpack(load_pack<float>(partials, partial));
                steps.store(loaded, at, own.finish(runs, sums, per_column, d_gain));
                if (Steps::BACKWARD && partials.data) store_floats<float>(partials, partial, d_gain);
            }
        }
    }
}

/* The kernel for runs of `packs`, and the threads that it was compiled for. */
template <typename Steps>
auto choose_kernel(int64_t packs) {
    if constexpr (Steps::TUNED) {
        if constexpr (Steps::BACKWARD) {
            constexpr int THREADS = is_lean<Steps> ? LEAN_THREADS : ROOMY_THREADS;
            if (packs <= THREADS) return std::pair(&held_kernel<Steps, THREADS>, THREADS);
        }
        if (packs <= MOST_THREADS) return std::pair(&held_kernel<Steps, MOST_THREADS>, MOST_THREADS);
    }
    return std::pair(&rereading_kernel<Steps>, ROOMY_THREADS);
}

} // namespace normalising

template <typename Steps>
void launch_normalise(Launch *launch, const Steps &steps, const Runs &runs) {
    using namespace normalising;
    if (runs.rows == 0 || runs.columns == 0) return;
    const int64_t packs = ceil_div(runs.width, PACK), per_row = runs.columns / runs.width;
    const auto [kernel, resident_threads] = choose_kernel<Steps>(packs);
    const int team = packs <= WARP ? lanes_for(runs.width) : min_i64(round_up(packs, WARP), resident_threads);
    const dim3 block(team, team <= WARP ? SMALL_TEAMS_BLOCK / team : 1);
    const int blocks = cuda_device(launch)->multiprocessors * (resident_threads / (block.x * block.y));
    const int64_t teams_down = min_i64(runs.rows, max_i64(1, blocks * block.y / per_row));

    float *d_gain = Steps::BACKWARD && runs.normalises ? runs.gain.d_weight : nullptr;
    float *partials = d_gain ? scratch_array<float>(launch, teams_down * runs.columns) : nullptr;
    launch_kernel(launch, kernel, ceil_div(teams_down * per_row, block.y), block, 0, steps, runs,
                  matrix_dense(partials, teams_down, runs.columns, DTYPE_F32));
    add_partials(launch, partials, teams_down * runs.columns / runs.gain_count, runs.gain_count, d_gain);
}
