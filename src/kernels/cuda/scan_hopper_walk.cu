/* The serial kernel of the chunked scan (scan_walk.cu) on wgmma, with the same roundings.
 *
 * One warpgroup carries a slice's state, and starts each product before it finishes the one before. Each stage has a
 * warp of its own that fills it, so a chunk is asked for two chunks ahead. Memory traffic limits the speed, or with few
 * long documents, the chain from one state to the next. */
#include "kernels/cuda/scan_hopper.cuh"

namespace {

constexpr int STAGES = 3, THREADS = WARPGROUP + STAGES * WARP;
constexpr int OFFERED_BLOCKS = 8; /* to a multiprocessor */

template <typename T, int FORM>
struct Stage {
    KeyPanels<T> q, keys[FORM == CHANNEL_DELTA ? 2 : 1];
    Panels<T, CHUNK, SLICE> values; /* v or d_o, and then the way out for results */
    Square<T> t, m;
    HopperScaling<FORM> scaling;

    __device__ __forceinline__ KeyPanels<T> &read_keys() {
        return keys[0];
    }
    __device__ __forceinline__ KeyPanels<T> &write_keys() {
        return keys[FORM == CHANNEL_DELTA ? 1 : 0];
    }
};

template <typename T, int FORM>
struct Shared {
    Stage<T, FORM> stages[STAGES];
    Ring<STAGES, ReadBy::LANES> ring;
};

struct Maps {
    CUtensorMap q, read_keys, write_keys, values;
};

using SliceState = State<HOPPER_KEYS>;

/* By a warp. What passes through its registers is asked for before the stage is free. */
template <typename T, int FORM>
__device__ __forceinline__ void fill_stage(const Chunked &scan, const Maps &maps, Shared<T, FORM> &shared,
                                           const WalkPlace &place, const Chunk &chunk, bool has_past, unsigned turn) {
    const int lane = lane_index();
    PendingMixing<T, WARP> mixing;
    PendingGate gates[CHUNK / WARP];
    mixing.fetch(head_rows<T>(scan.mixing, chunk, FORM == ADDITIVE ? place.key_head : place.head, CHUNK));
#pragma unroll
    for (int i = 0; i < CHUNK / WARP; i++) gates[i].fetch(scan, chunk, place.head, WARP * i + lane);
    const float4 decays = FORM == CHANNEL_DELTA ? channel_decays(scan, chunk, place.head, lane, has_past) : float4{};

    Stage<T, FORM> &stage = shared.stages[turn % STAGES];
    Mbarrier &filled = shared.ring.claim(turn);
    if (lane == 0) {
        const int column = HOPPER_KEYS * (FORM == CHANNEL_DELTA ? place.head : place.key_head);
        fence_async_proxy(); /* the results left through the values' tile */
        filled.arrive_expecting(sizeof stage.q + sizeof stage.keys + sizeof stage.values);
        load_panels(stage.q, maps.q, chunk.start, chunk.length, column, filled);
        load_panels(stage.read_keys(), maps.read_keys, chunk.start, chunk.length, column, filled);
        if (FORM == CHANNEL_DELTA) {
            load_panels(stage.write_keys(), maps.write_keys, chunk.start, chunk.length, column, filled);
        }
        load_panels(stage.values, maps.values, chunk.start, chunk.length, SLICE * blockIdx.x, filled);
    }
    Factors &factors = stage.scaling.factors;
#pragma unroll
    for (int i = 0; i < CHUNK / WARP; i++) gates[i].publish(factors, scan.op.scale, WARP * i + lane);
    __syncwarp();
    if (FORM == CHANNEL_DELTA) reinterpret_cast<float4 *>(stage.scaling.decays)[lane] = decays;
    if (FORM == ADDITIVE) {
        mixing.weigh(factors);
    } else {
        mixing.template publish<true>(stage.t);
    }
    mixing.template publish<false>(stage.m);
    fence_async_proxy();
    filled.arrive();
}

template <typename T, int FORM, bool BACKWARD>
__device__ __forceinline__ void supply(const Chunked &scan, const Maps &maps, Shared<T, FORM> &shared,
                                       const WalkPlace &place) {
    const Borders &borders = scan.op.borders;
    unsigned turn = warp_index() - GROUP_WARPS, first_turn = 0;
    for (int d = blockIdx.y; d < borders.counts->documents; d += gridDim.y) {
        const Document document = borders.documents[d];
        for (; turn < first_turn + chunk_count(document); turn += STAGES) {
            const Chunk chunk = chunk_at<BACKWARD>(document, (int)(turn - first_turn));
            fill_stage(scan, maps, shared, place, chunk, document.past > 0, turn);
        }
        first_turn += chunk_count(document);
    }
}

template <typename T, int FORM>
__device__ __forceinline__ void load_values(Fragment (&values)[BLOCKS], Stage<T, FORM> &stage) {
#pragma unroll
    for (int i = 0; i < BLOCKS; i++)
        values[i] = load_a_transposed(stage.values.panel(0), SIDE * warp_index(), SIDE * i);
    settle(values);
}

/* Rounds the state that enters a chunk, and decays the state itself. */
template <typename T, int FORM>
__device__ __forceinline__ void pass_border(SliceState &state, Fragment (&rounded)[KEY_BLOCKS],
                                            const HopperScaling<FORM> &scaling) {
    round_operand<T>(rounded, [&](int j) { return state.blocks[j]; });
#pragma unroll
    for (int j = 0; j < KEY_BLOCKS; j++) state.blocks[j] = scaling.decayed(state.blocks[j], j);
    settle(state.blocks);
}

__device__ __forceinline__ void save_state(uint32_t *saved, const Fragment (&rounded)[KEY_BLOCKS]) {
#pragma unroll
    for (int j = 0; j < KEY_BLOCKS; j++) save_block(saved, j, rounded[j]);
}

/* Writes the warp's columns of `m`, from rounded(block). */
template <typename T, int FORM, typename Rounded>
__device__ __forceinline__ void store_result(const Scan &op, const Matrix &m, Stage<T, FORM> &stage,
                                             const WalkPlace &place, const Chunk &chunk, Rounded rounded) {
    const Fragment blocks[BLOCKS] = {rounded(0), rounded(1), rounded(2), rounded(3)};
    store_columns(slice_rows<T>(op, m, chunk, place.head, place.slice), stage.values.panel(0), blocks);
}

template <typename T, int FORM>
__device__ __forceinline__ void forward_chunk(const Chunked &scan, Stage<T, FORM> &stage, const WalkPlace &place,
                                              const Chunk &chunk, SliceState &state, uint32_t *saved) {
    const HopperScaling<FORM> &scaling = stage.scaling;
    Fragment s[KEY_BLOCKS], v[BLOCKS], x[BLOCKS], written[BLOCKS];
    Sums r[BLOCKS], o[BLOCKS];
    pass_border<T>(state, s, scaling);
    wgmma_fence();
    if constexpr (FORM != ADDITIVE) {
        start_product(r, s, describe(stage.read_keys()), false);
        wgmma_commit();
    }
    start_product(o, s, describe(stage.q), false);
    wgmma_commit();
    load_values(v, stage);
    save_state(saved, s);

    if constexpr (FORM != ADDITIVE) {
        wgmma_wait<1>();
        settle(r);
        round_operand<T>(x, [&](int i) { return to_sums<T>(v[i]) - scaling.as_read(r[i], i); });
        wgmma_fence();
        start_product(r, x, describe(stage.t), false);
        wgmma_commit();
    }
    wgmma_wait<FORM == ADDITIVE ? 0 : 1>();
    settle(o);
#pragma unroll
    for (int i = 0; i < BLOCKS; i++) o[i] = scaling.as_query(o[i], i) + place.skip * to_sums<T>(v[i]);
    settle(o);
    wgmma_fence();
    start_product(o, FORM == ADDITIVE ? v : x, describe<true>(stage.m), true);
    wgmma_commit();

    wgmma_wait<1>();
    if (FORM != ADDITIVE) settle(r);
    round_operand<T>(written, [&](int i) { return scaling.as_written(FORM == ADDITIVE ? to_sums<T>(v[i]) : r[i], i); });
    wgmma_fence();
    start_product(state.blocks, written, describe<true>(stage.write_keys()), true);
    wgmma_commit();

    if (FORM != ADDITIVE && scan.residuals.data) {
        store_result(scan.op, scan.residuals, stage, place, chunk, [&](int i) { return to_fragment<T>(r[i]); });
        store_result(scan.op, scan.low_residuals, stage, place, chunk, [&](int i) { return low_part<T>(r[i]); });
    }
    wgmma_wait<1>();
    settle(o);
    store_result(scan.op, scan.op.o, stage, place, chunk, [&](int i) { return to_fragment<T>(o[i]); });
}

template <typename T, int FORM>
__device__ __forceinline__ void backward_chunk(const Chunked &scan, Stage<T, FORM> &stage, const WalkPlace &place,
                                               const Chunk &chunk, SliceState &state, uint32_t *saved) {
    const HopperScaling<FORM> &scaling = stage.scaling;
    Fragment s[KEY_BLOCKS], d_o[BLOCKS], asked[BLOCKS], x[BLOCKS];
    Sums dv[BLOCKS];
    pass_border<T>(state, s, scaling);
    wgmma_fence();
    start_product(dv, s, describe(stage.write_keys()), false);
    wgmma_commit();
    load_values(d_o, stage);
    save_state(saved, s);
    round_operand<T>(asked, [&](int i) { return scaling.as_query(to_sums<T>(d_o[i]), i); });

    wgmma_wait<0>();
    settle(dv);
#pragma unroll
    for (int i = 0; i < BLOCKS; i++) dv[i] = scaling.as_written(dv[i], i);
    if (FORM != ADDITIVE) round_operand<T>(x, [&](int i) { return dv[i]; });
    settle(dv);
    wgmma_fence();
    if (FORM != ADDITIVE) start_product(dv, x, describe<true>(stage.t), false);
    start_product(dv, d_o, describe(stage.m), true);
    wgmma_commit();
    start_product(state.blocks, asked, describe<true>(stage.q), true);
    wgmma_commit();

    wgmma_wait<1>();
    settle(dv);
    if constexpr (FORM != ADDITIVE) {
        round_operand<T>(x, [&](int i) { return -1.0F * scaling.as_read(dv[i], i); });
        wgmma_fence();
        start_product(state.blocks, x, describe<true>(stage.read_keys()), true);
        wgmma_commit();
    }
    /* The delta rule's gradients read dv back, so its skip is added after them. */
    store_result(scan.op, scan.op.dv, stage, place, chunk, [&](int i) {
        return to_fragment<T>(FORM == ADDITIVE ? dv[i] + place.skip * to_sums<T>(d_o[i]) : dv[i]);
    });
}

template <typename T, int FORM, bool BACKWARD>
__device__ __forceinline__ void carry(const Chunked &scan, Shared<T, FORM> &shared, const WalkPlace &place) {
    const Scan &op = scan.op;
    unsigned turn = 0;
    for (int d = blockIdx.y; d < op.borders.counts->documents; d += gridDim.y) {
        const Document document = op.borders.documents[d];
        SliceState state = {};
        state.read(op, place, first_state(op, document, place.head, BACKWARD));
#pragma unroll 1
        for (int step = 0; step < chunk_count(document); step++, turn++) {
            const Chunk chunk = chunk_at<BACKWARD>(document, step);
            uint32_t *saved = step == 0 ? nullptr : saved_words<HOPPER_KEYS, BACKWARD>(scan, place, chunk);
            shared.ring.await(turn);
            if constexpr (BACKWARD) {
                backward_chunk(scan, shared.stages[turn % STAGES], place, chunk, state, saved);
            } else {
                forward_chunk(scan, shared.stages[turn % STAGES], place, chunk, state, saved);
            }
            wgmma_wait<0>();
            settle(state.blocks);
            shared.ring.release(turn);
        }
        state.write(op, place, last_state(op, document, place.head, BACKWARD));
    }
}

template <typename T, int FORM, bool BACKWARD>
__global__ void __launch_bounds__(THREADS, 1)
    hopper_walk_kernel(const Chunked scan, const __grid_constant__ Maps maps) {
    if constexpr (HOPPER_CODE) {
        if ((int)blockIdx.y >= scan.op.borders.counts->documents) return;
        auto &shared = swizzled_shared<Shared<T, FORM>>();
        if (threadIdx.x == 0) shared.ring.start(WARP + 1, GROUP_WARPS);
        fence_async_proxy();
        __syncthreads();
        const WalkPlace place = place_of_block(scan);
        if (warpgroup_index() == 0) {
            carry<T, FORM, BACKWARD>(scan, shared, place);
        } else {
            supply<T, FORM, BACKWARD>(scan, maps, shared, place);
        }
    }
}

} // namespace

void hopper_walk(Launch *launch, const Chunked &scan, bool backward) {
    const Scan &op = scan.op;
    const auto keys_map = [&](const Matrix &decayed, const Matrix &raw) {
        return panels_map(launch, scan_has_channel_gate(&op) ? decayed : raw, CHUNK, HOPPER_KEYS);
    };
    const Maps maps = {keys_map(scan.queries, op.q), keys_map(scan.read_keys, op.k), keys_map(scan.write_keys, op.k),
                       panels_map(launch, backward ? op.d_o : op.v, CHUNK, SLICE)};
    dispatch_form(op, [&](auto element, auto, auto form) {
        using T = decltype(element);
        constexpr int FORM = decltype(form)::value;
        static_assert(sizeof(Shared<T, FORM>) <= HOPPER_SHARED_LIMIT);
        launch_kernel(launch, backward ? hopper_walk_kernel<T, FORM, true> : hopper_walk_kernel<T, FORM, false>,
                      walk_grid(launch, op, OFFERED_BLOCKS), THREADS, sizeof(Shared<T, FORM>), scan, maps);
    });
}
