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

static CUtensorMap encode_map(Launch *launch, CUtensorMapDataType type, int rank, void *origin, const cuuint64_t *sizes,
                              const cuuint64_t *strides, const cuuint32_t *box) {
    static const auto encode = find_encoder();
    const cuuint32_t steps[] = {1, 1, 1, 1, 1};
    CUtensorMap map = {};
    const bool made =
        encode && encode(&map, type, rank, origin, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                         CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                         CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
    cuda_check(cuda_device(launch), made ? cudaSuccess : cudaErrorInvalidValue, "describe a matrix to its copy engine");
    return map;
}

/* The engine gives zeros only beyond a dimension's end, so the rows are two dimensions of one stride. The first has
 * MAP_SPAN rows, and a copy starts so far into it that it ends where the wanted rows do. The second says where that is
 * in the matrix. A last dimension takes MAP_SPAN rows off again, modulo 2^64. Moving the origin back would not do: the
 * engine faults if it fills zeros for a map whose origin is not in memory. */
CUtensorMap panels_map(Launch *launch, const Matrix &m, int rows, int columns) {
    if (launch->measuring) return {};
    REQUIRE(dtype_size(m.dtype) == 2 && rows_aligned(m) && m.cols % PANEL_COLUMNS == 0 && m.rows < INT32_MAX);
    const cuuint64_t row_bytes = 2 * m.stride;
    const cuuint64_t sizes[] = {PANEL_COLUMNS, MAP_SPAN, (cuuint64_t)m.cols / PANEL_COLUMNS, (cuuint64_t)m.rows + 1,
                                MAP_SPAN + 1};
    const cuuint64_t strides[] = {row_bytes, PANEL_ROW_BYTES, row_bytes, UINT64_MAX / MAP_SPAN + 1 - row_bytes};
    const cuuint32_t box[] = {PANEL_COLUMNS, (cuuint32_t)rows, (cuuint32_t)columns / PANEL_COLUMNS, 1, 1};
    return encode_map(launch, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, m.data, sizes, strides, box);
}

CUtensorMap floats_map(Launch *launch, const Matrix &m, int columns) {
    if (launch->measuring) return {};
    constexpr cuuint32_t ACROSS = PANEL_ROW_BYTES / sizeof(float);
    REQUIRE(m.dtype == DTYPE_F32 && rows_aligned(m) && m.rows % 8 == 0 && m.cols % ACROSS == 0 && m.rows < INT32_MAX);
    const cuuint64_t row_bytes = m.stride * sizeof(float);
    const cuuint64_t sizes[] = {ACROSS, 2, 4, (cuuint64_t)m.cols / ACROSS, (cuuint64_t)m.rows / 8};
    const cuuint64_t strides[] = {4 * row_bytes, row_bytes, PANEL_ROW_BYTES, 8 * row_bytes};
    const cuuint32_t box[] = {ACROSS, 2, 4, columns / ACROSS, 1};
    return encode_map(launch, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 5, m.data, sizes, strides, box);
}

CUtensorMap boxes_map(Launch *launch, const Matrix &m, int rows) {
    if (launch->measuring || !m.data) return {};
    REQUIRE(dtype_size(m.dtype) == 2 && rows_aligned(m));
    const cuuint64_t sizes[] = {(cuuint64_t)m.cols, (cuuint64_t)m.rows}, strides[] = {2 * (cuuint64_t)m.stride};
    const cuuint32_t box[] = {PANEL_COLUMNS, (cuuint32_t)rows};
    return encode_map(launch, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, m.data, sizes, strides, box);
}
