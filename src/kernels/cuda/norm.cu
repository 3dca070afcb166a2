/* RMSNorm and LayerNorm, with the residual stream's addition before them. The stream's type S is T or fp32. */
#include "kernels/cuda/normalise.cuh"
#include "kernels/cuda/table.cuh"

namespace {

/* The sum is never contracted with the gain's product, so that both passes round alike. */
__device__ __forceinline__ Floats with_bias(const Norm &op, const Place &at, const Floats &output) {
    if (!op.bias) return output;
    const Floats bias = load_floats(op.bias + at.column, at.count);
    return make_floats([&](int i) { return __fadd_rn(output[i], bias[i]); });
}

template <typename T, typename S>
struct Forward {
    static constexpr bool BACKWARD = false, TUNED = true;
    Norm op;

    struct Loaded {
        Pack<S> x;
        Pack<T> delta;
    };

    __device__ __forceinline__ Loaded load(const RunPlace &at) const {
        return {load_pack<S>(op.x, at), load_pack<T>(op.delta, at)};
    }

    __device__ __forceinline__ Floats input(const Loaded &in) const {
        return unpack(to_pack<S>(unpack(in.x) + unpack(in.delta)));
    }

    __device__ __forceinline__ void store(const Loaded &in, const RunPlace &at, const Normalised &result) const {
        if (op.delta.data) store_floats<S>(op.sum, at, unpack(in.x) + unpack(in.delta));
        store_floats<T>(op.y, at, with_bias(op, at, result.output));
    }
};

template <typename T, typename S>
struct Backward {
    static constexpr bool BACKWARD = true, TUNED = true;
    Norm op;

    struct Loaded {
        Pack<S> x, d_sum;
        Pack<T> dy;
    };

    __device__ __forceinline__ Loaded load(const RunPlace &at) const {
        return {load_pack<S>(op.x, at), load_pack<S>(op.d_sum, at), load_pack<T>(op.dy, at)};
    }

    __device__ __forceinline__ Floats input(const Loaded &in) const {
        return unpack(in.x);
    }

    __device__ __forceinline__ Floats output_gradient(const Loaded &in, const RunPlace &) const {
        return unpack(in.dy);
    }

    __device__ __forceinline__ void store(const Loaded &in, const RunPlace &at, const Normalised &result) const {
        store_floats<S>(op.dx, at, result.input_gradient + unpack(in.d_sum));
        if (op.y_again.data) store_floats<T>(op.y_again, at, with_bias(op, at, result.output));
    }
};

} // namespace

template <typename T>
constexpr bool normalising::is_lean<Backward<T, T>> = sizeof(T) == 2;

namespace {

template <template <typename, typename> class Steps>
void norm(Launch *launch, const Norm &op, DType activations) {
    REQUIRE(op.x.dtype == activations || op.x.dtype == DTYPE_F32);
    const Runs runs = {op.x.rows, op.x.cols, op.x.cols, op.gain, op.x.cols, true, op.subtract_mean};
    dispatch_dtype(activations, [&](auto element) {
        using T = decltype(element);
        if (op.x.dtype == DTYPE_F32) {
            launch_normalise(launch, Steps<T, float>{op}, runs);
        } else {
            launch_normalise(launch, Steps<T, T>{op}, runs);
        }
    });
}

} // namespace

void cuda_norm(Launch *launch, const Norm *op) {
    REQUIRE(!op->delta.data || (op->sum.dtype == op->x.dtype && op->delta.dtype == op->y.dtype));
    norm<Forward>(launch, *op, op->y.dtype);
}

void cuda_norm_backward(Launch *launch, const Norm *op) {
    REQUIRE(op->dx.dtype == op->x.dtype && (!op->d_sum.data || op->d_sum.dtype == op->x.dtype));
    const ColumnSum bias_gradient = {op->dy, op->d_bias};
    cuda_column_sum(launch, &bias_gradient);
    norm<Backward>(launch, *op, op->dy.dtype);
}
