/* Plain products whose shapes fill the tiles of dense_hopper.cuh. Storing a tile then costs no time, which makes them
 * quicker than cuBLASLt's by 8% with sums of 1,024 terms, and by 2% with sums of several thousand. */
#include "kernels/cuda/cublas_lt.cuh"
#include "kernels/cuda/dense_hopper.cuh"

using namespace dense;

namespace {

template <typename T, bool B_IS_DOWN>
struct Store {
    using Element = T;
    static constexpr int BLOCKS = 2, COLUMNS = 192, STAGES = 4, BAND_BYTES = 16 << 20;
    static constexpr bool DOWN_B = B_IS_DOWN;
    using Shared = Outbox<T, 3>;
    CUtensorMap map;

    __device__ __forceinline__ Nothing prepare(Shared &, Mbarrier &, Corner) const {
        return {};
    }

    __device__ __forceinline__ void finish(Shared &own, Mbarrier &, Corner corner, Nothing,
                                           Sums (&c)[BLOCKS][COLUMNS / 16], Turns &turns) const {
#pragma unroll
        for (int first = 0; first < BLOCKS * COLUMNS; first += PANEL_COLUMNS) {
            const int block = first / COLUMNS, offset = first % COLUMNS;
            Fragment values[SLICE_BLOCKS];
#pragma unroll
            for (int i = 0; i < SLICE_BLOCKS; i++) values[i] = to_fragment<T>(c[block][offset / 16 + i]);
            own.send(map, corner.row + block * BLOCK_ROWS, corner.tile * COLUMNS + offset, values, turns);
        }
    }
};

/* The share of the multiprocessors' tiles, over all their rounds, that lies inside the result. */
double tile_use(const CudaDevice *device, const Matrix &c) {
    using Shape = Store<__half, false>;
    constexpr int64_t ROWS = PAIR * Shape::BLOCKS * BLOCK_ROWS;
    const int64_t jobs = ceil_div(c.rows, ROWS) * ceil_div(c.cols, Shape::COLUMNS);
    return (double)(c.rows * c.cols) / (double)(round_up(jobs, device->multiprocessors / PAIR) * ROWS * Shape::COLUMNS);
}

} // namespace

bool hopper_matmul(Launch *launch, const Matmul &p) {
    constexpr int64_t SHORT_SUM = 3072, FEWEST_ELEMENTS = 1 << 22;
    const CudaDevice *device = cuda_device(launch);
    if (!device->hopper || !is_plain(p) || !is_boxed(p.c) || p.c.rows * p.c.cols < FEWEST_ELEMENTS) return false;
    if (tile_use(device, p.c) < (p.a.cols <= SHORT_SUM ? 0.93 : 0.96)) return false;
    const CUtensorMap map = boxes_map(launch, p.c, WARP_ROWS);
    dispatch_half_dtype(p.c.dtype, [&](auto element) {
        if (p.transpose_b) {
            launch_product(launch, p.a, p.b, false, Store<decltype(element), false>{map});
        } else {
            launch_product(launch, p.a, p.b, false, Store<decltype(element), true>{map});
        }
    });
    return true;
}
