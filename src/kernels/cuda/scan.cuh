/* What the two forms of the scan share: the general one (scan_general.cu) and the one on tensor cores (scan.cu). */
#pragma once

#include "kernels/cuda/functions.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/table.cuh"
#include "kernels/operands/scan.h"

__host__ __device__ inline int heads_per_key(const Scan &op) {
    return op.value_heads / op.key_heads;
}

/* What a head of q or k is multiplied by. */
__device__ __forceinline__ float inverse_norm(const Scan &op, float sum_of_squares) {
    return op.normalise_qk ? rsqrtf(sum_of_squares + SCAN_NORM_EPSILON) : 1.0F;
}

/* States between the chunks of a document are saved at the place of the chunk that starts at `token` (borders.h). */
__device__ __forceinline__ unsigned border_place(int token) {
    return (unsigned)token / CHUNK_TOKENS;
}

inline int64_t border_places(const Scan &op) {
    return ceil_div(op.borders.tokens, CHUNK_TOKENS);
}

/* One head's [key_dim, value_dim] of the caller's `states`. NULL if it is not `used`, or there is none. */
template <typename Float>
__device__ __forceinline__ Float *slot_state(const Scan &op, Float *states, const Document &document, int head,
                                             bool used = true) {
    if (!states || !used || document.slot < 0) return nullptr;
    return states + ((int64_t)document.slot * op.value_heads + head) * op.key_dim * op.value_dim;
}

/* The state that a walk through a document starts from (NULL: zeros), and where it leaves its last one. */
__device__ __forceinline__ const float *first_state(const Scan &op, const Document &document, int head, bool backward) {
    return backward ? slot_state(op, op.d_final_state, document, head)
                    : slot_state(op, op.initial_state, document, head, document.past > 0);
}

__device__ __forceinline__ float *last_state(const Scan &op, const Document &document, int head, bool backward) {
    return backward ? slot_state(op, op.d_initial_state, document, head, document.past > 0)
                    : slot_state(op, op.final_state, document, head);
}

/* Hands out the parts of `kept`, as scratch_take does. From NULL it only counts. */
struct KeptParts {
    void *start;
    size_t bytes = 0;

    template <typename T>
    T *take(int64_t count) {
        T *part = start ? reinterpret_cast<T *>(static_cast<char *>(start) + bytes) : nullptr;
        bytes += (size_t)round_up(count * (int64_t)sizeof(T), DEVICE_ALIGNMENT);
        return part;
    }
};

/* The entry of the table where CudaDevice.hopper is set. */
size_t hopper_scan_kept_bytes(const Scan *op);

size_t general_scan_kept_bytes(const Scan &op);
void general_scan(Launch *launch, const Scan &op);
void general_scan_backward(Launch *launch, const Scan &op);

/* dv += skip * d_o, and d_skip. For a backward pass that has left the skip out. */
void add_skip_gradients(Launch *launch, const Scan &op);

/* d_skip += the column sums of `products`, which is v . d_o as [tokens, value_heads]. */
void add_skip_products(Launch *launch, const Scan &op, float *products);
