/* Elements and packs of them, between memory and fp32 registers. T is float, __nv_bfloat16 or __half. */
#pragma once

#include "kernels/cuda/ptx.cuh"
#include "kernels/matrix.h"

template <typename T>
constexpr bool IS_FLOAT = std::is_same_v<T, float>;

__device__ __forceinline__ float to_float(float x) {
    return x;
}
__device__ __forceinline__ float to_float(__nv_bfloat16 x) {
    return __bfloat162float(x);
}
__device__ __forceinline__ float to_float(__half x) {
    return __half2float(x);
}

template <typename T>
__device__ __forceinline__ T from_float(float x) {
    if constexpr (IS_FLOAT<T>) {
        return x;
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
        return __float2bfloat16_rn(x);
    } else {
        return __float2half_rn(x);
    }
}

/* The inverse of pack_pair. */
template <typename T>
__device__ __forceinline__ float2 unpack_pair(uint32_t pair) {
    if constexpr (std::is_same_v<T, __nv_bfloat16>) {
        return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U));
    } else {
        return make_float2(__half2float(__ushort_as_half((uint16_t)pair)),
                           __half2float(__ushort_as_half((uint16_t)(pair >> 16))));
    }
}

template <typename T>
__device__ __forceinline__ T *element_at(const Matrix &m, int64_t row, int64_t column = 0) {
    return static_cast<T *>(m.data) + row * m.stride + column;
}

/* A pack is 8 consecutive elements: one 16-byte access of a 16-bit type, or two of fp32. */
constexpr int PACK = 8;

struct Floats {
    float values[PACK];
    __device__ __forceinline__ float &operator[](int i) {
        return values[i];
    }
    __device__ __forceinline__ float operator[](int i) const {
        return values[i];
    }
};

/* A pack as it is stored. A thread does not wait for a load until it unpacks it, so load several first. */
template <typename T>
struct Pack {
    static constexpr int VECTORS = sizeof(T) * PACK / 16;
    uint32_t words[4 * VECTORS];
};

template <typename T>
__device__ __forceinline__ Floats unpack(const Pack<T> &pack) {
    Floats x;
#pragma unroll
    for (int i = 0; i < PACK; i += 2) {
        if constexpr (IS_FLOAT<T>) {
            x[i] = __uint_as_float(pack.words[i]);
            x[i + 1] = __uint_as_float(pack.words[i + 1]);
        } else {
            const float2 pair = unpack_pair<T>(pack.words[i / 2]);
            x[i] = pair.x;
            x[i + 1] = pair.y;
        }
    }
    return x;
}

template <typename T>
__device__ __forceinline__ Pack<T> to_pack(const Floats &x) {
    Pack<T> pack;
#pragma unroll
    for (int i = 0; i < PACK; i += 2) {
        if constexpr (IS_FLOAT<T>) {
            pack.words[i] = __float_as_uint(x[i]);
            pack.words[i + 1] = __float_as_uint(x[i + 1]);
        } else {
            pack.words[i / 2] = pack_pair<T>(x[i], x[i + 1]);
        }
    }
    return pack;
}

template <typename T>
__device__ __forceinline__ uint4 vector_of(const Pack<T> &pack, int i) {
    return make_uint4(pack.words[4 * i], pack.words[4 * i + 1], pack.words[4 * i + 2], pack.words[4 * i + 3]);
}

template <typename T>
__device__ __forceinline__ void set_vector(Pack<T> &pack, int i, uint4 vector) {
    pack.words[4 * i] = vector.x;
    pack.words[4 * i + 1] = vector.y;
    pack.words[4 * i + 2] = vector.z;
    pack.words[4 * i + 3] = vector.w;
}

/* A whole pack at an address that is a multiple of 16. */
template <typename T>
__device__ __forceinline__ Pack<T> load_aligned_pack(const T *source) {
    Pack<T> pack;
#pragma unroll
    for (int i = 0; i < Pack<T>::VECTORS; i++) set_vector(pack, i, reinterpret_cast<const uint4 *>(source)[i]);
    return pack;
}

template <typename T>
__device__ __forceinline__ void store_aligned_pack(T *destination, const Pack<T> &pack) {
#pragma unroll
    for (int i = 0; i < Pack<T>::VECTORS; i++) reinterpret_cast<uint4 *>(destination)[i] = vector_of(pack, i);
}

/* The first `count` elements at any address, then zeros. `count` may be above PACK, or 0 and below. */
template <typename T>
__device__ __forceinline__ Pack<T> load_pack(const T *source, int count = PACK) {
    if (count >= PACK && (uintptr_t)source % 16 == 0) return load_aligned_pack(source);
    Pack<T> pack = {};
    if (count <= 0) return pack;
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        if (i >= count) continue;
        if constexpr (IS_FLOAT<T>) {
            pack.words[i] = __float_as_uint(source[i]);
        } else {
            pack.words[i / 2] |= (uint32_t) reinterpret_cast<const uint16_t *>(source)[i] << (i % 2 * 16);
        }
    }
    return pack;
}

/* Writes the first `count` elements, at any address. */
template <typename T>
__device__ __forceinline__ void store_pack(T *destination, const Pack<T> &pack, int count = PACK) {
    if (count >= PACK && (uintptr_t)destination % 16 == 0) return store_aligned_pack(destination, pack);
    if (count <= 0) return;
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        if (i >= count) continue;
        if constexpr (IS_FLOAT<T>) {
            destination[i] = __uint_as_float(pack.words[i]);
        } else {
            reinterpret_cast<uint16_t *>(destination)[i] = (uint16_t)(pack.words[i / 2] >> (i % 2 * 16));
        }
    }
}

template <typename T>
__device__ __forceinline__ Floats load_floats(const T *source, int count = PACK) {
    return unpack(load_pack(source, count));
}

template <typename T>
__device__ __forceinline__ void store_floats(T *destination, const Floats &x, int count = PACK) {
    store_pack(destination, to_pack<T>(x), count);
}
