/* The jobs of a grouped product on Hopper. A block stays on its multiprocessor, and one of its warps draws jobs from a
 * counter and tells the others. No sum is shared between jobs, so the order in which they are drawn changes no bit. */
#pragma once

#include "kernels/cuda/grouped.cuh"
#include "kernels/cuda/hopper.cuh"

/* Operands move in boxes of 64 columns. A job has up to TILE_ROWS x JOB_COLUMNS sums. */
constexpr int BOX = PANEL_COLUMNS, JOB_COLUMNS = 2 * TILE_COLUMNS;

struct HopperProduct : GroupedProduct {
    CUtensorMap a_map, b_map;
    unsigned *drawn; /* counts the jobs that blocks have taken */
    unsigned across, down_an_expert, jobs;
    unsigned unit, units; /* the columns are shared out evenly, in units of this many */
};

/* A ResultTile, and where its operands begin. */
struct WideJob {
    int expert, row, column, rows, columns;
    int first_place, a_column;
    int depth; /* the length of the sums; below 0: no job is left */
};

/* In find_job's order. */
template <Form FORM>
__device__ __forceinline__ WideJob wide_job(const HopperProduct &p, unsigned index) {
    const auto border = [&](unsigned i) { return (int)(i * p.units / p.across * p.unit); };
    const int column = border(index % p.across), columns = border(index % p.across + 1) - column;
    const int a_columns = (int)p.a.matrix.cols;
    const unsigned down = min(index, p.jobs - 1) / p.across;
    if constexpr (FORM == Form::WEIGHT_GRADIENT) {
        const int expert = (int)(down / p.down_an_expert), row = (int)(down % p.down_an_expert) * TILE_ROWS;
        const int first = p.groups.starts[expert], count = p.groups.starts[expert + 1] - first;
        const int rows = min(TILE_ROWS, a_columns - row);
        return {expert, expert * a_columns + row, column, rows, columns, first, row, index < p.jobs ? count : -1};
    } else {
        const Run run = p.groups.runs[down];
        const int depth = index < p.jobs && run.count > 0 ? a_columns : -1;
        return {run.expert, run.first, column, run.count, columns, run.first, 0, depth};
    }
}

/* In shared memory: the next job, and the rows that its gathered operand needs, in lists of LENGTH places. */
template <int LENGTH>
struct JobBoard {
    static constexpr int LISTS = 4;
    int32_t lists[LISTS][LENGTH];
    WideJob job;
    Ring<1, ReadBy::LANES> job_ring;
    Ring<LISTS, ReadBy::LANES> list_ring;

    __device__ __forceinline__ void start(int working_warps, int gathering_warps) {
        job_ring.start(1, working_warps);
        list_ring.start(WARP, gathering_warps);
    }

    /* Beyond `count`, the last row is repeated. */
    __device__ __forceinline__ void post_lists(const int32_t *row_at, int count, unsigned &turn) {
        for (int first = 0; first < count; first += LENGTH, turn++) {
            Mbarrier &filled = list_ring.claim(turn);
            for (int i = threadIdx.x % WARP; i < LENGTH; i += WARP) {
                cp_async_4(&lists[turn % LISTS][i], row_at + min(first + i, count - 1));
            }
            filled.arrive_after_copies();
        }
    }

    /* The drawing warp's whole work. It draws no further ahead than one job, so that jobs which share an operand start
     * close together and meet it in the cache. `row_at` is the gathered operand's, if there is one. */
    template <Form FORM>
    __device__ __forceinline__ void post_jobs(const HopperProduct &p, const int32_t *row_at) {
        const bool leads = threadIdx.x % WARP == 0;
        for (unsigned turn = 0, list_turn = 0;; turn++) {
            Mbarrier &filled = job_ring.claim(turn);
            WideJob next = {};
            while (next.depth == 0) {
                next = wide_job<FORM>(p, __shfl_sync(ALL_LANES, leads ? atomicInc(p.drawn, UINT32_MAX) : 0, 0));
            }
            if (leads) {
                job = next;
                filled.arrive();
            }
            if (next.depth < 0) return;
            const int places = FORM == Form::WEIGHT_GRADIENT ? next.depth : next.rows;
            if (row_at) post_lists(row_at + next.first_place, places, list_turn);
        }
    }

    /* Every working warp must take every job. */
    __device__ __forceinline__ WideJob take(unsigned turn) {
        job_ring.await(turn);
        const WideJob j = job;
        const WideJob own = {uniform(j.expert),  uniform(j.row),         uniform(j.column),   uniform(j.rows),
                             uniform(j.columns), uniform(j.first_place), uniform(j.a_column), uniform(j.depth)};
        job_ring.release(turn);
        return own;
    }
};
