/* SwiGLU in the epilogue of the product before it, in both passes. It reads the product as it would be stored. */
#include "kernels/cuda/activate.cuh"
#include "kernels/cuda/dense_hopper.cuh"
#include "kernels/cuda/table.cuh"
#include "kernels/operands/fused.h"

using namespace dense;

namespace {

struct Nothing {};

template <typename T>
__device__ __forceinline__ Floats floats_of(const Fragment &f) {
    return unpack(Pack<T>{{f.words[0], f.words[1], f.words[2], f.words[3]}});
}

template <typename T>
__device__ __forceinline__ Fragment fragment_of(const Floats &x) {
    const Pack<T> pack = to_pack<T>(x);
    return {{pack.words[0], pack.words[1], pack.words[2], pack.words[3]}};
}

template <typename T>
__device__ __forceinline__ GatedPack swiglu(const Fragment &gate, const Fragment &up, const Fragment &dy = {}) {
    return gated_pack<T>(ACT_SILU, INFINITY, floats_of<T>(gate), true, floats_of<T>(up), floats_of<T>(dy));
}

template <typename T>
struct Forward {
    using Element = T;
    static constexpr int BLOCKS = 3, COLUMNS = 2 * PANEL_COLUMNS, STAGES = 4, BAND_BYTES = 8 << 20;
    static constexpr bool DOWN_B = false;
    CUtensorMap gate, up, y;
    bool has_y;

    using Shared = Outbox<T, 3>;

    __device__ __forceinline__ Nothing prepare(Shared &, Mbarrier &, Corner) const {
        return {};
    }

    __device__ __forceinline__ void finish(Shared &own, Mbarrier &, Corner corner, Nothing,
                                           Sums (&c)[BLOCKS][COLUMNS / 16], Turns &turns) const {
#pragma unroll
        for (int block = 0; block < BLOCKS; block++) {
            const int row = corner.row + block * BLOCK_ROWS, column = corner.tile * PANEL_COLUMNS;
            Fragment gates[SLICE_BLOCKS], ups[SLICE_BLOCKS];
#pragma unroll
            for (int i = 0; i < SLICE_BLOCKS; i++) gates[i] = to_fragment<T>(c[block][i]);
            own.send(gate, row, column, gates, turns);
#pragma unroll
            for (int i = 0; i < SLICE_BLOCKS; i++) ups[i] = to_fragment<T>(c[block][SLICE_BLOCKS + i]);
            own.send(up, row, column, ups, turns);
            if (!has_y) continue;
#pragma unroll
            for (int i = 0; i < SLICE_BLOCKS; i++) gates[i] = fragment_of<T>(swiglu<T>(gates[i], ups[i]).y);
            own.send(y, row, column, gates, turns);
        }
    }
};

/* A warp fetches its gates and ups a slice ahead. Bringing whole tiles into the L2 cache first is slower. */
template <typename T>
struct Backward {
    using Element = T;
    static constexpr int BLOCKS = 2, COLUMNS = 128, STAGES = 5, BAND_BYTES = 1 << 20; /* so whole rows move together */
    static constexpr int ACROSS = COLUMNS / PANEL_COLUMNS, STEPS = BLOCKS * ACROSS;
    static constexpr bool DOWN_B = true;
    CUtensorMap gate, up, d_gate, d_up, y;
    bool has_y;

    struct Shared : Outbox<T, 2> {
        Slice<T> gate, up;
    };

    static __device__ __forceinline__ int row_of(Corner corner, int step) {
        return corner.row + step / ACROSS * BLOCK_ROWS;
    }
    static __device__ __forceinline__ int column_of(Corner corner, int step) {
        return corner.tile * COLUMNS + step % ACROSS * PANEL_COLUMNS;
    }

    __device__ __forceinline__ void fetch(Shared &own, Mbarrier &landed, Corner corner, int step) const {
        if (is_first_lane()) {
            landed.arrive_expecting(sizeof own.gate + sizeof own.up);
            load_box(&own.gate, gate, row_of(corner, step), column_of(corner, step), landed);
            load_box(&own.up, up, row_of(corner, step), column_of(corner, step), landed);
        }
        __syncwarp();
    }

    __device__ __forceinline__ Nothing prepare(Shared &own, Mbarrier &landed, Corner corner) const {
        fetch(own, landed, corner, 0);
        return {};
    }

    __device__ __forceinline__ void finish(Shared &own, Mbarrier &landed, Corner corner, Nothing,
                                           Sums (&c)[BLOCKS][COLUMNS / 16], Turns &turns) const {
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            Fragment gates[SLICE_BLOCKS], ups[SLICE_BLOCKS], ys[SLICE_BLOCKS];
            landed.wait(turns.received++ & 1);
#pragma unroll
            for (int i = 0; i < SLICE_BLOCKS; i++) {
                gates[i] = load_a(own.gate.tile(), 0, 16 * i);
                ups[i] = load_a(own.up.tile(), 0, 16 * i);
            }
            fence_async_proxy(); /* those reads end before the next copy begins */
            __syncwarp();
            if (step + 1 < STEPS) fetch(own, landed, corner, step + 1);
#pragma unroll
            for (int i = 0; i < SLICE_BLOCKS; i++) {
                const Sums &dy = c[step / ACROSS][step % ACROSS * SLICE_BLOCKS + i];
                const GatedPack f = swiglu<T>(gates[i], ups[i], to_fragment<T>(dy));
                gates[i] = fragment_of<T>(f.dx);
                ups[i] = fragment_of<T>(f.d_up);
                ys[i] = fragment_of<T>(f.y);
            }
            own.send(d_gate, row_of(corner, step), column_of(corner, step), gates, turns);
            own.send(d_up, row_of(corner, step), column_of(corner, step), ups, turns);
            if (has_y) own.send(y, row_of(corner, step), column_of(corner, step), ys, turns);
        }
    }
};

/* With fewer rows cuBLASLt's smaller tiles win. */
bool suits(const Launch *launch, const LinearActivate &op, std::initializer_list<Matrix> others) {
    constexpr int64_t FEWEST_ROWS = 256;
    const Matmul &p = op.product;
    const bool plain = !p.transpose_a && !p.accumulate && !p.bias && !p.addend.data && p.further == 0;
    bool boxed = is_boxed(p.a) && is_boxed(p.b);
    for (const Matrix &m : others) boxed = boxed && is_boxed(m);
    return cuda_device(launch)->hopper && plain && boxed && p.a.rows >= FEWEST_ROWS &&
           op.activate.function == ACT_SILU && op.activate.clamp == 0;
}

} // namespace

bool cuda_linear_activate(Launch *launch, const LinearActivate *op) {
    const Matmul &p = op->product;
    const int64_t inner = p.c.cols / 2;
    const Matrix gate = matrix_columns(p.c, 0, inner), up = matrix_columns(p.c, inner, inner), &y = op->activate.y;
    if (!p.transpose_b || !suits(launch, *op, {gate, up, y})) return false;
    const auto map = [&](const Matrix &m) { return boxes_map(launch, m, WARP_ROWS); };
    dispatch_half_dtype(p.a.dtype, [&](auto element) {
        const Forward<decltype(element)> epilogue = {map(gate), map(up), map(y), y.data != nullptr};
        launch_product(launch, p.a, p.b, true, epilogue);
    });
    return true;
}

bool cuda_linear_activate_backward(Launch *launch, const LinearActivate *op) {
    const Matmul &p = op->product;
    const Activate &a = op->activate;
    if (p.transpose_b || !a.up.data || a.up.cols != a.x.cols) return false;
    if (!suits(launch, *op, {a.x, a.up, a.dx, a.d_up, a.y_again})) return false;
    const auto map = [&](const Matrix &m) { return boxes_map(launch, m, WARP_ROWS); };
    dispatch_half_dtype(p.a.dtype, [&](auto element) {
        const Backward<decltype(element)> epilogue = {map(a.x),    map(a.up),      map(a.dx),
                                                      map(a.d_up), map(a.y_again), a.y_again.data != nullptr};
        launch_product(launch, p.a, p.b, false, epilogue);
    });
    return true;
}
