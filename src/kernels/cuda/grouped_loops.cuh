/* The portable main loops of a grouped product, and its kernel. 16-bit operands go through mma.sync: each of four warps
 * has 64 x 64 sums, and cp.async keeps two further steps of the operands on their way. Two blocks share a
 * multiprocessor, so that one's start and epilogue hide behind the other's products. */
#pragma once

#include "kernels/cuda/grouped.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/tile.cuh"

constexpr int STEP = 64, STAGES = 3, BLOCK = 16;
constexpr int OPERAND_BYTES = 2 * TILE_ROWS * STEP, STAGE_BYTES = 2 * OPERAND_BYTES;
static_assert(TILE_ROWS == TILE_COLUMNS);

/* The sums run along the columns of an operand's window, or down its rows. */
template <Form FORM>
constexpr bool SUMS_DOWN_A = FORM == Form::WEIGHT_GRADIENT;
template <Form FORM>
constexpr bool SUMS_DOWN_B = FORM != Form::FORWARD;

/* A thread's share in copying one operand to shared memory, a step at a time: of a few rows, one pack in each panel.
 * SIDE is the part of the tile's side that is in use. */
template <typename T, bool SUMS_DOWN, int SIDE>
struct Feeder {
    static constexpr int COLUMNS = SUMS_DOWN ? SIDE : STEP, ROWS = SUMS_DOWN ? STEP : SIDE;
    using Stage = Tile<T, COLUMNS>;
    static constexpr int ACROSS = Stage::PANEL / PACK, PASS = GROUPED_THREADS / ACROSS, PASSES = ROWS / PASS;

    Window<T> window;
    int row, column;              /* in the stage */
    uint32_t source_rows[PASSES]; /* looked up a step before they are needed */

    __device__ __forceinline__ explicit Feeder(const Window<T> &source)
        : window(source), row(threadIdx.x / ACROSS), column(threadIdx.x % ACROSS * PACK) {
        look_up(0);
    }

    /* Rows beyond the window repeat its last, unless they are to be zeros and so are never read. */
    __device__ __forceinline__ void look_up(int first) {
#pragma unroll
        for (int i = 0; i < PASSES; i++) {
            const int wanted = first + row + i * PASS;
            source_rows[i] = SUMS_DOWN && !window.row_at ? wanted : window.source_row(min(wanted, window.rows - 1));
        }
    }

    /* For whole, aligned packs. Steps come in order, and have zeros beyond the length of the sums. Offsets count packs
     * in 32 bits, to spare registers. */
    __device__ __forceinline__ void start_copy(Stage stage, int depth) {
        const int source_column = SUMS_DOWN ? column : depth + column;
        const uint32_t stride = (uint32_t)((uint64_t)window.stride / PACK);
#pragma unroll
        for (int i = 0; i < PASSES; i++) {
            const uint32_t offset = source_rows[i] * stride + (uint32_t)source_column / PACK;
            const uint4 *source = reinterpret_cast<const uint4 *>(window.data) + offset;
            const bool has_row = !SUMS_DOWN || i * PASS < window.rows - depth - row;
#pragma unroll
            for (int panel = 0; panel < COLUMNS; panel += Stage::PANEL) {
                cp_async_16(stage.in_block(i * PASS, panel, row, column), source + panel / PACK,
                            has_row && source_column + panel < window.columns);
            }
        }
        if constexpr (SUMS_DOWN) look_up(depth + STEP);
    }

    /* For any size and alignment. */
    __device__ __forceinline__ void copy(Stage stage, int depth) const {
#pragma unroll 1
        for (int i = threadIdx.x; i < ROWS * COLUMNS / PACK; i += GROUPED_THREADS) {
            const int r = i / (COLUMNS / PACK), c = i % (COLUMNS / PACK) * PACK;
            store_aligned_pack(stage.at(r, c), SUMS_DOWN ? window.pack_at(depth + r, c) : window.pack_at(r, depth + c));
        }
    }
};

/* The stages of shared memory: the one being multiplied, and the one before it, which is being filled again. */
struct Ring {
    char *read = dynamic_shared(), *written = last();

    static __device__ __forceinline__ char *last() {
        return dynamic_shared() + (STAGES - 1) * STAGE_BYTES;
    }
    __device__ __forceinline__ void turn() {
        written = read;
        read = read == last() ? dynamic_shared() : read + STAGE_BYTES;
    }
};

/* A warp's quarter of the tile's first HEIGHT rows. */
template <typename T, Form FORM, int HEIGHT>
struct WarpProduct {
    static constexpr int DOWN = HEIGHT / 2 / BLOCK, ACROSS = TILE_COLUMNS / 2 / BLOCK;
    using FeederA = Feeder<T, SUMS_DOWN_A<FORM>, HEIGHT>;
    using FeederB = Feeder<T, SUMS_DOWN_B<FORM>, TILE_COLUMNS>;
    struct Fragments {
        Fragment a[DOWN], b[ACROSS];
    };

    int row = threadIdx.x / WARP / 2 * DOWN * BLOCK, column = threadIdx.x / WARP % 2 * ACROSS * BLOCK;
    Sums sums[DOWN][ACROSS] = {};

    static __device__ __forceinline__ typename FeederA::Stage a_of(char *stage) {
        return {stage};
    }
    static __device__ __forceinline__ typename FeederB::Stage b_of(char *stage) {
        return {stage + OPERAND_BYTES};
    }

    /* The warp's corner is a whole number of panels, so it moves the tile's start and leaves constant blocks. */
    __device__ __forceinline__ Fragments load(char *stage, int k) const {
        auto a = a_of(stage);
        auto b = b_of(stage);
        a.data += SUMS_DOWN_A<FORM> ? a.offset(0, row) : a.offset(row, 0);
        b.data += SUMS_DOWN_B<FORM> ? b.offset(0, column) : b.offset(column, 0);
        Fragments f;
#pragma unroll
        for (int i = 0; i < DOWN; i++) {
            f.a[i] = SUMS_DOWN_A<FORM> ? load_a_transposed(a, i * BLOCK, k) : load_a(a, i * BLOCK, k);
        }
#pragma unroll
        for (int i = 0; i < ACROSS; i++) {
            f.b[i] = SUMS_DOWN_B<FORM> ? load_b_transposed(b, i * BLOCK, k) : load_b(b, i * BLOCK, k);
        }
        return f;
    }

    __device__ __forceinline__ void multiply(const Fragments &f) {
#pragma unroll
        for (int i = 0; i < DOWN; i++) {
#pragma unroll
            for (int j = 0; j < ACROSS; j++) multiply_add<T>(sums[i][j], f.a[i], f.b[j]);
        }
    }

    /* Multiplies `next`, which is block k of the step in `ring.read`, while the block after it is loaded. */
    template <typename Meanwhile>
    __device__ __forceinline__ void advance(Ring &ring, Fragments &next, int k, Meanwhile meanwhile) {
        const Fragments current = next;
        if (k + BLOCK == STEP) {
            cp_async_commit();
            cp_async_wait<STAGES - 2>();
            __syncthreads();
            ring.turn();
        }
        next = load(ring.read, (k + BLOCK) % STEP);
        meanwhile();
        multiply(current);
    }

    /* `near_end` is called when there is nothing more to copy. */
    template <typename Hook>
    __device__ __forceinline__ void sum_pipelined(FeederA &a, FeederB &b, int length, Hook near_end) {
        constexpr int AHEAD = (STAGES - 1) * STEP;
        Ring ring;
#pragma unroll
        for (int step = 0; step < STAGES - 1; step++) {
            a.start_copy(a_of(ring.read + step * STAGE_BYTES), step * STEP);
            b.start_copy(b_of(ring.read + step * STAGE_BYTES), step * STEP);
            cp_async_commit();
        }
        cp_async_wait<STAGES - 2>();
        __syncthreads();
        Fragments next = load(ring.read, 0);
        int depth = 0;
#pragma unroll 1
        for (; depth + AHEAD < length; depth += STEP) {
#pragma unroll
            for (int k = 0; k < STEP; k += BLOCK) {
                advance(ring, next, k, [&] {
                    if (k == 0) a.start_copy(a_of(ring.written), depth + AHEAD);
                    if (k == BLOCK) b.start_copy(b_of(ring.written), depth + AHEAD);
                });
            }
        }
        near_end();
#pragma unroll 1
        for (; depth < length; depth += STEP) {
#pragma unroll
            for (int k = 0; k < STEP; k += BLOCK) {
                if (k == STEP / 2 && depth + k >= length) break;
                advance(ring, next, k, [] {});
            }
        }
        cp_async_wait<0>();
    }

    __device__ __forceinline__ void sum_unaligned(const FeederA &a, const FeederB &b, int length) {
#pragma unroll 1
        for (int depth = 0; depth < length; depth += STEP) {
            __syncthreads();
            a.copy(a_of(dynamic_shared()), depth);
            b.copy(b_of(dynamic_shared()), depth);
            __syncthreads();
#pragma unroll 1
            for (int k = 0; k < STEP; k += BLOCK) multiply(load(dynamic_shared(), k));
        }
    }

    template <typename S>
    __device__ __forceinline__ void stage(Staged<S> staged) const {
#pragma unroll
        for (int block = 0; block < DOWN * ACROSS; block++) {
            const int i = block / ACROSS, j = block % ACROSS;
#pragma unroll
            for (int v = 0; v < Sums::VALUES; v += 2) {
                S *pair = staged.at(row + i * BLOCK + sum_row(v), column + j * BLOCK + sum_column(v));
                if constexpr (IS_FLOAT<S>) {
                    *reinterpret_cast<float2 *>(pair) = make_float2(sums[i][j][v], sums[i][j][v + 1]);
                } else {
                    *reinterpret_cast<uint32_t *>(pair) = pack_pair<S>(sums[i][j][v], sums[i][j][v + 1]);
                }
            }
        }
    }
};

template <Form FORM, int HEIGHT, bool ALIGNED, typename T, typename S, typename Hook>
__device__ __forceinline__ void sum_rows(const Job<T> &job, Staged<S> staged, Hook near_end) {
    using Product = WarpProduct<T, FORM, HEIGHT>;
    typename Product::FeederA a(job.a);
    typename Product::FeederB b(job.b);
    Product product;
    if constexpr (ALIGNED) {
        product.sum_pipelined(a, b, job.depth, near_end);
    } else {
        product.sum_unaligned(a, b, job.depth);
    }
    __syncthreads(); /* the staged tile takes the operands' room */
    product.stage(staged);
}

/* An expert's last run is often short, and then has a loop of half the height. */
template <Form FORM, typename T, typename S, typename Hook>
__device__ __forceinline__ void sum_on_tensor_cores(const Job<T> &job, bool aligned, Staged<S> staged, Hook near_end) {
    if (!aligned) return sum_rows<FORM, TILE_ROWS, false>(job, staged, near_end);
    if constexpr (FORM != Form::WEIGHT_GRADIENT) {
        if (job.tile.rows <= TILE_ROWS / 2) return sum_rows<FORM, TILE_ROWS / 2, true>(job, staged, near_end);
    }
    sum_rows<FORM, TILE_ROWS, true>(job, staged, near_end);
}

constexpr int PLAIN_STEP = 16;

/* Fills slab[k][i], where k counts the depth from `depth` on. */
template <bool SUMS_DOWN>
__device__ __forceinline__ void load_slab(float (*slab)[TILE_ROWS], const Window<float> &window, int depth) {
    const int i = threadIdx.x;
#pragma unroll 4
    for (int k = 0; k < PLAIN_STEP; k++) {
        const int row = SUMS_DOWN ? depth + k : i, column = SUMS_DOWN ? i : depth + k;
        const bool exists = row < window.rows && column < window.columns;
        slab[k][i] = exists ? window.data[window.source_row(row) * window.stride + column] : 0.0F;
    }
}

/* In fp32, a thread has one pack of each of 16 rows. */
template <Form FORM>
__device__ __forceinline__ void sum_plainly(const Job<float> &job, Staged<float> staged) {
    constexpr int ACROSS = TILE_COLUMNS / PACK, ROWS = TILE_ROWS * ACROSS / GROUPED_THREADS;
    static_assert(GROUPED_THREADS == TILE_ROWS);
    float(*a)[TILE_ROWS] = dynamic_shared<float[TILE_ROWS]>(), (*b)[TILE_ROWS] = a + PLAIN_STEP;
    const int row = threadIdx.x / ACROSS * ROWS, column = threadIdx.x % ACROSS * PACK;
    Floats sums[ROWS] = {};
    for (int depth = 0; depth < job.depth; depth += PLAIN_STEP) {
        load_slab<SUMS_DOWN_A<FORM>>(a, job.a, depth);
        load_slab<SUMS_DOWN_B<FORM>>(b, job.b, depth);
        __syncthreads();
#pragma unroll 1
        for (int k = 0; k < PLAIN_STEP && row < job.tile.rows && column < job.tile.columns; k++) {
            const Floats across = unpack(load_aligned_pack(&b[k][column]));
#pragma unroll
            for (int i = 0; i < ROWS * PACK; i++) sums[i / PACK][i % PACK] += a[k][row + i / PACK] * across[i % PACK];
        }
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < ROWS; i++) store_aligned_pack(staged.at(row + i, column), to_pack<float>(sums[i]));
}

template <typename T, Form FORM, Gathers GATHERS, typename Epilogue>
__global__ void __launch_bounds__(GROUPED_THREADS, 2)
    grouped_kernel(GroupedProduct p, bool aligned, Epilogue epilogue) {
    if (!(GATHERS & GATHERS_A)) p.a.row_at = nullptr;
    if (!(GATHERS & GATHERS_B)) p.b.row_at = nullptr;
    const Job<T> job = find_job<T, FORM>(p, blockIdx.x);
    if (job.depth == 0) return;
    const Staged<typename Epilogue::Sum> staged = {dynamic_shared<typename Epilogue::Sum>()};
    if constexpr (IS_FLOAT<T>) {
        sum_plainly<FORM>(job, staged);
    } else {
        sum_on_tensor_cores<FORM>(job, aligned, staged, [&] { epilogue.prefetch(job.tile); });
    }
    __syncthreads();
    epilogue.finish(job.tile, staged);
}

/* Whether a Feeder can copy from it asynchronously. */
inline bool has_whole_packs(const Matrix &m) {
    return rows_aligned(m) && m.cols % PACK == 0 && m.rows * m.stride / PACK <= UINT32_MAX;
}

template <typename T, Form FORM, Gathers GATHERS, typename Epilogue>
void grouped_product(Launch *launch, const GroupedProduct &p, const Epilogue &epilogue) {
    REQUIRE((GATHERS & GATHERS_A || !p.a.row_at) && (GATHERS & GATHERS_B || !p.b.row_at));
#ifdef __NVCC__
    if constexpr (!IS_FLOAT<T>) {
        if (cuda_device(launch)->hopper && HopperGrouped<T, FORM, GATHERS, Epilogue>::run(launch, p, epilogue)) return;
    }
#endif
    static_assert(Staged<float>::BYTES <= STAGES * STAGE_BYTES);
    const size_t shared_bytes = IS_FLOAT<T> ? Staged<float>::BYTES : STAGES * STAGE_BYTES;
    const bool aligned = has_whole_packs(p.a.matrix) && has_whole_packs(p.b.matrix);
    launch_kernel(launch, grouped_kernel<T, FORM, GATHERS, Epilogue>, job_count<FORM>(p), GROUPED_THREADS, shared_bytes,
                  p, aligned, epilogue);
}
