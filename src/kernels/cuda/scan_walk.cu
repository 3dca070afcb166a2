/* The serial kernel of the chunked scan (scan_chunks.cuh). Forward, and backward from a document's last chunk:
 *     X = V - K+ S        O = Q+ S + M X        R = T X        S <- D S + W-^T R
 *     dV = M^T dO + T^T W- dS                                  dS <- D dS + Q+^T dO - K+^T dV
 * A block takes one document, one head and one slice, and each of its warps 16 value columns. A warp computes the
 * transposes of these formulas, so that the state stays in its fp32 registers and every result is at once the left
 * operand of the next product. Warps share only the tiles, which are fetched a chunk ahead. A scalar gate's factors
 * multiply sums, so its tiles are the raw q and k. Memory traffic limits the speed, or with fewer blocks than
 * multiprocessors, the rate at which one warp issues products. */
#include "kernels/cuda/scan_walk.cuh"

namespace {

constexpr int THREADS = SLICE / SIDE * WARP;
constexpr int OFFERED_BLOCKS = 24; /* to a multiprocessor */

/* What a block reads of one chunk. */
template <typename T, int KEYS, int FORM>
struct Stage {
    ChunkTile<T, KEYS> q, keys[FORM == CHANNEL_DELTA ? 2 : 1];
    ChunkTile<T, SLICE> values; /* v or d_o, and then the way out for results */
    ChunkTile<T, CHUNK> mixing;
    Scaling<FORM, KEYS> scaling;

    __device__ __forceinline__ Tile<T, KEYS> read_keys() {
        return keys[0].tile();
    }
    __device__ __forceinline__ Tile<T, KEYS> write_keys() {
        return keys[FORM == CHANNEL_DELTA ? 1 : 0].tile();
    }
};

/* Completes the additive rule's P^T, by multiplying it with E and beta. A barrier has to follow. */
template <typename T>
__device__ __forceinline__ void weigh_mixing(Tile<T, CHUNK> mixing, const Factors &factors) {
    constexpr int ACROSS = CHUNK / PACK;
    const int row = threadIdx.x / ACROSS, t = threadIdx.x % ACROSS * PACK;
    const Floats y = unpack(load_aligned_pack(factors.y + t));
#pragma unroll
    for (int first = 0; first < CHUNK; first += THREADS / ACROSS) {
        T *pack = mixing.from(first).at(row, t);
        store_aligned_pack(pack, weighed(load_aligned_pack(pack), factors, first + row, y));
    }
}

/* Puts ones on a diagonal of zeros. */
template <typename T>
__device__ __forceinline__ Fragment with_unit_diagonal(const Fragment &b) {
    const uint32_t ones =
        pack_pair<T>(sum_row(0) == sum_column(0) ? 1.0F : 0.0F, sum_row(1) == sum_column(1) ? 1.0F : 0.0F);
    return {{b.words[0] | ones, b.words[1], b.words[2], b.words[3] | ones}};
}

/* sums += x times a triangle of the mixing matrix: that of T or M, as the formulas of the direction have it. */
template <typename T, bool BACKWARD, bool OF_T>
__device__ __forceinline__ void mix(Sums (&sums)[BLOCKS], const Fragment (&x)[BLOCKS], Tile<T, CHUNK> mixing) {
#pragma unroll
    for (int k = 0; k < BLOCKS; k++) {
#pragma unroll
        for (int n = 0; n < BLOCKS; n++) {
            if (BACKWARD ? k < n : k > n) continue;
            Fragment b =
                BACKWARD == OF_T ? load_b_transposed(mixing, SIDE * n, SIDE * k) : load_b(mixing, SIDE * n, SIDE * k);
            if (n == k) {
                b = masked(b, [](unsigned to, unsigned from) { return to == from ? !OF_T : (from > to) == BACKWARD; });
                if (OF_T) b = with_unit_diagonal<T>(b);
            }
            multiply_add<T>(sums[n], x[k], b);
        }
    }
}

/* Rounds x into `rounded`, and replaces it by T times that. T's diagonal of ones must see the same rounding as the
 * rest of T, which cancels it. */
template <typename T, bool BACKWARD>
__device__ __forceinline__ void solve(Sums (&x)[BLOCKS], Fragment (&rounded)[BLOCKS], Tile<T, CHUNK> mixing) {
#pragma unroll
    for (int i = 0; i < BLOCKS; i++) {
        rounded[i] = to_fragment<T>(x[i]);
        x[i] = {};
    }
    mix<T, BACKWARD, true>(x, rounded, mixing);
}

/* state += x rows, for one block of tokens. */
template <typename T, int KEYS>
__device__ __forceinline__ void write_tokens(State<KEYS> &state, const Sums &x, Tile<T, KEYS> rows, int block) {
    const Fragment rounded = to_fragment<T>(x);
#pragma unroll
    for (int j = 0; j < KEYS / SIDE; j++) {
        multiply_add<T>(state.blocks[j], rounded, load_b_transposed(rows, SIDE * j, SIDE * block));
    }
}

template <typename T, int KEYS, int FORM>
__device__ __forceinline__ void forward_chunk(const Chunked &scan, Stage<T, KEYS, FORM> &stage, const WalkPlace &place,
                                              const Chunk &chunk, State<KEYS> &state, uint32_t *saved) {
    const Scan &op = scan.op;
    Sums r[BLOCKS] = {}, o[BLOCKS] = {};
#pragma unroll
    for (int j = 0; j < KEYS / SIDE; j++) {
        const Fragment s = to_fragment<T>(state.blocks[j]);
        save_block(saved, j, s);
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) {
            if (FORM != ADDITIVE) multiply_add<T>(r[i], s, load_b(stage.read_keys(), SIDE * i, SIDE * j));
            multiply_add<T>(o[i], s, load_b(stage.q.tile(), SIDE * i, SIDE * j));
        }
        state.blocks[j] = stage.scaling.decayed(state.blocks[j], j);
    }
    Fragment rounded[BLOCKS];
#pragma unroll
    for (int i = 0; i < BLOCKS; i++) {
        rounded[i] = load_a_transposed(stage.values.tile(), SIDE * warp_index(), SIDE * i);
        const Sums v = to_sums<T>(rounded[i]);
        r[i] = FORM == ADDITIVE ? v : v - stage.scaling.as_read(r[i], i);
        o[i] = stage.scaling.as_query(o[i], i) + place.skip * v;
    }
    if (FORM != ADDITIVE) solve<T, false>(r, rounded, stage.mixing.tile());
    if (FORM == ADDITIVE) __syncthreads(); /* after weigh_mixing */
    mix<T, false, false>(o, rounded, stage.mixing.tile());
#pragma unroll
    for (int i = 0; i < BLOCKS; i++) write_tokens(state, stage.scaling.as_written(r[i], i), stage.write_keys(), i);

    const auto store = [&](const Matrix &m) {
        store_columns(slice_rows<T>(op, m, chunk, place.head, place.slice), stage.values.tile(), rounded);
    };
    if (FORM != ADDITIVE && scan.residuals.data) {
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) rounded[i] = to_fragment<T>(r[i]);
        store(scan.residuals);
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) rounded[i] = low_part<T>(r[i]);
        store(scan.low_residuals);
    }
#pragma unroll
    for (int i = 0; i < BLOCKS; i++) rounded[i] = to_fragment<T>(o[i]);
    store(op.o);
}

template <typename T, int KEYS, int FORM>
__device__ __forceinline__ void backward_chunk(const Chunked &scan, Stage<T, KEYS, FORM> &stage, const WalkPlace &place,
                                               const Chunk &chunk, State<KEYS> &state, uint32_t *saved) {
    Sums dv[BLOCKS] = {};
#pragma unroll
    for (int j = 0; j < KEYS / SIDE; j++) {
        const Fragment s = to_fragment<T>(state.blocks[j]);
        save_block(saved, j, s);
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) multiply_add<T>(dv[i], s, load_b(stage.write_keys(), SIDE * i, SIDE * j));
        state.blocks[j] = stage.scaling.decayed(state.blocks[j], j);
    }
    Fragment d_o[BLOCKS], rounded[BLOCKS];
#pragma unroll
    for (int i = 0; i < BLOCKS; i++) {
        d_o[i] = load_a_transposed(stage.values.tile(), SIDE * warp_index(), SIDE * i);
        dv[i] = stage.scaling.as_written(dv[i], i);
    }
    if (FORM != ADDITIVE) solve<T, true>(dv, rounded, stage.mixing.tile());
    if (FORM == ADDITIVE) __syncthreads(); /* after weigh_mixing */
    mix<T, true, false>(dv, d_o, stage.mixing.tile());
#pragma unroll
    for (int i = 0; i < BLOCKS; i++)
        write_tokens(state, stage.scaling.as_query(to_sums<T>(d_o[i]), i), stage.q.tile(), i);
#pragma unroll
    for (int i = 0; i < BLOCKS; i++) {
        if (FORM != ADDITIVE) write_tokens(state, -1.0F * stage.scaling.as_read(dv[i], i), stage.read_keys(), i);
        /* The delta rule's gradients read dv back, so its skip is added after them. */
        rounded[i] = to_fragment<T>(FORM == ADDITIVE ? dv[i] + place.skip * to_sums<T>(d_o[i]) : dv[i]);
    }
    store_columns(slice_rows<T>(scan.op, scan.op.dv, chunk, place.head, place.slice), stage.values.tile(), rounded);
}

/* Brings a chunk into a Stage. */
template <typename T, int KEYS, int FORM>
struct Loader {
    PendingGate gate;
    float4 decays;

    __device__ __forceinline__ void fetch(const Chunked &scan, Stage<T, KEYS, FORM> &stage, const WalkPlace &place,
                                          const Chunk &chunk, const Matrix &values, bool has_past) {
        const Scan &op = scan.op;
        gate.fetch(scan, chunk, place.head);
        if (FORM == CHANNEL_DELTA) {
            decays = channel_decays(scan, chunk, place.head, threadIdx.x, has_past);
            load_chunk<THREADS>(stage.q.tile(), head_rows<T>(scan.queries, chunk, place.head, op.key_dim));
            load_chunk<THREADS>(stage.read_keys(), head_rows<T>(scan.read_keys, chunk, place.head, op.key_dim));
            load_chunk<THREADS>(stage.write_keys(), head_rows<T>(scan.write_keys, chunk, place.head, op.key_dim));
        } else {
            load_chunk<THREADS>(stage.q.tile(), head_rows<T>(op.q, chunk, place.key_head, op.key_dim));
            load_chunk<THREADS>(stage.read_keys(), head_rows<T>(op.k, chunk, place.key_head, op.key_dim));
        }
        load_chunk<THREADS>(stage.values.tile(), slice_rows<T>(op, values, chunk, place.head, place.slice));
        const int mixed_head = FORM == ADDITIVE ? place.key_head : place.head;
        load_chunk<THREADS>(stage.mixing.tile(), head_rows<T>(scan.mixing, chunk, mixed_head, CHUNK));
        cp_async_commit();
    }

    /* The stage is whole after this and a barrier. */
    __device__ __forceinline__ void arrive(const Scan &op, Stage<T, KEYS, FORM> &stage) const {
        gate.publish(stage.scaling.factors, op.scale);
        if (FORM == CHANNEL_DELTA && threadIdx.x < KEYS / 4) {
            reinterpret_cast<float4 *>(stage.scaling.decays)[threadIdx.x] = decays;
        }
        cp_async_wait<0>();
    }
};

/* `ahead` is 1 if there are two stages, and 0 if there is room for only one. */
template <typename T, int KEYS, int FORM, bool BACKWARD>
__device__ __forceinline__ void walk_document(const Chunked &scan, const WalkPlace &place, const Document &document,
                                              State<KEYS> &state, int ahead) {
    auto *stages = dynamic_shared<Stage<T, KEYS, FORM>>();
    const Scan &op = scan.op;
    const int count = chunk_count(document);
    Loader<T, KEYS, FORM> loader = {};
    for (int step = -ahead; step < count; step++) {
        Stage<T, KEYS, FORM> &stage = stages[step & ahead];
        if (ahead && step >= 0) loader.arrive(op, stage);
        __syncthreads();
        if (step + ahead < count) {
            loader.fetch(scan, stages[(step + ahead) & ahead], place, chunk_at<BACKWARD>(document, step + ahead),
                         BACKWARD ? op.d_o : op.v, document.past > 0);
        }
        if (!ahead) {
            loader.arrive(op, stage);
            __syncthreads();
        }
        if (step < 0) continue;

        const Chunk chunk = chunk_at<BACKWARD>(document, step);
        uint32_t *saved = step == 0 ? nullptr : saved_words<KEYS, BACKWARD>(scan, place, chunk);
        if (FORM == ADDITIVE) weigh_mixing(stage.mixing.tile(), stage.scaling.factors);
        if constexpr (BACKWARD) {
            backward_chunk(scan, stage, place, chunk, state, saved);
        } else {
            forward_chunk(scan, stage, place, chunk, state, saved);
        }
    }
}

/* Grid: (value heads * slices, documents). */
template <typename T, int KEYS, int FORM, bool BACKWARD>
__global__ void __launch_bounds__(THREADS, 2) walk(const Chunked scan, int ahead) {
    const Scan &op = scan.op;
    const WalkPlace place = place_of_block(scan);
    for (int d = blockIdx.y; d < op.borders.counts->documents; d += gridDim.y) {
        const Document document = op.borders.documents[d];
        State<KEYS> state = {};
        state.read(op, place, first_state(op, document, place.head, BACKWARD));
        walk_document<T, KEYS, FORM, BACKWARD>(scan, place, document, state, ahead);
        state.write(op, place, last_state(op, document, place.head, BACKWARD));
    }
}

} // namespace

void walk_chunks(Launch *launch, const Chunked &scan, bool backward) {
    const Scan &op = scan.op;
    const dim3 grid = walk_grid(launch, op, OFFERED_BLOCKS);
    dispatch_form(op, [&](auto element, auto keys, auto form) {
        using T = decltype(element);
        constexpr int KEYS = decltype(keys)::value, FORM = decltype(form)::value;
        constexpr size_t BYTES = sizeof(Stage<T, KEYS, FORM>);
        static_assert(BYTES <= shared_bytes_needed(KEYS, FORM));
        const int ahead = 2 * BYTES <= cuda_device(launch)->shared_limit ? 1 : 0;
        launch_kernel(launch, backward ? walk<T, KEYS, FORM, true> : walk<T, KEYS, FORM, false>, grid, THREADS,
                      (1 + ahead) * BYTES, scan, ahead);
    });
}
