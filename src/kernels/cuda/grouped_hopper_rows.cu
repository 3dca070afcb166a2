/* On Hopper, the grouped products whose results have a row for each place. */
#include "kernels/cuda/grouped_hopper.cuh"

/* A Place in aligned rows of whole packs. Its accesses are predicated and not branched around, so that an epilogue is
 * one run of instructions which the compiler can interleave: a multiplying warp has no other warp to hide its waits. */
struct WholePlace {
    uint32_t row, column;
    bool exists;

    template <typename T>
    __device__ __forceinline__ T *in(const Matrix &m) const {
        return static_cast<T *>(m.data) + ((uint64_t)row * (uint32_t)m.stride + column);
    }
    template <typename T>
    __device__ __forceinline__ void prefetch(const Matrix &m) const {
        asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p prefetch.global.L2 [%0];\n}"
                     :
                     : "l"(in<T>(m)), "r"((int)exists));
    }
};

__device__ __forceinline__ int count_of(const WholePlace &at) {
    return at.exists ? PACK : 0;
}

/* A pack that does not exist holds anything. */
template <typename T>
__device__ __forceinline__ Pack<T> load_pack(const Matrix &m, const WholePlace &at) {
    Pack<T> pack;
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p ld.global.v4.b32 {%0,%1,%2,%3}, [%4];\n}"
                 : "=r"(pack.words[0]), "=r"(pack.words[1]), "=r"(pack.words[2]), "=r"(pack.words[3])
                 : "l"(at.in<T>(m)), "r"((int)at.exists));
    return pack;
}

template <typename T>
__device__ __forceinline__ void store_pack(const Matrix &m, const WholePlace &at, const Pack<T> &pack) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p st.global.v4.b32 [%4], {%0,%1,%2,%3};\n}"
                 :
                 : "r"(pack.words[0]), "r"(pack.words[1]), "r"(pack.words[2]), "r"(pack.words[3]), "l"(at.in<T>(m)),
                   "r"((int)(at.exists & (m.data != nullptr))));
}

__device__ __forceinline__ float weight_of(const float *weight_at, const WholePlace &at) {
    return __ldg(weight_at + (at.exists ? at.row : 0));
}

__device__ __forceinline__ void store_part(const Matrix &m, const WholePlace &at, int width, float value) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p st.global.f32 [%1], %0;\n}"
                 :
                 : "f"(value), "l"(WholePlace{at.row, at.column / width}.in<float>(m)),
                   "r"((int)(at.exists & (at.column % width == 0))));
}

namespace {

constexpr int HALF_BLOCKS = JOB_BLOCKS / 2;

template <typename T, Form FORM, Gathers GATHERS>
struct Shared {
    Pipeline<T, FORM, GATHERS, BOX, 4> pipeline;
    char halves[MULTIPLYING_WARPS][WARP_ROWS * TILE_COLUMNS * sizeof(T)];
};

/* A warp's rounded sums: the left half in shared memory, and the right in registers until the left is done. A pass
 * gives each lane one pack. A tick makes one pass, and fetches for later ones. */
template <typename T, typename Epilogue>
struct Backlog {
    const Epilogue &epilogue;
    Tile<T, TILE_COLUMNS> staged;
    Fragment held[HALF_BLOCKS];
    typename Epilogue::Fetched fetched;
    int expert, row, rows, column, end; /* the last two are of the epilogue's result */
    int pass, passes;

    __device__ __forceinline__ void stage(int block, const Fragment &f) const {
        const int lane = threadIdx.x % WARP;
        stmatrix_x4(staged.in_block(0, 16 * block, lane % 16, lane / 16 * PACK), f.words);
    }

    __device__ __forceinline__ void take(const JobSums &c, const ResultTile &tile) {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < HALF_BLOCKS; i++) {
            stage(i, to_fragment<T>(c[i]));
            held[i] = to_fragment<T>(c[HALF_BLOCKS + i]);
        }
        __syncwarp();
        expert = tile.expert;
        row = (int)tile.row;
        rows = tile.rows;
        column = tile.column >> epilogue.paired();
        end = (tile.column + tile.columns) >> epilogue.paired();
        pass = rows > 0 ? -Epilogue::AHEAD : 0;
        passes = rows <= 0 ? 0 : passes_a_half() * (tile.columns > TILE_COLUMNS ? 2 : 1);
    }

    __device__ __forceinline__ int passes_a_half() const {
        return WARP_ROWS * TILE_COLUMNS / PACK / WARP >> epilogue.paired();
    }
    /* Of this lane's pack, in the half that a pass takes. */
    __device__ __forceinline__ int own_row(unsigned of_pass) const {
        return ((of_pass * WARP + threadIdx.x % WARP) << epilogue.paired()) / (TILE_COLUMNS / PACK) % WARP_ROWS;
    }
    __device__ __forceinline__ int own_column() const {
        return threadIdx.x * PACK & ((TILE_COLUMNS - 1) >> epilogue.paired());
    }
    __device__ __forceinline__ WholePlace place(int of_pass) const {
        const int skipped = of_pass < passes_a_half() ? 0 : TILE_COLUMNS >> epilogue.paired();
        const int at = column + skipped + own_column();
        const bool exists = ((unsigned)of_pass < (unsigned)passes) & (own_row(of_pass) < rows) & (at < end);
        return {(uint32_t)(row + own_row(of_pass)), (uint32_t)at, exists};
    }

    __device__ __forceinline__ int ticks_left() const {
        return passes - pass;
    }

    __device__ __forceinline__ void tick() {
        if (pass == passes_a_half()) {
            __syncwarp();
#pragma unroll
            for (int i = 0; i < HALF_BLOCKS; i++) stage(i, held[i]);
            __syncwarp();
        }
        const auto pack = [&](int skipped) {
            return load_aligned_pack(staged.at(own_row(pass), own_column() + skipped));
        };
        epilogue.apply(expert, place(pass), pack, fetched);
        pass++;
        fetched = epilogue.fetch(place(pass));
        epilogue.prefetch(place(pass + Epilogue::AHEAD - 1));
    }

    __device__ __forceinline__ void finish() const {}
};

/* The common cases, which have neither a bias nor a clamp, have kernels that need not branch on them. */
enum class Known { NOTHING, NO_BIAS, SWIGLU, SQUARED_RELU };

template <typename Epilogue, typename T = typename Epilogue::Sum>
constexpr bool MAY_HAVE_BIAS = !std::is_same_v<Epilogue, ActivateRowsBackward<T>>;

template <Known KNOWN, typename Epilogue>
__device__ __forceinline__ Epilogue with_constants(Epilogue e) {
    if constexpr (KNOWN != Known::NOTHING && MAY_HAVE_BIAS<Epilogue>) e.bias = nullptr;
    if constexpr (KNOWN == Known::SWIGLU || KNOWN == Known::SQUARED_RELU) {
        e.middle.gated = KNOWN == Known::SWIGLU;
        e.middle.function = e.middle.gated ? ACT_SILU : ACT_SQUARED_RELU;
        e.middle.clamp = INFINITY;
    }
    return e;
}

template <typename T, Form FORM, Gathers GATHERS, Known KNOWN, typename Epilogue>
__global__ void __launch_bounds__(HOPPER_THREADS, 1)
    hopper_rows_kernel(const __grid_constant__ HopperProduct p, const __grid_constant__ Epilogue epilogue) {
    if constexpr (HOPPER_CODE) {
        auto &shared = swizzled_shared<Shared<T, FORM, GATHERS>>();
        const Epilogue e = with_constants<KNOWN>(epilogue);
        shared.pipeline.run(p, [&](int warp) { return Backlog<T, Epilogue>{e, {shared.halves[warp]}}; });
    }
}

template <typename T, Form FORM, Gathers GATHERS, typename Epilogue>
auto kernel_for(const Epilogue &e) {
    const auto general = hopper_rows_kernel<T, FORM, GATHERS, Known::NOTHING, Epilogue>;
    if constexpr (MAY_HAVE_BIAS<Epilogue>) {
        if (e.bias) return general;
    }
    if constexpr (std::is_same_v<Epilogue, StoreRows<T>>) {
        return hopper_rows_kernel<T, FORM, GATHERS, Known::NO_BIAS, Epilogue>;
    } else {
        const Middle &m = e.middle;
        if (m.clamp != INFINITY || m.function != (m.gated ? ACT_SILU : ACT_SQUARED_RELU)) return general;
        return m.gated ? hopper_rows_kernel<T, FORM, GATHERS, Known::SWIGLU, Epilogue>
                       : hopper_rows_kernel<T, FORM, GATHERS, Known::SQUARED_RELU, Epilogue>;
    }
}

} // namespace

template <typename T, Form FORM, Gathers GATHERS, typename Epilogue>
bool HopperGrouped<T, FORM, GATHERS, Epilogue>::run(Launch *launch, const GroupedProduct &p, const Epilogue &epilogue) {
    return epilogue.has_aligned_rows() &&
           launch_hopper_product<FORM>(launch, kernel_for<T, FORM, GATHERS>(epilogue), BOX,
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
