/* A thread's place in its warp and block, and sums and maxima across threads. Those have fixed orders, and every thread
 * takes part and receives the same bits. */
#pragma once

#include <cuda_runtime.h>

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffU;

/* These three are for one-dimensional blocks. */
__device__ __forceinline__ int lane_index() {
    return (int)(threadIdx.x % WARP);
}

__device__ __forceinline__ int warp_index() {
    return (int)(threadIdx.x / WARP);
}

__device__ __forceinline__ bool is_first_lane() {
    return threadIdx.x % WARP == 0;
}

/* For a value on which a warp's lanes agree. The shuffle shows the compiler that they do, so that what follows from it
 * goes in the warp's own registers. */
__device__ __forceinline__ int uniform(int x) {
    return __shfl_sync(ALL_LANES, x, 0);
}

/* Over each aligned run of `lanes` lanes, a power of two. */
template <typename Value>
__device__ __forceinline__ Value warp_sum(Value x, int lanes = WARP) {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        if (distance < lanes) x += __shfl_xor_sync(ALL_LANES, x, distance);
    }
    return x;
}

__device__ __forceinline__ float warp_max(float x, int lanes = WARP) {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        if (distance < lanes) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, distance));
    }
    return x;
}

/* Lane i of every warp receives the `x` of warp i, or `filler` if there is no such warp. */
template <typename Value>
__device__ __forceinline__ Value gather_warps(Value x, Value filler) {
    __shared__ Value of_warp[WARP];
    const unsigned lane = threadIdx.x % WARP;
    __syncthreads(); /* the previous call's readers */
    if (lane == 0) of_warp[threadIdx.x / WARP] = x;
    __syncthreads();
    return lane < blockDim.x / WARP ? of_warp[lane] : filler;
}

/* Over a one-dimensional block of whole warps. */
template <typename Value>
__device__ __forceinline__ Value block_sum(Value x) {
    return warp_sum(gather_warps(warp_sum(x), Value(0)));
}

__device__ __forceinline__ float block_max(float x) {
    return warp_max(gather_warps(warp_max(x), -INFINITY));
}

/* The sum over this lane and those below it. */
__device__ __forceinline__ int warp_running_sum(int x) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const int below = __shfl_up_sync(ALL_LANES, x, distance);
        if ((int)(threadIdx.x % WARP) >= distance) x += below;
    }
    return x;
}
