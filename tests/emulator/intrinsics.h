/* The keywords, vector types and built-in functions of CUDA's device code. */
#pragma once

#include <math.h>

#include <climits>
#include <cstring>
#include <type_traits>

#include "emulator.h"

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static thread_local
#define __align__(bytes) __attribute__((aligned(bytes)))

template <typename T>
struct alignas(2 * sizeof(T)) Vector2 {
    T x, y;
};
template <typename T>
struct alignas(4 * sizeof(T)) Vector4 {
    T x, y, z, w;
};
using float2 = Vector2<float>;
using float4 = Vector4<float>;
using uint4 = Vector4<unsigned>;

inline float2 make_float2(float x, float y) {
    return {x, y};
}
inline float4 make_float4(float x, float y, float z, float w) {
    return {x, y, z, w};
}
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) {
    return {x, y, z, w};
}

inline unsigned __float_as_uint(float x) {
    return __builtin_bit_cast(unsigned, x);
}
inline int __float_as_int(float x) {
    return __builtin_bit_cast(int, x);
}
inline float __uint_as_float(unsigned x) {
    return __builtin_bit_cast(float, x);
}
inline int __popc(unsigned x) {
    return __builtin_popcount(x);
}
inline int __clz(int x) {
    return x ? __builtin_clz(x) : 32;
}
inline float rsqrtf(float x) {
    return 1.0F / sqrtf(x);
}
inline float __fadd_rn(float a, float b) {
    return a + b;
}
#define __expf expf /* the C library declares this name, but does not export it */

template <typename A, typename B>
std::common_type_t<A, B> min(A a, B b) {
    return b < a ? b : a;
}
template <typename A, typename B>
std::common_type_t<A, B> max(A a, B b) {
    return a < b ? b : a;
}

template <typename T>
T __ldcs(const T *source) {
    return *source;
}
template <typename T>
void __stcs(T *destination, T value) {
    *destination = value;
}

/* Only integers have atomics: floating-point ones would make sums depend on timing. */
template <typename T>
using Integer = std::enable_if_t<std::is_integral_v<T>, T>;
template <typename T>
T atomicExch(T *address, Integer<T> value) {
    const T old = *address;
    *address = value;
    return old;
}
template <typename T>
T atomicAdd(T *address, Integer<T> value) {
    return atomicExch(address, *address + value);
}
template <typename T>
T atomicMin(T *address, Integer<T> value) {
    return atomicExch(address, min(*address, value));
}
template <typename T>
T atomicMax(T *address, Integer<T> value) {
    return atomicExch(address, max(*address, value));
}

inline void __syncthreads() {
    emulator::barrier(0, 0, true);
}

namespace emulator {
void sync_lanes(uint32_t mask);
uint64_t shuffle_bits(uint32_t mask, uint64_t bits, int source_lane);
uint32_t ballot(uint32_t mask, bool vote);
uint32_t match(uint32_t mask, uint64_t bits);

template <typename T>
T shuffle(uint32_t mask, T value, int source_lane) {
    static_assert(std::is_trivially_copyable_v<T> && sizeof(T) <= sizeof(uint64_t));
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = shuffle_bits(mask, bits, source_lane);
    memcpy(&value, &bits, sizeof value);
    return value;
}
} // namespace emulator

inline void __syncwarp(unsigned mask = ~0U) {
    emulator::sync_lanes(mask);
}
inline unsigned __ballot_sync(unsigned mask, int vote) {
    return emulator::ballot(mask, vote);
}
inline int __any_sync(unsigned mask, int vote) {
    return emulator::ballot(mask, vote) != 0;
}
inline unsigned __match_any_sync(unsigned mask, int64_t value) {
    return emulator::match(mask, value);
}

template <typename T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    return emulator::shuffle(mask, value, (emulator::lane() & -width) | (source & (width - 1)));
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int flips, int width = 32) {
    const int lane = emulator::lane(), source = lane ^ flips;
    return emulator::shuffle(mask, value, source / width > lane / width ? lane : source);
}
template <typename T>
T __shfl_up_sync(unsigned mask, T value, int distance, int width = 32) {
    const int lane = emulator::lane();
    return emulator::shuffle(mask, value, lane % width >= distance ? lane - distance : lane);
}
template <typename T>
T __shfl_down_sync(unsigned mask, T value, int distance, int width = 32) {
    const int lane = emulator::lane();
    return emulator::shuffle(mask, value, lane % width + distance < width ? lane + distance : lane);
}
