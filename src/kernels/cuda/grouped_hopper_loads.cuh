/* How a grouped product's operands reach shared memory on Hopper: by the copy engine where their rows are consecutive,
 * and by cp.async where they are gathered. A step brings DEPTH terms of each sum. A loading warp has one step's time
 * for all its instructions, and they run one after another, so it does nothing else and never waits for global memory.
 */
#pragma once

#include "kernels/cuda/grouped_epilogues.cuh"
#include "kernels/cuda/grouped_hopper_jobs.cuh"

/* cp_async_16 in the form that takes a predicate, which costs no arithmetic on the source's address. */
__device__ __forceinline__ void copy_or_clear(uint32_t shared, const void *global, bool exists) {
    asm volatile("{\n.reg .pred absent;\nsetp.eq.b32 absent, %2, 0;\n"
                 "cp.async.cg.shared.global [%0], [%1], 16, absent;\n}"
                 :
                 : "r"(shared), "l"(global), "r"((int)exists)
                 : "memory");
}

template <typename T, Form FORM, Gathers GATHERS, int DEPTH, int STAGES>
struct Operands {
    /* Whether the sums run down an operand's rows. */
    static constexpr bool DOWN_A = FORM == Form::WEIGHT_GRADIENT, DOWN_B = FORM != Form::FORWARD;
    static constexpr bool GATHERED_A = GATHERS & GATHERS_A, GATHERED_B = DOWN_A && GATHERS & GATHERS_B;
    static constexpr int LOADERS = 3, GATHERERS = GATHERED_B ? 3 : GATHERED_A ? 2 : 0;
    static constexpr int A_BOXES = TILE_ROWS / BOX, B_BOXES = JOB_COLUMNS / BOX;
    static_assert(DOWN_A || DEPTH == BOX);

    /* A gathering warp copies COPIED_ROWS rows of a box at a time, and the warps take turns. */
    static constexpr int ACROSS = BOX / PACK, COPIED_ROWS = WARP / ACROSS,
                         PASS = COPIED_ROWS * (GATHERERS > 0 ? GATHERERS : 1);
    static constexpr int STEP_ROWS = DOWN_A ? DEPTH : TILE_ROWS, PASSES = (STEP_ROWS + PASS - 1) / PASS;

    using Box = Panels<T, DEPTH, BOX>;
    struct Stage {
        Box a[A_BOXES], b[B_BOXES];
    } stages[STAGES];
    Ring<STAGES, ReadBy::WGMMA> ring;
    JobBoard<STEP_ROWS> board;

    __device__ __forceinline__ void start(int multiplying_warps) {
        ring.start(1 + GATHERERS * WARP, multiplying_warps);
        board.start(LOADERS + multiplying_warps, max(GATHERERS, 1));
    }

    static __device__ __forceinline__ const Gathered &gathered(const HopperProduct &p) {
        return GATHERED_B ? p.b : p.a;
    }

    __device__ __forceinline__ void post_jobs(const HopperProduct &p) {
        board.template post_jobs<FORM>(p, GATHERERS > 0 ? gathered(p).row_at : nullptr);
    }

    static __device__ __forceinline__ void load_b_box(const HopperProduct &p, const WideJob &job, int depth, int column,
                                                      Box &box, Mbarrier &filled) {
        const int height = (int)p.b.matrix.rows;
        if constexpr (FORM == Form::WEIGHT_GRADIENT) {
            load_panels(box, p.b_map, job.first_place + depth, job.depth - depth, column, filled);
        } else if constexpr (FORM == Form::INPUT_GRADIENT) {
            load_panels(box, p.b_map, job.expert * height + depth, BOX, column, filled);
        } else {
            const int row = p.b.row_at ? (int)paired_row(column, height / 2) : column;
            load_panels(box, p.b_map, job.expert * height + row, BOX, depth, filled);
        }
    }

    /* By one thread: starts the step's boxes that are not gathered. */
    static __device__ __forceinline__ void load_boxes(const HopperProduct &p, const WideJob &job, int depth,
                                                      Stage &stage, Mbarrier &filled) {
        const int a_boxes = GATHERED_A ? 0 : (job.rows + BOX - 1) / BOX, b_boxes = GATHERED_B ? 0 : job.columns / BOX;
        filled.arrive_expecting((a_boxes + b_boxes) * sizeof(Box));
#pragma unroll
        for (int i = 0; i < B_BOXES; i++) {
            if (i < b_boxes) load_b_box(p, job, depth, job.column + i * BOX, stage.b[i], filled);
        }
#pragma unroll
        for (int i = 0; i < A_BOXES; i++) {
            const int down = DOWN_A ? depth : i * BOX, column = DOWN_A ? job.a_column + i * BOX : depth;
            const int rows = (DOWN_A ? job.depth : job.rows) - down;
            if (i < a_boxes) load_panels(stage.a[i], p.a_map, job.first_place + down, rows, column, filled);
        }
    }

    using Sources = const char *[PASSES];

    /* Takes the next list. `row` is this thread's first in a step. */
    __device__ __forceinline__ void find_sources(Sources &sources, const Matrix &m, int row, int column,
                                                 unsigned &turn) {
        const char *first = reinterpret_cast<const char *>(element_at<T>(m, 0, column + threadIdx.x % ACROSS * PACK));
        const uint32_t row_bytes = (uint32_t)(m.stride * sizeof(T));
        board.list_ring.await(turn);
        const int32_t *list = board.lists[turn % board.LISTS];
#pragma unroll
        for (int i = 0; i < PASSES; i++) {
            const int own = (i + 1) * PASS <= STEP_ROWS ? row + i * PASS : min(row + i * PASS, STEP_ROWS - 1);
            sources[i] = first + (uint64_t)(uint32_t)list[own] * row_bytes;
        }
        board.list_ring.release(turn++);
    }

    /* Of the step's rows, the first `rows` exist, and of the boxes' other side the first `extent`. Others become 0. */
    template <int BOXES>
    static __device__ __forceinline__ void gather(Box (&boxes)[BOXES], Sources &sources, int row, int rows,
                                                  int extent) {
        const uint32_t own = shared_address(boxes[0].panel(0).at(row, threadIdx.x % ACROSS * PACK));
#pragma unroll
        for (int i = 0; i < PASSES; i++) {
            if ((i + 1) * PASS > STEP_ROWS && row + i * PASS >= STEP_ROWS) continue;
            const uint32_t swizzled = (own ^ i * PASS % 8 * 16) + i * PASS * PANEL_ROW_BYTES;
#pragma unroll
            for (int box = 0; box < (DOWN_A ? BOXES : 1); box++) {
                const bool exists = i * PASS < rows - row && (box == 0 || box * BOX < extent);
                copy_or_clear(swizzled + box * sizeof(Box), sources[i] + box * PANEL_ROW_BYTES, exists);
            }
        }
    }

    /* A loading warp's whole work. The last one also drives the copy engine. */
    __device__ __forceinline__ void load(const HopperProduct &p, int loader) {
        const int row = loader * COPIED_ROWS + threadIdx.x % WARP / ACROSS;
        const bool gathers = loader < GATHERERS, drives = loader == LOADERS - 1;
        for (unsigned job_turn = 0, turn = 0, list_turn = 0;; job_turn++) {
            const WideJob job = board.take(job_turn);
            if (job.depth < 0) return;
            if (!gathers && !drives) continue;
            Sources sources;
#pragma unroll 1
            for (int depth = 0; depth < job.depth; depth += DEPTH, turn++) {
                if (gathers && (DOWN_A || depth == 0)) {
                    find_sources(sources, gathered(p).matrix, row, GATHERED_B ? job.column : job.a_column, list_turn);
                }
                Stage &stage = stages[turn % STAGES];
                Mbarrier &filled = ring.claim(turn);
                if (drives && is_elected()) load_boxes(p, job, depth, stage, filled);
                if (!gathers) continue;
                const int rows = DOWN_A ? job.depth - depth : job.rows;
                if constexpr (GATHERED_A) gather(stage.a, sources, row, rows, job.rows);
                if constexpr (GATHERED_B) gather(stage.b, sources, row, rows, job.columns);
                filled.arrive_after_copies();
#pragma unroll
                for (int i = 0; i < PASSES && !DOWN_A; i++) sources[i] += PANEL_ROW_BYTES;
            }
        }
    }
};
