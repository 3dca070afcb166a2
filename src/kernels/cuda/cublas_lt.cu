/* Matrix products, by cuBLASLt. Its matrices are column-major, so it is asked for c^T = op(b)^T op(a)^T.
 * The algorithm is chosen from its heuristic's list by the shapes, never by timing, so that every run gives the same
 * bits. */
#include <cublasLt.h>

#include <array>
#include <map>

#include "base/library.h"
#include "kernels/cuda/cublas_lt.cuh"

#define TEXT(number) #number
#define LIBRARY_FILE(major) "libcublasLt.so." TEXT(major)

namespace {

constexpr size_t WORKSPACE_BYTES = 32 << 20; /* what NVIDIA advises for Hopper */
constexpr uintptr_t BEST_ALIGNMENT = 16;     /* no algorithm gains from more */
constexpr int CANDIDATES = 8;

struct Plan {
    cublasLtMatmulDesc_t product;
    cublasLtMatrixLayout_t a, b, c, addend;
    cublasLtMatmulAlgo_t algorithm;
    bool found;
};

using PlanKey = std::array<int64_t, 18>;

} // namespace

struct MatmulLibrary {
    decltype(&cublasLtCreate) create;
    decltype(&cublasLtDestroy) destroy;
    decltype(&cublasLtGetStatusString) status_text;
    decltype(&cublasLtMatmulDescCreate) create_product;
    decltype(&cublasLtMatmulDescSetAttribute) set_product;
    decltype(&cublasLtMatmulDescDestroy) destroy_product;
    decltype(&cublasLtMatrixLayoutCreate) create_layout;
    decltype(&cublasLtMatrixLayoutSetAttribute) set_layout;
    decltype(&cublasLtMatrixLayoutDestroy) destroy_layout;
    decltype(&cublasLtMatmulPreferenceCreate) create_preference;
    decltype(&cublasLtMatmulPreferenceSetAttribute) set_preference;
    decltype(&cublasLtMatmulPreferenceDestroy) destroy_preference;
    decltype(&cublasLtMatmulAlgoGetHeuristic) heuristic;
    decltype(&cublasLtMatmulAlgoConfigGetAttribute) get_algorithm;
    decltype(&cublasLtMatmul) multiply;

    cublasLtHandle_t handle;
    bool is_on_hopper;
    std::map<PlanKey, Plan> plans;
};

namespace {

bool open_library(MatmulLibrary *lt, Error *err) {
    static const char *const files[] = {LIBRARY_FILE(CUBLAS_VER_MAJOR),
                                        CUDA_LIBRARY_FOLDER "/" LIBRARY_FILE(CUBLAS_VER_MAJOR),
                                        "/usr/local/cuda/lib64/" LIBRARY_FILE(CUBLAS_VER_MAJOR), nullptr};
    const Library library = {files, "Products on a GPU need cuBLASLt, a part of the CUDA toolkit. "
                                    "Install it, or add its folder to LD_LIBRARY_PATH."};
    const LibrarySymbol symbols[] = {
        {"cublasLtCreate", &lt->create},
        {"cublasLtDestroy", &lt->destroy},
        {"cublasLtGetStatusString", &lt->status_text},
        {"cublasLtMatmulDescCreate", &lt->create_product},
        {"cublasLtMatmulDescSetAttribute", &lt->set_product},
        {"cublasLtMatmulDescDestroy", &lt->destroy_product},
        {"cublasLtMatrixLayoutCreate", &lt->create_layout},
        {"cublasLtMatrixLayoutSetAttribute", &lt->set_layout},
        {"cublasLtMatrixLayoutDestroy", &lt->destroy_layout},
        {"cublasLtMatmulPreferenceCreate", &lt->create_preference},
        {"cublasLtMatmulPreferenceSetAttribute", &lt->set_preference},
        {"cublasLtMatmulPreferenceDestroy", &lt->destroy_preference},
        {"cublasLtMatmulAlgoGetHeuristic", &lt->heuristic},
        {"cublasLtMatmulAlgoConfigGetAttribute", &lt->get_algorithm},
        {"cublasLtMatmul", &lt->multiply},
    };
    if (!library_load(&library, symbols, COUNT(symbols), err)) return false;
    const cublasStatus_t status = lt->create(&lt->handle);
    if (status == CUBLAS_STATUS_SUCCESS) return true;
    return system_error(err, "cuBLASLt could not start: %s.", lt->status_text(status));
}

cudaDataType_t data_type(DType dtype) {
    if (dtype == DTYPE_F32) return CUDA_R_32F;
    return dtype == DTYPE_BF16 ? CUDA_R_16BF : CUDA_R_16F;
}

/* The largest power of two, up to the best, that divides the address of every row. */
uint32_t alignment_of(const Matrix &m) {
    const uintptr_t bits = (uintptr_t)m.data | (uintptr_t)m.stride * dtype_size(m.dtype) | BEST_ALIGNMENT;
    return (uint32_t)(bits & -bits);
}

/* What the library adds to the product: its C, where `c` is its D. */
const Matrix &addend_of(const Matmul &op) {
    return op.addend.data ? op.addend : op.c;
}

cublasLtMatrixLayout_t transposed_layout(MatmulLibrary *lt, const Matrix &m, int further) {
    cublasLtMatrixLayout_t layout = nullptr;
    lt->create_layout(&layout, data_type(m.dtype), m.cols, m.rows, max_i64(m.stride, m.cols));
    if (!layout || further == 0) return layout;
    const int32_t count = further + 1;
    const int64_t distance = m.rows * m.stride;
    lt->set_layout(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count, sizeof count);
    lt->set_layout(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &distance, sizeof distance);
    return layout;
}

template <typename Value>
void set_attribute(MatmulLibrary *lt, const Plan &plan, cublasLtMatmulDescAttributes_t name, Value value) {
    lt->set_product(plan.product, name, &value, sizeof value);
}

/* The head's weight gradient is a short sum added to a huge fp32 matrix, which takes much of its time. On Hopper tiles
 * of 128 x 160 then beat the heuristic's first choice by a tenth. */
int best_candidate(MatmulLibrary *lt, const Matmul &op, const cublasLtMatmulHeuristicResult_t *candidates, int count) {
    constexpr int64_t SHORT_SUM = 4096, HUGE_RESULT = 1 << 25;
    const bool mostly_adds =
        op.transpose_a && op.a.dtype != op.c.dtype && op.a.rows <= SHORT_SUM && op.c.rows * op.c.cols >= HUGE_RESULT;
    for (int i = 0; mostly_adds && lt->is_on_hopper && i < count; i++) {
        uint32_t tile = CUBLASLT_MATMUL_TILE_UNDEFINED;
        lt->get_algorithm(&candidates[i].algo, CUBLASLT_ALGO_CONFIG_TILE_ID, &tile, sizeof tile, nullptr);
        if (tile == CUBLASLT_MATMUL_TILE_128x160) return i;
    }
    return 0;
}

bool choose_algorithm(MatmulLibrary *lt, const Matmul &op, Plan *plan) {
    cublasLtMatmulPreference_t preference = nullptr;
    if (lt->create_preference(&preference) != CUBLAS_STATUS_SUCCESS) return false;
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
        lt->set_preference(preference, name, &value, sizeof value);
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, (uint64_t)WORKSPACE_BYTES);
    /* Where the inner dimension is split, the parts are fp32 and are added in order. */
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, (uint32_t)CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(op.b));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(op.a));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(addend_of(op)));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(op.c));

    cublasLtMatmulHeuristicResult_t candidates[CANDIDATES] = {};
    int count = 0;
    const cublasStatus_t status = lt->heuristic(lt->handle, plan->product, plan->b, plan->a, plan->addend, plan->c,
                                                preference, CANDIDATES, candidates, &count);
    lt->destroy_preference(preference);
    plan->algorithm = candidates[best_candidate(lt, op, candidates, count)].algo;
    return status == CUBLAS_STATUS_SUCCESS && count > 0;
}

Plan make_plan(MatmulLibrary *lt, const Matmul &op, const void *bias) {
    Plan plan = {};
    if (lt->create_product(&plan.product, CUBLAS_COMPUTE_32F, CUDA_R_32F) != CUBLAS_STATUS_SUCCESS) return plan;
    set_attribute(lt, plan, CUBLASLT_MATMUL_DESC_TRANSA, op.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
    set_attribute(lt, plan, CUBLASLT_MATMUL_DESC_TRANSB, op.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (bias) {
        set_attribute(lt, plan, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
        set_attribute(lt, plan, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias); /* the heuristic reads its alignment */
    }
    plan.a = transposed_layout(lt, op.a, op.further);
    plan.b = transposed_layout(lt, op.b, op.further);
    plan.c = transposed_layout(lt, op.c, op.further);
    plan.addend = transposed_layout(lt, addend_of(op), op.further);
    plan.found = plan.a && plan.b && plan.c && plan.addend && choose_algorithm(lt, op, &plan);
    return plan;
}

const Plan &plan_for(MatmulLibrary *lt, const Matmul &op, const void *bias) {
    const Matrix &addend = addend_of(op);
    const PlanKey key = {
        op.a.rows,          op.a.cols,  op.a.stride,     alignment_of(op.a), op.a.dtype,           op.transpose_a,
        op.b.rows,          op.b.cols,  op.b.stride,     alignment_of(op.b), op.transpose_b,       op.c.stride,
        alignment_of(op.c), op.c.dtype, bias != nullptr, addend.stride,      alignment_of(addend), op.further};
    const auto [entry, is_new] = lt->plans.try_emplace(key);
    if (is_new) entry->second = make_plan(lt, op, bias);
    return entry->second;
}

} // namespace

bool library_matmul(Launch *launch, const Matmul &op, const void *bias) {
    void *workspace = scratch_take(launch, WORKSPACE_BYTES);
    CudaDevice *device = cuda_device(launch);
    if (launch->measuring || device->failure.kind != ERROR_NONE) return false;
    if (!device->matmul_library) {
        device->matmul_library = new MatmulLibrary();
        device->matmul_library->is_on_hopper = device->capability == 90;
        if (!open_library(device->matmul_library, &device->failure)) return false;
    }
    MatmulLibrary *lt = device->matmul_library;
    const bool adds_bias = bias && plan_for(lt, op, bias).found;
    const Plan &plan = plan_for(lt, op, adds_bias ? bias : nullptr);
    if (adds_bias) set_attribute(lt, plan, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);

    const float alpha = op.addend.data ? op.product_factor : 1.0F;
    const float beta = op.addend.data ? op.addend_factor : (float)op.accumulate;
    cublasStatus_t status = CUBLAS_STATUS_NOT_SUPPORTED;
    if (plan.found) {
        status = lt->multiply(lt->handle, plan.product, &alpha, op.b.data, plan.b, op.a.data, plan.a, &beta,
                              addend_of(op).data, plan.addend, op.c.data, plan.c, &plan.algorithm, workspace,
                              WORKSPACE_BYTES, device->stream);
    }
    if (status == CUBLAS_STATUS_SUCCESS) return adds_bias;
    return system_error(&device->failure, "cuBLASLt could not multiply %s matrices of %ld x %ld and %ld x %ld: %s.",
                        dtype_name(op.a.dtype), op.a.rows, op.a.cols, op.b.rows, op.b.cols, lt->status_text(status));
}

void matmul_library_close(MatmulLibrary *lt) {
    if (!lt) return;
    for (const auto &[key, plan] : lt->plans) {
        if (plan.product) lt->destroy_product(plan.product);
        for (cublasLtMatrixLayout_t layout : {plan.a, plan.b, plan.c, plan.addend}) {
            if (layout) lt->destroy_layout(layout);
        }
    }
    if (lt->handle) lt->destroy(lt->handle);
    delete lt;
}
