/* A grouped product is one product for each expert, over that expert's places among the sorted pairs. It has three
 * parts, which know nothing of each other:
 * - the schedule, here, cuts it into jobs of one tile of the result each, from counts that only the device knows;
 * - a main loop (grouped_loops.cuh) sums a job's tile, and stages it in shared memory;
 * - an epilogue (grouped_epilogues.cuh) takes the staged tile to global memory. */
#pragma once

#include "kernels/cuda/elements.cuh"

constexpr int TILE_ROWS = 128, TILE_COLUMNS = 128, GROUPED_THREADS = 128;

/* a has a row for each place. In the first two, b is the first expert's matrix, and the others follow it. */
enum class Form {
    FORWARD,         /* c[places] = a[places] b[expert]^T */
    INPUT_GRADIENT,  /* c[places] = a[places] b[expert] */
    WEIGHT_GRADIENT, /* c[expert] = a[places]^T b[places] */
};

/* Up to TILE_ROWS places of one expert. */
struct Run {
    int32_t expert, first, count;
};

/* Where the experts' places lie. `runs` has room for the most that any routing needs, and ends with empty ones. */
struct Groups {
    int experts;
    const int32_t *starts;
    Run *runs;
    int64_t most_runs;
};

inline int64_t most_runs(int64_t pairs, int experts) {
    return min_i64(pairs, pairs / TILE_ROWS + experts);
}

/* Row i of the operand is row row_at[i] of the matrix, or row i if there is no such list. For the experts' matrices,
 * both count from the expert's first row. */
struct Gathered {
    Matrix matrix;
    const int32_t *row_at;
};

/* Which operands a kernel is compiled to gather. The others cost it no registers. */
enum Gathers { GATHERS_NEITHER = 0, GATHERS_A = 1, GATHERS_B = 2, GATHERS_BOTH = 3 };

struct GroupedProduct {
    Groups groups;
    Gathered a, b;
    int columns; /* of the result */
};

/* The same product on wgmma (grouped_hopper.cuh). `run` returns whether it takes these sizes and alignments. */
template <typename T, Form FORM, Gathers GATHERS, typename Epilogue>
struct HopperGrouped {
    static bool run(struct Launch *launch, const GroupedProduct &p, const Epilogue &epilogue);
};

/* What a job reads of an operand: `rows` and `columns` run from the job's corner, and are at least 1. */
template <typename T>
struct Window {
    const T *data;
    int64_t stride;
    const int32_t *row_at;
    int rows, columns;

    __device__ __forceinline__ int source_row(int row) const {
        return row_at ? row_at[row] : row;
    }
    /* Zeros beyond the rows and columns. */
    __device__ __forceinline__ Pack<T> pack_at(int row, int column) const {
        return row < rows ? load_pack(data + source_row(row) * stride + column, columns - column) : Pack<T>{};
    }
};

/* A tile of the result. Its rows are places, or for a weight gradient, rows of all experts' matrices. */
struct ResultTile {
    int expert;
    int64_t row;
    int column, rows, columns;
};

template <typename T>
struct Job {
    ResultTile tile;
    int depth; /* the length of the sums; 0: there is nothing to do */
    Window<T> a, b;
};

template <typename T>
__device__ __forceinline__ Window<T> window_of(const Gathered &g, int64_t origin, int row, int rows, int column) {
    const T *data = element_at<T>(g.matrix, g.row_at ? origin : origin + row, column);
    return {data, g.matrix.stride, g.row_at ? g.row_at + row : nullptr, rows, (int)g.matrix.cols - column};
}

template <Form FORM>
int64_t job_count(const GroupedProduct &p) {
    const int64_t down =
        FORM == Form::WEIGHT_GRADIENT ? p.groups.experts * ceil_div(p.a.matrix.cols, TILE_ROWS) : p.groups.most_runs;
    return down * ceil_div(p.columns, TILE_COLUMNS);
}

/* Jobs go across the result, then down, then to the next expert, so that neighbours share operands in the cache. */
template <typename T, Form FORM>
__device__ __forceinline__ Job<T> find_job(const GroupedProduct &p, unsigned index) {
    const unsigned across = (p.columns + TILE_COLUMNS - 1) / TILE_COLUMNS, down = index / across;
    const int column = (int)(index % across) * TILE_COLUMNS, columns = min(TILE_COLUMNS, p.columns - column);
    if constexpr (FORM == Form::WEIGHT_GRADIENT) {
        const int height = (int)p.a.matrix.cols, tiles = (height + TILE_ROWS - 1) / TILE_ROWS;
        const int expert = (int)down / tiles, row = (int)down % tiles * TILE_ROWS;
        const int first = p.groups.starts[expert], count = p.groups.starts[expert + 1] - first;
        const ResultTile tile = {expert, (int64_t)expert * height + row, column, min(TILE_ROWS, height - row), columns};
        return {tile, count, window_of<T>(p.a, 0, first, count, row), window_of<T>(p.b, 0, first, count, column)};
    } else {
        const Run run = p.groups.runs[down];
        const int height = (int)p.b.matrix.rows;
        const int64_t origin = (int64_t)run.expert * height;
        const Window<T> b = FORM == Form::FORWARD ? window_of<T>(p.b, origin, column, columns, 0)
                                                  : window_of<T>(p.b, origin, 0, height, column);
        const ResultTile tile = {run.expert, run.first, column, run.count, columns};
        return {tile, run.count > 0 ? (int)p.a.matrix.cols : 0, window_of<T>(p.a, 0, run.first, run.count, 0), b};
    }
}

/* A tile's sums in shared memory, rounded to S. Those beyond the tile's rows and columns hold anything. The gap after
 * each row keeps the fragments of tensor cores from meeting a bank twice. */
template <typename S>
struct Staged {
    static constexpr int STRIDE = TILE_COLUMNS + PACK;
    static constexpr size_t BYTES = sizeof(S) * TILE_ROWS * STRIDE;
    S *data;

    __device__ __forceinline__ S *at(int row, int column) const {
        return data + row * STRIDE + column;
    }
    __device__ __forceinline__ Pack<S> pack_at(int row, int column) const {
        return load_aligned_pack(at(row, column));
    }
};
