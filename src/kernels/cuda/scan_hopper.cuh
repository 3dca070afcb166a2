/* What the chunked scan's kernels on wgmma share. They take heads of HOPPER_KEYS key channels and whole slices. */
#pragma once

#include "kernels/cuda/hopper.cuh"
#include "kernels/cuda/scan_walk.cuh"

constexpr int KEY_BLOCKS = HOPPER_KEYS / SIDE;

template <int FORM>
using HopperScaling = Scaling<FORM, HOPPER_KEYS>;

template <typename T>
using KeyPanels = Panels<T, CHUNK, HOPPER_KEYS>;

template <typename T>
using Square = Panels<T, CHUNK, CHUNK>;

/* By one thread: starts to copy aligned bytes as they lie. `landed` must expect them. */
__device__ __forceinline__ void load_bytes(void *shared, const void *global, unsigned bytes, Mbarrier &landed) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :
                 : "r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(&landed))
                 : "memory");
}

/* Each of these starts a product, after wgmma_fence. c (+)= a b, with the warp's rows of a in registers. */
template <typename T, int N, int K, bool TRANSPOSED>
__device__ __forceinline__ void start_product(Sums (&c)[N], const Fragment (&a)[K], Descriptor<T, TRANSPOSED> b,
                                              bool adds) {
#pragma unroll
    for (int k = 0; k < K; k++) wgmma(c, a[k], b, SIDE * k, adds || k > 0);
}

/* The same over TERMS terms, with a in shared memory. */
template <int TERMS, typename T, int N, bool A_TRANSPOSED, bool B_TRANSPOSED>
__device__ __forceinline__ void start_product(Sums (&c)[N], Descriptor<T, A_TRANSPOSED> a,
                                              Descriptor<T, B_TRANSPOSED> b, bool adds) {
#pragma unroll
    for (int k = 0; k < TERMS; k += SIDE) wgmma(c, a, b, k, adds || k > 0);
}

/* Rounds block(i) into each fragment of an operand. */
template <typename T, int K, typename Block>
__device__ __forceinline__ void round_operand(Fragment (&a)[K], Block block) {
#pragma unroll
    for (int i = 0; i < K; i++) a[i] = to_fragment<T>(block(i));
    settle(a);
}

/* A chunk's mixing matrix on its way to shared memory, through THREADS threads. wgmma cannot mask an operand, so each
 * triangle gets a tile of its own. */
template <typename T, int THREADS>
struct PendingMixing {
    static constexpr int ACROSS = CHUNK / PACK, DOWN = THREADS / ACROSS;
    Pack<T> packs[CHUNK / DOWN];

    static __device__ __forceinline__ int row(int i) {
        return DOWN * i + (int)(threadIdx.x % THREADS / ACROSS);
    }
    static __device__ __forceinline__ int column() {
        return (int)(threadIdx.x % ACROSS) * PACK;
    }
    __device__ __forceinline__ void fetch(const ChunkRows<T> &source) {
#pragma unroll
        for (int i = 0; i < CHUNK / DOWN; i++) {
            packs[i] = row(i) < source.length ? load_aligned_pack(source.at(row(i), column())) : Pack<T>{};
        }
    }
    /* Completes the additive rule's P^T. */
    __device__ __forceinline__ void weigh(const Factors &factors) {
        const Floats y = unpack(load_aligned_pack(factors.y + column()));
#pragma unroll
        for (int i = 0; i < CHUNK / DOWN; i++) packs[i] = weighed(packs[i], factors, row(i), y);
    }
    /* T with its diagonal of ones, or M^T. */
    template <bool OF_T>
    __device__ __forceinline__ void publish(Square<T> &tile) const {
        const uint32_t one = pack_pair<T>(1.0F, 0.0F);
        /* The shuffle keeps the compiler from holding every mask in a register, across the caller's loop. */
        const int first_below = __shfl_sync(ALL_LANES, row(0) - column(), lane_index());
#pragma unroll
        for (int i = 0; i < CHUNK / DOWN; i++) {
            Pack<T> pack = packs[i];
#pragma unroll
            for (int j = 0; j < PACK / 2; j++) {
                const int bits_below = 16 * (first_below + DOWN * i - 2 * j); /* the diagonal, from the word's start */
                const uint32_t of_t = __funnelshift_lc(~0U, 0, max(bits_below, 0));
                const uint32_t ones = __funnelshift_lc(0, one, bits_below);
                pack.words[j] = OF_T ? (pack.words[j] & of_t) | ones : pack.words[j] & ~of_t;
            }
            store_aligned_pack(tile.panel(0).at(row(i), column()), pack);
        }
    }
};
