/* The twin of src/kernels/cuda/ptx.cuh, which describes each function. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

namespace emulator {
/* `operands` is DTYPE_BF16, DTYPE_F16, or DTYPE_F32 for tf32. */
void mma(DType operands, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void load_matrices(uint32_t (&registers)[4], bool transposed, const void *row);
uint32_t transpose_matrix(uint32_t pair);

inline float flush_subnormal(float x) {
    return fpclassify(x) == FP_SUBNORMAL ? copysignf(0.0F, x) : x;
}
} // namespace emulator

template <typename Element = char>
Element *dynamic_shared() {
    return reinterpret_cast<Element *>(emulator::dynamic_shared());
}

template <typename T>
void mma_m16n8k16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    static_assert(sizeof(T) == 2);
    emulator::mma(std::is_same_v<T, __half> ? DTYPE_F16 : DTYPE_BF16, c, a, b0, b1);
}

inline void mma_m16n8k8_tf32(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    emulator::mma(DTYPE_F32, c, a, b0, b1);
}

inline void ldmatrix_x4(uint32_t (&r)[4], const void *row) {
    emulator::load_matrices(r, false, row);
}
inline void ldmatrix_x4_trans(uint32_t (&r)[4], const void *row) {
    emulator::load_matrices(r, true, row);
}
inline uint32_t movmatrix_trans(uint32_t pair) {
    return emulator::transpose_matrix(pair);
}

inline void cp_async_16(void *shared, const void *global, bool valid = true) {
    emulator::start_copy(shared, valid ? global : nullptr, 16);
}
inline void cp_async_4(void *shared, const void *global, bool valid = true) {
    emulator::start_copy(shared, valid ? global : nullptr, 4);
}
inline void cp_async_commit() {
    emulator::commit_copies();
}
template <int PENDING>
void cp_async_wait() {
    emulator::wait_for_copies(PENDING);
}

inline void prefetch_line(const void *) {}

inline void barrier_sync(int id, int threads) {
    emulator::barrier(id, threads, true);
}
inline void barrier_arrive(int id, int threads) {
    emulator::barrier(id, threads, false);
}

inline float exp2_approx(float x) {
    return emulator::flush_subnormal(exp2f(x));
}
inline float reciprocal_approx(float x) {
    return emulator::flush_subnormal(1.0F / emulator::flush_subnormal(x));
}

template <typename T>
uint32_t pack_pair(float low, float high) {
    static_assert(sizeof(T) == 2);
    const auto round = std::is_same_v<T, __half> ? float_to_f16 : float_to_bf16;
    return round(low) | (uint32_t)round(high) << 16;
}

template <typename T>
uint32_t multiply_pairs(uint32_t a, uint32_t b) {
    const auto widen = std::is_same_v<T, __half> ? f16_to_float : bf16_to_float;
    return pack_pair<T>(widen((uint16_t)a) * widen((uint16_t)b), widen(a >> 16) * widen(b >> 16));
}

inline void stmatrix_x4_trans(void *row, const uint32_t (&r)[4]) {
    const int lane = emulator::lane(), offset = (int)(static_cast<char *>(row) - emulator::dynamic_shared());
    for (int i = 0; i < 4; i++) {
        char *own_row = emulator::dynamic_shared() + __shfl_sync(0xffffffffU, offset, 8 * i + lane / 4);
        reinterpret_cast<uint32_t *>(own_row)[lane % 4] = movmatrix_trans(r[i]);
    }
}
