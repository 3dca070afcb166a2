/* A grouped product's main loop on wgmma. A block stays on its multiprocessor and draws jobs of 128 x 256 sums from a
 * counter. One warpgroup loads: by the copy engine where rows are consecutive, and by cp.async where they are gathered.
 * Two multiply, 64 rows each. No sum is shared between jobs, so the order in which they are drawn changes no bit. */
#pragma once

#include "kernels/cuda/grouped_epilogues.cuh"
#include "kernels/cuda/hopper.cuh"

/* Operands move in square boxes, which serve whichever way the sums run. */
constexpr int BOX = PANEL_COLUMNS, JOB_COLUMNS = 2 * TILE_COLUMNS;
constexpr int MULTIPLIERS = TILE_ROWS / BOX, GROUP_WARPS = WARPGROUP / WARP;
constexpr int HALF_BLOCKS = TILE_COLUMNS / 16;

template <typename T>
using Box = Panels<T, BOX, BOX>;

using JobSums = Sums[2 * HALF_BLOCKS];

struct HopperProduct : GroupedProduct {
    CUtensorMap a_map, b_map;
    unsigned *drawn; /* counts the jobs that blocks have taken */
    unsigned across, down_an_expert, jobs;
};

struct WideJob {
    ResultTile tile;
    int first_place;
    int depth; /* the length of the sums; below 0: no job is left */

    __device__ __forceinline__ bool has_half(int half) const {
        return half * TILE_COLUMNS < tile.columns;
    }
    __device__ __forceinline__ ResultTile half_tile(int half) const {
        const int skipped = half * TILE_COLUMNS;
        return {tile.expert, tile.row, tile.column + skipped, tile.rows, min(TILE_COLUMNS, tile.columns - skipped)};
    }
};

/* One thread's supply of jobs, in find_job's order. It asks for a job's number two jobs ahead, and for its places one
 * ahead, and so never waits for memory. */
template <Form FORM>
struct JobSource {
    unsigned index, next_index;
    Run run;
    int end;

    __device__ __forceinline__ void start(const HopperProduct &p) {
        next_index = atomicInc(p.drawn, UINT32_MAX);
        advance(p);
    }
    __device__ __forceinline__ void advance(const HopperProduct &p) {
        index = next_index;
        next_index = atomicInc(p.drawn, UINT32_MAX);
        const unsigned down = min(index, p.jobs - 1) / p.across;
        if constexpr (FORM == Form::WEIGHT_GRADIENT) {
            run.expert = (int)(down / p.down_an_expert);
            run.first = p.groups.starts[run.expert];
            end = p.groups.starts[run.expert + 1];
        } else {
            run = p.groups.runs[down];
        }
    }
    __device__ __forceinline__ WideJob job(const HopperProduct &p) const {
        const int column = (int)(index % p.across) * JOB_COLUMNS, columns = min(JOB_COLUMNS, p.columns - column);
        const int a_columns = (int)p.a.matrix.cols;
        if constexpr (FORM == Form::WEIGHT_GRADIENT) {
            const int row = (int)(index / p.across % p.down_an_expert) * TILE_ROWS;
            const ResultTile tile = {run.expert, (int64_t)run.expert * a_columns + row, column,
                                     min(TILE_ROWS, a_columns - row), columns};
            return {tile, run.first, index < p.jobs ? end - run.first : -1};
        } else {
            const ResultTile tile = {run.expert, run.first, column, run.count, columns};
            return {tile, run.first, index < p.jobs && run.count > 0 ? a_columns : -1};
        }
    }
};

/* A loading thread's share of a gathered operand: one pack of every 16th row, in each box. */
template <typename T, bool SUMS_DOWN>
struct Gatherer {
    static constexpr int ACROSS = BOX / PACK, PASS = WARPGROUP / ACROSS, PASSES = (SUMS_DOWN ? BOX : TILE_ROWS) / PASS;
    const int32_t *row_at;
    const char *data;
    uint32_t row_bytes, source_rows[PASSES];
    int rows, row = threadIdx.x % WARPGROUP / ACROSS, column = threadIdx.x % ACROSS * PACK;

    __device__ __forceinline__ void start(const Gathered &g, int first_place, int places, int first_column) {
        row_at = g.row_at + first_place;
        data = reinterpret_cast<const char *>(element_at<T>(g.matrix, 0, first_column + column));
        row_bytes = (uint32_t)(g.matrix.stride * sizeof(T));
        rows = places;
        look_up(0);
    }
    __device__ __forceinline__ void look_up(int first) {
#pragma unroll
        for (int i = 0; i < PASSES; i++) source_rows[i] = __ldg(row_at + min(first + row + i * PASS, rows - 1));
    }
    /* Steps come in order. `extent` is how much of the boxes' other side is in use. */
    template <int BOXES>
    __device__ __forceinline__ void copy(Box<T> (&boxes)[BOXES], int depth, int extent) {
        char *own = reinterpret_cast<char *>(boxes[0].panel(0).at(row, column));
#pragma unroll
        for (int i = 0; i < PASSES; i++) {
            const char *source = data + (uint64_t)source_rows[i] * row_bytes;
            char *destination = own + i * PASS * PANEL_ROW_BYTES;
            if constexpr (SUMS_DOWN) {
#pragma unroll
                for (int box = 0; box < BOXES; box++) {
                    if (box * BOX >= extent) continue;
                    cp_async_16(destination + box * sizeof(Box<T>), source + box * PANEL_ROW_BYTES,
                                depth + row + i * PASS < rows);
                }
            } else if (row + i * PASS < extent) {
                cp_async_16(destination, source + depth * sizeof(T));
            }
        }
        if constexpr (SUMS_DOWN) look_up(depth + BOX);
    }
};

/* The box of an operand that one thread has the copy engine fetch at each step. `rows` is 0 if there is none. */
template <bool SUMS_DOWN>
struct BoxPath {
    int row, rows, column;

    template <typename T>
    __device__ __forceinline__ void copy(Box<T> &box, const CUtensorMap &map, int depth, Mbarrier &landed) const {
        if (rows <= 0) return;
        const int down = SUMS_DOWN ? depth : 0;
        load_panels(box, map, row + down, rows - down, column + depth - down, landed);
    }
};

/* The shared memory between the warpgroups, and each one's part in the main loop. */
template <typename T, Form FORM, Gathers GATHERS>
struct Pipeline {
    static constexpr bool DOWN_A = FORM == Form::WEIGHT_GRADIENT, DOWN_B = FORM != Form::FORWARD;
    static constexpr bool GATHERED_A = GATHERS & GATHERS_A, GATHERED_B = DOWN_A && GATHERS & GATHERS_B;
    static constexpr int STAGES = 3, QUEUED = 4;

    struct Stage {
        Box<T> a[MULTIPLIERS], b[JOB_COLUMNS / BOX];
    } stages[STAGES];
    Ring<STAGES> ring;
    Ring<QUEUED> queue;
    WideJob jobs[QUEUED];

    __device__ __forceinline__ void start() {
        ring.start(GROUP_WARPS + (GATHERED_A || GATHERED_B ? WARPGROUP : 0), MULTIPLIERS * GROUP_WARPS);
        queue.start(1, (int)blockDim.x / WARP);
    }

    /* Every warp of the block must take every job. */
    template <typename Before, typename Body>
    __device__ __forceinline__ void for_each_job(Before before, Body body) {
        for (unsigned turn = 0;; turn++) {
            before(turn);
            queue.await(turn);
            WideJob job = jobs[turn % QUEUED];
            job.depth = __shfl_sync(ALL_LANES, job.depth, 0); /* so that the compiler sees uniform loops */
            job.tile.rows = __shfl_sync(ALL_LANES, job.tile.rows, 0);
            job.tile.columns = __shfl_sync(ALL_LANES, job.tile.columns, 0);
            queue.release(turn);
            if (job.depth < 0) return;
            if (job.depth > 0) body(job);
        }
    }
    template <typename Body>
    __device__ __forceinline__ void for_each_job(Body body) {
        for_each_job([](unsigned) {}, body);
    }

    static __device__ __forceinline__ int first_a_column(const HopperProduct &p, const WideJob &job) {
        return DOWN_A ? (int)(job.tile.row - job.tile.expert * p.a.matrix.cols) : 0;
    }

    static __device__ __forceinline__ BoxPath<DOWN_A> a_path(const HopperProduct &p, const WideJob &job, int offset) {
        if (GATHERED_A || offset >= job.tile.rows) return {};
        if (DOWN_A) return {job.first_place, job.depth, first_a_column(p, job) + offset};
        return {job.first_place + offset, job.tile.rows - offset, 0};
    }

    static __device__ __forceinline__ BoxPath<DOWN_B> b_path(const HopperProduct &p, const WideJob &job, int offset) {
        const int column = job.tile.column + offset, origin = job.tile.expert * (int)p.b.matrix.rows;
        if (FORM == Form::INPUT_GRADIENT) { /* its epilogues expect zeros beyond the columns */
            return {origin, job.has_half(offset / TILE_COLUMNS) ? job.depth : 0, column};
        }
        if (GATHERED_B || offset >= job.tile.columns) return {};
        if (FORM == Form::WEIGHT_GRADIENT) return {job.first_place, job.depth, column};
        return {origin + (p.b.row_at ? __ldg(p.b.row_at + column) : column), job.tile.columns - offset, 0};
    }

    /* Warp w fetches box w of each operand that is not gathered. */
    template <typename Hook>
    __device__ __forceinline__ void load_job(const HopperProduct &p, const WideJob &job, unsigned &turn, Hook hook) {
        const int warp = __shfl_sync(ALL_LANES, (int)threadIdx.x / WARP % GROUP_WARPS, 0);
        Gatherer<T, DOWN_A> gatherer;
        if (GATHERED_A)
            gatherer.start(p.a, job.first_place, DOWN_A ? job.depth : job.tile.rows, first_a_column(p, job));
        if (GATHERED_B) gatherer.start(p.b, job.first_place, job.depth, job.tile.column);
        const BoxPath<DOWN_A> a = a_path(p, job, warp * BOX);
        const BoxPath<DOWN_B> b = b_path(p, job, warp * BOX);
#pragma unroll 1
        for (int depth = 0; depth < job.depth; depth += BOX, turn++) {
            Stage &stage = stages[turn % STAGES];
            Mbarrier &filled = ring.claim(turn);
            if (threadIdx.x % WARP == 0) {
                filled.arrive_expecting(((a.rows > 0) + (b.rows > 0)) * sizeof(Box<T>));
                a.copy(stage.a[warp % MULTIPLIERS], p.a_map, depth, filled);
                b.copy(stage.b[warp], p.b_map, depth, filled);
            }
            __syncwarp();
            if constexpr (GATHERED_A) gatherer.copy(stage.a, depth, job.tile.rows);
            if constexpr (GATHERED_B) gatherer.copy(stage.b, depth, job.tile.columns);
            if constexpr (GATHERED_A || GATHERED_B) filled.arrive_after_copies();
            hook(job, depth);
        }
    }

    /* The loading warpgroup's whole work. It calls hook(job, depth) after starting each step's copies. */
    template <typename Hook>
    __device__ __forceinline__ void load(const HopperProduct &p, Hook hook) {
        const bool draws = threadIdx.x % WARPGROUP == 0;
        JobSource<FORM> source = {};
        if (draws) source.start(p);
        const auto publish = [&](unsigned turn) {
            if (draws) {
                Mbarrier &filled = queue.claim(turn);
                jobs[turn % QUEUED] = source.job(p);
                filled.arrive();
                source.advance(p);
            }
            __syncwarp();
        };
        unsigned turn = 0;
        for_each_job(publish, [&](const WideJob &job) { load_job(p, job, turn, hook); });
    }

    /* An instruction must fit the registers that a block starts with, and with an epilogue's warpgroup those are 128.
     */
    template <int N>
    static __device__ __forceinline__ void start_product(Sums (&c)[N], Descriptor<T, DOWN_A> a, Descriptor<T, DOWN_B> b,
                                                         int k, bool adds) {
        constexpr int PART = FORM == Form::WEIGHT_GRADIENT ? N : HALF_BLOCKS;
#pragma unroll
        for (int i = 0; i < N; i += PART) {
            wgmma(reinterpret_cast<Sums(&)[PART]>(c[i]), a, DOWN_B ? b.from(0, 16 * i) : b.from(16 * i), k, adds);
        }
    }

    template <int N>
    __device__ __forceinline__ void sum(Sums (&c)[N], int length, int group, unsigned &turn) {
#pragma unroll 1
        for (int depth = 0; depth < length; depth += BOX, turn++) {
            const Stage &stage = stages[turn % STAGES];
            const auto a = describe<DOWN_A>(stage.a[group]);
            const auto b = describe<DOWN_B>(stage.b[0]); /* the other boxes follow it, as rows or as panels */
            ring.await(turn);
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < BOX; k += 16) start_product(c, a, b, k, depth + k > 0);
            wgmma_commit();
            wgmma_wait<1>();
            if (depth > 0) ring.release(turn - 1);
        }
        wgmma_wait<0>();
        settle(c);
        ring.release(turn - 1);
    }

    /* Returns whether the job has rows for this warpgroup. If not, it leaves the tensor cores to the other. */
    __device__ __forceinline__ bool multiply(JobSums &c, const WideJob &job, int group, unsigned &turn) {
        if (group * BOX >= job.tile.rows) {
            for (int depth = 0; depth < job.depth; depth += BOX, turn++) {
                ring.await(turn);
                ring.release(turn);
            }
            return false;
        }
        if (job.has_half(1)) {
            sum(c, job.depth, group, turn);
        } else {
            sum(reinterpret_cast<Sums(&)[HALF_BLOCKS]>(c), job.depth, group, turn);
        }
        return true;
    }
};

inline bool has_whole_boxes(const Matrix &m, int64_t rows) {
    return rows_aligned(m) && m.cols % BOX == 0 && rows > 0 && rows < INT32_MAX - TILE_ROWS && m.stride < INT32_MAX;
}

/* Returns false, and does nothing, unless both operands are made of whole, aligned boxes. */
template <Form FORM, typename Kernel, typename... Arguments>
bool launch_hopper_product(Launch *launch, Kernel kernel, int warpgroups, size_t shared_bytes, const GroupedProduct &p,
                           const Arguments &...arguments) {
    Matrix b = p.b.matrix;
    if (FORM != Form::WEIGHT_GRADIENT) b.rows *= p.groups.experts;
    if (!has_whole_boxes(p.a.matrix, p.a.matrix.rows) || !has_whole_boxes(b, b.rows)) return false;
    /* A list of an expert's rows pairs gates with ups, and then lists whole boxes. */
    if (FORM == Form::FORWARD && p.b.row_at && p.b.matrix.rows % TILE_COLUMNS != 0) return false;

    HopperProduct h = {p, panels_map(launch, p.a.matrix, BOX, BOX), panels_map(launch, b, BOX, BOX)};
    h.drawn = scratch_array<unsigned>(launch, 1);
    h.across = ceil_div(p.columns, JOB_COLUMNS);
    h.down_an_expert = ceil_div(p.a.matrix.cols, TILE_ROWS);
    h.jobs = h.across * (FORM == Form::WEIGHT_GRADIENT ? p.groups.experts * h.down_an_expert : p.groups.most_runs);
    CudaDevice *device = cuda_device(launch);
    if (!launch->measuring) {
        cuda_check(device, cudaMemsetAsync(h.drawn, 0, sizeof *h.drawn, device->stream), "clear a counter");
    }
    launch_kernel(launch, kernel, min_i64(h.jobs, device->multiprocessors), warpgroups * WARPGROUP, shared_bytes, h,
                  arguments...);
    return true;
}
