/* The rotary embedding, after an optional norm of each head.
 *
 * With the heads of real models, a few lanes take all the heads of a token, so that its angles are read once, and they
 * exchange partners by shuffles. Any other shape goes through normalise.cuh, and reads each partner again. */
#include "kernels/cuda/normalise.cuh"
#include "kernels/cuda/table.cuh"
#include "kernels/operands/attention.h"

namespace {

constexpr int RESIDENT_BLOCKS = 2;

/* A channel's part in the rotation: turned = own * cosine + partner * sine, where the sine has its sign. */
struct Turn {
    int pair, partner_distance;
    float sign;
};

/* `channel` counts from the first rotary one. */
__device__ __forceinline__ Turn turn_of(const Rope &op, int channel) {
    const int pairs = op.rotary_dim / 2, distance = op.interleaved ? 1 : pairs;
    const bool is_second = op.interleaved ? channel % 2 : channel >= pairs;
    const int pair = op.interleaved ? channel / 2 : channel - is_second * pairs;
    return {pair, is_second ? -distance : distance, is_second ? 1.0F : -1.0F};
}

/* A lane's pack of every head of one token. */
struct PackTurn {
    Floats cosine, sine;
    bool turns;
    int partner_lane;

    __device__ __forceinline__ PackTurn(const Rope &op, const Place &at, int position) : cosine(), sine() {
        const int channel = (int)at.column - op.first;
        turns = at.count > 0 && channel >= 0 && channel < op.rotary_dim;
        partner_lane = threadIdx.x;
        if (!turns) return;
        const Turn first = turn_of(op, channel);
        const float *angles = op.turns + (int64_t)position * op.rotary_dim + first.pair;
        if (op.interleaved) {
            cosine = make_floats([&](int i) { return angles[i / 2]; });
            sine = make_floats([&](int i) { return angles[op.rotary_dim / 2 + i / 2] * (i % 2 ? 1.0F : -1.0F); });
        } else {
            const Pack<float> cosines = load_pack(angles), sines = load_pack(angles + op.rotary_dim / 2);
            cosine = unpack(cosines);
            sine = unpack(sines) * first.sign;
            partner_lane += first.partner_distance / PACK;
        }
    }

    /* `direction` is 1, or -1 for the adjoint. */
    __device__ __forceinline__ Floats apply(const Rope &op, const Floats &own, float direction) const {
        const Floats partner =
            op.interleaved
                ? make_floats([&](int i) { return own[i ^ 1]; })
                : make_floats([&](int i) { return __shfl_sync(ALL_LANES, own[i], partner_lane, blockDim.x); });
        return turns ? own * cosine + partner * direction * sine : own;
    }
};

template <bool BACKWARD>
__device__ __forceinline__ Floats one_head(const Rope &op, const PackTurn &turn, const Floats &gains, const Floats &x,
                                           const Floats &dy, Floats &d_gain) {
    const Floats gradient = BACKWARD ? turn.apply(op, dy, -1.0F) : Floats{};
    if (!op.normalise) return BACKWARD ? gradient : turn.apply(op, x, 1.0F);
    const normalising::Operands own(x, gains, gradient);
    normalising::Sums sums = own.sums();
    sums.squares = warp_sum(sums.squares, blockDim.x);
    if (BACKWARD) sums.along = warp_sum(sums.along, blockDim.x);
    const Runs runs = {0, 0, op.head_dim, op.gain, op.head_dim, true, false};
    const Normalised result = own.finish(runs, sums, reciprocal_approx((float)op.head_dim), d_gain);
    return BACKWARD ? result.input_gradient : turn.apply(op, result.output, 1.0F);
}

/* The walk is over [tokens, head_dim]. `partials` is [grid.y, head_dim], or absent. */
template <typename T, bool BACKWARD>
__global__ void __launch_bounds__(WALK_THREADS, RESIDENT_BLOCKS) tokens_kernel(Rope op, Matrix partials) {
    constexpr int HEADS_IN_FLIGHT = 64 / sizeof(Pack<T>);
    const Matrix &out = BACKWARD ? op.dx : op.y;
    const int heads = (int)out.cols / op.head_dim;
    const Place first = first_place(op.head_dim);
    const Floats gains = load_gains(op.gain, first.column, first.count);
    Floats d_gain = {};
    for (int64_t row = first.row; row - threadIdx.y < out.rows; row += row_step()) {
        const auto place = [&](int head) {
            return Place{row, first.column + head * op.head_dim, row < out.rows && head < heads ? first.count : 0};
        };
        const PackTurn turn(op, place(0), row < out.rows && op.rotary_dim > 0 ? op.positions[row] : 0);
        for (int head = 0; head < heads; head += HEADS_IN_FLIGHT) {
            Pack<T> x[HEADS_IN_FLIGHT], dy[HEADS_IN_FLIGHT] = {};
#pragma unroll
            for (int i = 0; i < HEADS_IN_FLIGHT; i++) {
                x[i] = load_pack<T>(op.x, place(head + i));
                if (BACKWARD) dy[i] = load_pack<T>(op.dy, place(head + i));
            }
#pragma unroll
            for (int i = 0; i < HEADS_IN_FLIGHT; i++) {
                if (head + i >= heads) break;
                Floats d_head = {};
                store_floats<T>(out, place(head + i),
                                one_head<BACKWARD>(op, turn, gains, unpack(x[i]), unpack(dy[i]), d_head));
                if (row < out.rows) d_gain = d_gain + d_head; /* with no eps, a missing row's zeros give NaN */
            }
        }
    }
    if (!BACKWARD || !partials.data) return;
    d_gain = sum_down_block(d_gain);
    if (threadIdx.y == 0) store_floats<float>(partials, {blockIdx.y, first.column, first.count}, d_gain);
}

template <typename T, bool IS_BACKWARD>
struct Steps {
    static constexpr bool BACKWARD = IS_BACKWARD, TUNED = false;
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
        return make_floats([&](int i) {
            const int channel = (int)at.offset + i - op.first;
            if (channel < 0 || channel >= op.rotary_dim) return own[i];
            const Turn turn = turn_of(op, channel);
            const int partner = op.first + channel + turn.partner_distance;
            const float other = to_float(head[partner]) * factor * load_gains(gain, partner, 1)[0];
            return own[i] * angles[turn.pair] + other * turn.sign * angles[op.rotary_dim / 2 + turn.pair];
        });
    }

    __device__ __forceinline__ Loaded load(const RunPlace &at) const {
        return {load_pack<T>(op.x, at), BACKWARD ? load_pack<T>(op.dy, at) : Pack<T>{},
                turns(at) ? op.positions[at.row] : 0};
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

/* Whether a warp holds a head, and each pack turns whole with one partner pack. */
bool suits_shuffles(const Rope &op) {
    return op.head_dim <= WARP * PACK && op.first % PACK == 0 &&
           op.rotary_dim % (op.interleaved ? PACK : 2 * PACK) == 0;
}

template <bool BACKWARD>
void rope(Launch *launch, Rope op) {
    if (!op.normalise) op.gain = {};
    if (!op.normalise && BACKWARD) op.x = {};
    const Matrix &in = BACKWARD ? op.dy : op.x;
    dispatch_dtype(in.dtype, [&](auto element) {
        using T = decltype(element);
        if (!suits_shuffles(op)) {
            const Runs runs = {in.rows, in.cols, op.head_dim, op.gain, op.head_dim, op.normalise, false};
            return launch_normalise(launch, Steps<T, BACKWARD>{op}, runs);
        }
        const Walk walk = walk_resident(launch, in.rows, op.head_dim, RESIDENT_BLOCKS);
        float *d_gain = BACKWARD ? op.gain.d_weight : nullptr;
        float *partials = d_gain ? scratch_array<float>(launch, walk.grid.y * op.head_dim) : nullptr;
        launch_kernel(launch, tokens_kernel<T, BACKWARD>, walk.grid, walk.block, 0, op,
                      matrix_dense(partials, walk.grid.y, op.head_dim, DTYPE_F32));
        add_partials(launch, partials, walk.grid.y, op.head_dim, d_gain);
    });
}

} // namespace

void cuda_rope(Launch *launch, const Rope *op) {
    rope<false>(launch, *op);
}

void cuda_rope_backward(Launch *launch, const Rope *op) {
    rope<true>(launch, *op);
}
