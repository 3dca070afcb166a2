/* The rotary embedding, after an optional norm of each head. A channel's partner may belong to another thread, so it
 * is read again, from the cache. */
#include "kernels/cuda/normalise.cuh"
#include "kernels/cuda/table.cuh"

namespace {

/* For each channel of a pack: turned = own * cosine + partner * sine. The sine has its sign, and the partner's gain. */
struct Turn {
    Floats cosine, sine, partner;
};

/* A pack that lies within one half of the rotary channels: its partners and its angles are packs too. */
template <typename T>
__device__ __forceinline__ Turn turn_of_half(const Rope &op, const T *head, const Gain &gain, const float *turns,
                                             int channel) {
    const int pairs = op.rotary_dim / 2;
    const bool is_second = channel >= pairs;
    const int pair = is_second ? channel - pairs : channel, partner = op.first + (is_second ? pair : pair + pairs);
    const Pack<T> partners = load_pack(head + partner);
    const Floats cosine = load_floats(turns + pair), sine = load_floats(turns + pairs + pair);
    const Floats signed_sine = sine * (is_second ? 1.0F : -1.0F);
    return {cosine, signed_sine * load_gains(gain, partner, PACK), unpack(partners)};
}

template <typename T>
__device__ __forceinline__ Turn turn_of_any(const Rope &op, const T *head, const Gain &gain, const float *turns,
                                            int first_channel) {
    const int pairs = op.rotary_dim / 2, distance = op.interleaved ? 1 : pairs;
    Turn turn = {};
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        const int channel = first_channel + i;
        turn.cosine[i] = 1.0F;
        if (channel < 0 || channel >= op.rotary_dim) continue;
        const bool is_second = op.interleaved ? channel % 2 : channel >= pairs;
        const int pair = op.interleaved ? channel / 2 : channel - is_second * pairs;
        const int partner = op.first + channel + (is_second ? -distance : distance);
        turn.cosine[i] = turns[pair];
        turn.sine[i] = (is_second ? 1.0F : -1.0F) * turns[pairs + pair] * load_gains(gain, partner, 1)[0];
        turn.partner[i] = to_float(head[partner]);
    }
    return turn;
}

template <typename T, bool IS_BACKWARD>
struct Steps {
    static constexpr bool BACKWARD = IS_BACKWARD;
    Rope op;

    struct Loaded {
        Pack<T> x, dy;
        int position;
    };

    __device__ __forceinline__ bool turns(const RunPlace &at) const {
        const int channel = (int)at.offset - op.first;
        return at.count > 0 && op.rotary_dim > 0 && channel + PACK > 0 && channel < op.rotary_dim;
    }

    /* `own` came from `source`, and its partners are multiplied by `factor` and their gains. */
    __device__ __forceinline__ Floats turned(const Floats &own, const Matrix &source, const RunPlace &at, int position,
                                             float factor, const Gain &gain) const {
        if (!turns(at)) return own;
        const T *head = element_at<T>(source, at.row, at.column - at.offset);
        const float *angles = op.turns + (int64_t)position * op.rotary_dim;
        const int channel = (int)at.offset - op.first, pairs = op.rotary_dim / 2;
        const bool in_one_half =
            !op.interleaved && channel >= 0 && channel + PACK <= (channel < pairs ? pairs : 2 * pairs);
        const Turn turn =
            in_one_half ? turn_of_half(op, head, gain, angles, channel) : turn_of_any(op, head, gain, angles, channel);
        return own * turn.cosine + turn.partner * factor * turn.sine;
    }

    __device__ __forceinline__ Loaded load(const RunPlace &at) const {
        return {!BACKWARD || op.normalise ? load_pack<T>(op.x, at) : Pack<T>{},
                BACKWARD ? load_pack<T>(op.dy, at) : Pack<T>{}, turns(at) ? op.positions[at.row] : 0};
    }

    __device__ __forceinline__ Floats input(const Loaded &in) const {
        return unpack(in.x);
    }

    __device__ __forceinline__ Floats output_gradient(const Loaded &in, const RunPlace &at) const {
        return turned(unpack(in.dy), op.dy, at, in.position, -1.0F, Gain{});
    }

    __device__ __forceinline__ void store(const Loaded &in, const RunPlace &at, const Normalised &result) const {
        if constexpr (BACKWARD) {
            store_floats<T>(op.dx, at, result.input_gradient);
        } else {
            store_floats<T>(op.y, at, turned(result.output, op.x, at, in.position, result.inverse_rms, op.gain));
        }
    }
};

template <bool BACKWARD>
void rope(Launch *launch, Rope op) {
    if (!op.normalise) op.gain = {};
    const Matrix &in = BACKWARD ? op.dy : op.x;
    const Runs runs = {in.rows, in.cols, op.head_dim, op.gain, op.head_dim, op.normalise, false};
    dispatch_dtype(in.dtype,
                   [&](auto element) { launch_normalise(launch, Steps<decltype(element), BACKWARD>{op}, runs); });
}

} // namespace

void cuda_rope(Launch *launch, const Rope *op) {
    rope<false>(launch, *op);
}

void cuda_rope_backward(Launch *launch, const Rope *op) {
    rope<true>(launch, *op);
}
