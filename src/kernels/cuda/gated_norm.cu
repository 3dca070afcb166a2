/* A norm over each head, with a gate before or after it. */
#include "kernels/cuda/activate.cuh"
#include "kernels/cuda/normalise.cuh"
#include "kernels/cuda/table.cuh"

namespace {

template <typename T, bool IS_BACKWARD>
struct Steps {
    static constexpr bool BACKWARD = IS_BACKWARD, TUNED = true;
    GatedNorm op;

    struct Loaded {
        Pack<T> x, z, dy;
    };

    __device__ __forceinline__ Loaded load(const RunPlace &at) const {
        return {load_pack<T>(op.x, at), load_pack<T>(op.z, at), BACKWARD ? load_pack<T>(op.dy, at) : Pack<T>{}};
    }

    __device__ __forceinline__ ActivatedPack gate(const Loaded &in) const {
        return gate_pack<T>(op.gate, unpack(in.z));
    }

    __device__ __forceinline__ Floats input(const Loaded &in) const {
        return op.gate_first ? unpack(in.x) * gate(in).value : unpack(in.x);
    }

    __device__ __forceinline__ Floats output_gradient(const Loaded &in, const RunPlace &) const {
        return op.gate_first ? unpack(in.dy) : unpack(in.dy) * gate(in).value;
    }

    __device__ __forceinline__ void store(const Loaded &in, const RunPlace &at, const Normalised &result) const {
        if constexpr (BACKWARD) {
            const ActivatedPack f = gate(in);
            const Floats d_gate = op.gate_first ? result.input_gradient * unpack(in.x) : unpack(in.dy) * result.output;
            store_floats<T>(op.dx, at, op.gate_first ? result.input_gradient * f.value : result.input_gradient);
            store_floats<T>(op.dz, at, d_gate * f.slope);
        }
        const Matrix &y = BACKWARD ? op.y_again : op.y;
        if (y.data) store_floats<T>(y, at, op.gate_first ? result.output : result.output * gate(in).value);
    }
};

template <bool BACKWARD>
void gated_norm(Launch *launch, const GatedNorm &op) {
    const Runs runs = {op.x.rows, op.x.cols, op.group, op.gain, op.gain_count, true, false};
    dispatch_dtype(op.x.dtype,
                   [&](auto element) { launch_normalise(launch, Steps<decltype(element), BACKWARD>{op}, runs); });
}

} // namespace

void cuda_gated_norm(Launch *launch, const GatedNorm *op) {
    gated_norm<false>(launch, *op);
}

void cuda_gated_norm_backward(Launch *launch, const GatedNorm *op) {
    gated_norm<true>(launch, *op);
}
