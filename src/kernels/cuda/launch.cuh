/* The host's side of a kernel: what the GPU offers, how work joins its queue, and the choice of element type. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "base/error.h"
#include "kernels/borders.h"
#include "kernels/launch.h"
#include "kernels/matrix.h"

constexpr int MOST_GRID_ROWS = 65535;

/* The shared memory that a block may have: on every GPU from sm_80 on, and on Hopper. */
constexpr size_t LEAST_SHARED_LIMIT = 99 << 10, HOPPER_SHARED_LIMIT = 227 << 10;

struct MatmulLibrary;

/* What kernels may know of the device. A device that only measures has an H100's figures and no stream. */
struct CudaDevice {
    cudaStream_t stream;
    int multiprocessors;
    int capability;      /* 80 for sm_80, 90 for sm_90 */
    bool hopper;         /* whether the forms that need sm_90a are used */
    size_t shared_limit; /* bytes of shared memory that one block may have */
    MatmulLibrary *matmul_library;
    Error failure; /* the first; it stays, and `wait` reports it */
};

CudaDevice *cuda_device(const Launch *launch);

/* Returns whether `status` is a success. If it is the device's first failure, it is kept: "could not `action`". */
bool cuda_check(CudaDevice *device, cudaError_t status, const char *action);

/* Whether the GPU runs code that was compiled for sm_90a. */
bool hopper_code_runs(CudaDevice *device);

/* Lets `kernel` be launched with `bytes` of dynamic shared memory. */
void allow_shared_bytes(CudaDevice *device, const void *kernel, size_t bytes);

/* Queues a kernel. Does nothing while measuring, for an empty grid, or after a failure. */
template <typename... Parameters, typename... Arguments>
void launch_kernel(Launch *launch, void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
                   const Arguments &...arguments) {
    CudaDevice *device = cuda_device(launch);
    if (launch->measuring || device->failure.kind != ERROR_NONE || grid.x == 0 || grid.y == 0 || grid.z == 0) return;
    if (shared_bytes > 0) allow_shared_bytes(device, reinterpret_cast<const void *>(kernel), shared_bytes);
    cudaLaunchConfig_t config = {};
    config.gridDim = grid;
    config.blockDim = block;
    config.dynamicSmemBytes = shared_bytes;
    config.stream = device->stream;
    cuda_check(device, cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

template <typename T>
T *scratch_array(Launch *launch, int64_t count) {
    return static_cast<T *>(scratch_take(launch, (size_t)count * sizeof(T)));
}

/* Its stride is a multiple of `alignment` elements. */
inline Matrix scratch_matrix(Launch *launch, int64_t rows, int64_t columns, DType dtype, int alignment = 1) {
    const int64_t stride = round_up(columns, alignment);
    return {scratch_take(launch, (size_t)(rows * stride) * dtype_size(dtype)), rows, columns, stride, dtype};
}

/* Calls `body` with a value of the 16-bit element type: [&](auto element) { using T = decltype(element); ... } */
template <typename Body>
void dispatch_half_dtype(DType dtype, Body body) {
    REQUIRE(dtype == DTYPE_BF16 || dtype == DTYPE_F16);
    if (dtype == DTYPE_BF16) {
        body(__nv_bfloat16());
    } else {
        body(__half());
    }
}

/* The same for float, __nv_bfloat16 and __half. */
template <typename Body>
void dispatch_dtype(DType dtype, Body body) {
    if (dtype == DTYPE_F32) {
        body(float());
    } else {
        dispatch_half_dtype(dtype, body);
    }
}

/* Whether every row of `m` starts on a 16-byte border. */
inline bool rows_aligned(const Matrix &m) {
    return (uintptr_t)m.data % 16 == 0 && (size_t)m.stride * dtype_size(m.dtype) % 16 == 0;
}
