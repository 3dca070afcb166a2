/* The host's side of hopper.cuh. */
#include <cudaTypedefs.h>

#include "kernels/cuda/hopper.cuh"

/* Never launched: its bound tells which of the compiled forms the driver has chosen. */
static __global__ void __launch_bounds__(HOPPER_CODE ? WARPGROUP : WARP) probe_kernel() {}

bool hopper_code_runs(CudaDevice *device) {
    cudaFuncAttributes attributes;
    return cuda_check(device, cudaFuncGetAttributes(&attributes, probe_kernel), "load a kernel") &&
           attributes.maxThreadsPerBlock == WARPGROUP;
}

static PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
    void *function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr);
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

/* The engine gives zeros only beyond a dimension's end, so the rows are two dimensions of one stride. The first is as
 * long as the tile, and a copy starts so far into it that it ends where the wanted rows do. The second says where that
 * is in the matrix. Nothing before the matrix is read, though the map's origin lies there. */
CUtensorMap panels_map(Launch *launch, const Matrix &m, int rows, int columns) {
    CUtensorMap map = {};
    if (launch->measuring) return map;
    REQUIRE(dtype_size(m.dtype) == 2 && rows_aligned(m) && m.cols % PANEL_COLUMNS == 0 && m.rows < INT32_MAX);
    const cuuint64_t row_bytes = 2 * m.stride;
    const cuuint64_t sizes[] = {PANEL_COLUMNS, (cuuint64_t)rows, (cuuint64_t)m.cols / PANEL_COLUMNS,
                                (cuuint64_t)m.rows + 1};
    const cuuint64_t strides[] = {row_bytes, PANEL_ROW_BYTES, row_bytes};
    const cuuint32_t box[] = {PANEL_COLUMNS, (cuuint32_t)rows, (cuuint32_t)columns / PANEL_COLUMNS, 1};
    const cuuint32_t steps[] = {1, 1, 1, 1};
    void *origin = reinterpret_cast<void *>((uintptr_t)m.data - rows * row_bytes);

    static const auto encode = find_encoder();
    const bool made =
        encode && encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, origin, sizes, strides, box, steps,
                         CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                         CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
    cuda_check(cuda_device(launch), made ? cudaSuccess : cudaErrorInvalidValue, "describe a matrix to its copy engine");
    return map;
}
