/* The scan for any type and head size, token by token in fp32.
 * With q and k normalised, q scaled, a = exp(log_decay), and the terms in brackets only under the delta rule:
 *     S' = diag(a) S        r = v - [S'^T k]        o = S'^T q + (q . k) beta r        S = S' + beta k r^T
 * and from the last token to the first, with G the gradient that later tokens leave for S:
 *     dv = beta (G^T k + (q . k) d_o)               G <- diag(a) (G + q d_o^T - [k dv^T])
 * Columns of the state are independent in these walks, so a block takes one document, one head and 32 columns. The
 * walks save r, dv and the states between chunks. Given those, rows of the state are independent too, and so are
 * chunks: a warp takes one chunk of one key head, a row to a lane, and walks it again for the other gradients.
 * The latency of a token's loads and barriers limits the speed. */
#include "kernels/cuda/scan.cuh"

namespace {

constexpr int WALK_WARPS = 8, WALK_THREADS = WALK_WARPS * WARP;
constexpr size_t MOST_SHARED_BYTES = 40 << 10; /* a larger workspace goes to global memory */

struct Saved {
    float *residuals; /* r, or in the backward walk dv: [tokens, value_heads, value_dim] */
    float *states;    /* S or G: [border places, value_heads, key_dim, value_dim] */
};

int64_t residual_count(const Scan &op) {
    return op.borders.tokens * op.value_heads * op.value_dim;
}

int64_t state_count(const Scan &op) {
    return border_places(op) * op.value_heads * op.key_dim * op.value_dim;
}

Saved take_saved(const Scan &op, KeptParts &parts) {
    return {parts.take<float>(residual_count(op)), parts.take<float>(state_count(op))};
}

__device__ float *saved_residual(const Scan &op, const Saved &saved, int64_t token, int head) {
    return saved.residuals + (token * op.value_heads + head) * op.value_dim;
}

__device__ float *saved_state(const Scan &op, const Saved &saved, int token, int head) {
    return saved.states + ((int64_t)border_place(token) * op.value_heads + head) * op.key_dim * op.value_dim;
}

__device__ float decay_of(const Scan &op, int64_t token, int head, int channel) {
    return expf(
        *element_at<float>(op.log_decay, token, scan_has_channel_gate(&op) ? head * op.key_dim + channel : head));
}

/* A block's 32 columns of the state, and the current token's q, k and a. Warp w owns rows w, w + 8, ... */
struct Workspace {
    float *state, *q, *k, *decay;

    static __host__ __device__ int64_t floats(const Scan &op) {
        return (int64_t)op.key_dim * (WARP + 3);
    }
    __device__ Workspace(const Scan &op, float *memory)
        : state(memory), q(state + op.key_dim * WARP), k(q + op.key_dim), decay(k + op.key_dim) {}
};

__device__ void read_state(const Scan &op, const Workspace &space, const float *source, int column) {
    const bool present = source && column < op.value_dim;
#pragma unroll 8
    for (int c = threadIdx.x / WARP; c < op.key_dim; c += WALK_WARPS) {
        space.state[c * WARP + threadIdx.x % WARP] = present ? source[(int64_t)c * op.value_dim + column] : 0.0F;
    }
}

__device__ void write_state(const Scan &op, const Workspace &space, float *destination, int column) {
    if (!destination || column >= op.value_dim) return;
    for (int c = threadIdx.x / WARP; c < op.key_dim; c += WALK_WARPS) {
        destination[(int64_t)c * op.value_dim + column] = space.state[c * WARP + threadIdx.x % WARP];
    }
}

/* Sums over the rows, with the raw q and k. `s` is this lane's column of the state. */
struct Dots {
    float sq, sk, qk, qq, kk;
};

__device__ Dots sum_rows(const Scan &op, const Workspace &space, bool decayed) {
    __shared__ Dots of_thread[WALK_THREADS];
    const int lane = threadIdx.x % WARP;
    Dots own = {}, sum = {};
    for (int c = threadIdx.x / WARP; c < op.key_dim; c += WALK_WARPS) {
        const float q = space.q[c], k = space.k[c];
        const float s = space.state[c * WARP + lane] * (decayed ? space.decay[c] : 1.0F);
        own = {own.sq + s * q, own.sk + s * k, own.qk + q * k, own.qq + q * q, own.kk + k * k};
    }
    of_thread[threadIdx.x] = own;
    __syncthreads();
    for (int warp = 0; warp < WALK_WARPS; warp++) {
        const Dots d = of_thread[warp * WARP + lane];
        sum = {sum.sq + d.sq, sum.sk + d.sk, sum.qk + d.qk, sum.qq + d.qq, sum.kk + d.kk};
    }
    return sum;
}

template <typename T>
__device__ void walk_token(const Scan &op, const Saved &saved, const Workspace &space, int token, int head, int column,
                           bool backward) {
    const int key_column = head / heads_per_key(op) * op.key_dim, value_column = head * op.value_dim + column;
    const bool inside = column < op.value_dim, delta = op.rule == SCAN_DELTA;
    const float input = inside ? to_float(*element_at<T>(backward ? op.d_o : op.v, token, value_column)) : 0.0F;
    const float beta = *element_at<float>(op.beta, token, head);
    __syncthreads(); /* the previous token's readers */
    for (int c = threadIdx.x; c < op.key_dim; c += WALK_THREADS) {
        space.q[c] = to_float(*element_at<T>(op.q, token, key_column + c));
        space.k[c] = to_float(*element_at<T>(op.k, token, key_column + c));
        space.decay[c] = decay_of(op, token, head, c);
    }
    __syncthreads();
    const Dots dots = sum_rows(op, space, !backward);
    const float q_factor = op.scale * inverse_norm(op, dots.qq), k_factor = inverse_norm(op, dots.kk);

    float residual, output;
    if (backward) {
        output = residual = beta * k_factor * (dots.sk + dots.qk * q_factor * input);
    } else {
        residual = delta ? input - k_factor * dots.sk : input;
        output = q_factor * (dots.sq + dots.qk * k_factor * beta * residual) + (op.skip ? op.skip[head] * input : 0.0F);
    }
    if (inside && threadIdx.x < WARP) {
        *element_at<T>(backward ? op.dv : op.o, token, value_column) = from_float<T>(output);
        if (saved.residuals) saved_residual(op, saved, token, head)[column] = residual;
    }
    const float along_k = k_factor * residual * (backward ? (delta ? -1.0F : 0.0F) : beta);
    for (int c = threadIdx.x / WARP; c < op.key_dim; c += WALK_WARPS) {
        float &s = space.state[c * WARP + threadIdx.x % WARP];
        s = backward ? space.decay[c] * (s + space.q[c] * q_factor * input + space.k[c] * along_k)
                     : space.decay[c] * s + space.k[c] * along_k;
    }
}

/* Grid: (heads * groups of 32 columns, documents). `spaces` is NULL if the workspaces are in shared memory. */
template <typename T>
__global__ void __launch_bounds__(WALK_THREADS)
    walk_tokens(const Scan op, const Saved saved, float *spaces, bool backward) {
    const int64_t block = (int64_t)blockIdx.y * gridDim.x + blockIdx.x;
    const Workspace space(op, spaces ? spaces + block * Workspace::floats(op) : dynamic_shared<float>());
    const int groups = gridDim.x / op.value_heads, head = blockIdx.x / groups;
    const int column = blockIdx.x % groups * WARP + threadIdx.x % WARP;

    for (int d = blockIdx.y; d < op.borders.counts->documents; d += gridDim.y) {
        const Document document = op.borders.documents[d];
        read_state(op, space, first_state(op, document, head, backward), column);
        for (int step = 0; step < document.length; step++) {
            const int border = backward ? document.length - step : step; /* tokens before the state */
            if (saved.states && step > 0 && border % CHUNK_TOKENS == 0) {
                write_state(op, space, saved_state(op, saved, document.start + border, head), column);
            }
            walk_token<T>(op, saved, space, document.start + border - (backward ? 1 : 0), head, column, backward);
        }
        write_state(op, space, last_state(op, document, head, backward), column);
    }
}

void launch_walk(Launch *launch, const Scan &op, const Saved &saved, bool backward) {
    const size_t bytes = (size_t)Workspace::floats(op) * sizeof(float);
    const bool in_shared = bytes <= MOST_SHARED_BYTES;
    const int64_t across = op.value_heads * ceil_div(op.value_dim, WARP);
    const int64_t blocks = (int64_t)cuda_device(launch)->multiprocessors * (in_shared ? 64 : 4);
    const dim3 grid((unsigned)across, (unsigned)min_i64(op.borders.tokens, ceil_div(blocks, across)));
    float *spaces = in_shared ? nullptr : scratch_array<float>(launch, Workspace::floats(op) * grid.x * grid.y);
    dispatch_dtype(op.v.dtype, [&](auto element) {
        launch_kernel(launch, walk_tokens<decltype(element)>, grid, WALK_THREADS, in_shared ? bytes : 0, op, saved,
                      spaces, backward);
    });
}

constexpr int SPAN = 16; /* columns of its row that a lane holds at a time */

/* One channel of one head over a chunk, with q and k normalised. The gradients leave out each token's reading of its
 * own write, which no decay touches: it would cancel out of d_log_decay, and leave only its rounding. */
struct Row {
    float q[CHUNK_TOKENS], k[CHUNK_TOKENS], decay[CHUNK_TOKENS], beta[CHUNK_TOKENS];
    float dq[CHUNK_TOKENS], d_read[CHUNK_TOKENS], d_write[CHUNK_TOKENS]; /* of q, k as it reads, and beta k */
    float own[CHUNK_TOKENS];                                             /* d_o . r */
    float across;                                                        /* the last S . G */
};

/* Adds the share of the columns from `first` on. `entering` and `leaving` are the row's S and G, or NULL. */
template <typename T>
__device__ void walk_span(const Scan &op, const Saved &forward, const Saved &backward, const Chunk &chunk, int head,
                          int first, const float *entering, const float *leaving, Row &row) {
    const int count = min(SPAN, op.value_dim - first);
    const float reads = op.rule == SCAN_DELTA ? 1.0F : 0.0F;
    float s[SPAN];
#pragma unroll
    for (int j = 0; j < SPAN; j++) s[j] = entering && j < count ? entering[first + j] : 0.0F;
    for (int step = 0; step < 2 * chunk.length; step++) {
        const bool returning = step >= chunk.length;
        const int t = returning ? 2 * chunk.length - 1 - step : step;
        const T *d_o = element_at<T>(op.d_o, chunk.start + t, head * op.value_dim + first);
        const float *r = saved_residual(op, forward, chunk.start + t, head) + first;
        const float *dv = saved_residual(op, backward, chunk.start + t, head) + first;
        const float q = row.q[t], k = row.k[t], decay = row.decay[t], written = row.beta[t] * k;
        float dq = 0, d_read = 0, d_write = 0, own = 0;
#pragma unroll
        for (int j = 0; j < SPAN; j++) {
            if (j >= count) continue;
            if (step == chunk.length) {
                const float g = leaving ? leaving[first + j] : 0.0F;
                row.across += s[j] * g;
                s[j] = g;
            }
            if (returning) {
                d_write += s[j] * r[j];
                s[j] = decay * (s[j] + q * to_float(d_o[j]) - reads * k * dv[j]);
            } else {
                s[j] *= decay;
                dq += s[j] * to_float(d_o[j]);
                d_read -= reads * s[j] * dv[j];
                own += r[j] * to_float(d_o[j]);
                s[j] += written * r[j];
            }
        }
        row.dq[t] += dq;
        row.d_read[t] += d_read;
        row.d_write[t] += d_write;
        row.own[t] += own;
    }
}

/* What q and k of a chunk's tokens are multiplied by, and the sums over value heads of the products' gradients. */
struct KeyHead {
    float *q_factor, *k_factor; /* [CHUNK_TOKENS] */
    float *dq, *dk;             /* [CHUNK_TOKENS, key_dim] */
};

template <typename T>
__device__ void load_row(const Scan &op, const KeyHead &key, const Chunk &chunk, int head, int channel, Row &row) {
    const int column = head / heads_per_key(op) * op.key_dim + channel;
    row.across = 0;
    for (int t = 0; t < chunk.length; t++) {
        row.q[t] = op.scale * key.q_factor[t] * to_float(*element_at<T>(op.q, chunk.start + t, column));
        row.k[t] = key.k_factor[t] * to_float(*element_at<T>(op.k, chunk.start + t, column));
        row.decay[t] = decay_of(op, chunk.start + t, head, channel);
        row.beta[t] = *element_at<float>(op.beta, chunk.start + t, head);
        row.dq[t] = row.d_read[t] = row.d_write[t] = row.own[t] = 0;
    }
}

/* The first lane adds the warp's sum to `*total`, or with the `first` channels, starts it. */
__device__ void add_channels(float *total, float x, bool first) {
    x = warp_sum(x);
    if (threadIdx.x == 0) *total = first ? x : *total + x;
}

__device__ void store_row(const Scan &op, const KeyHead &key, const Chunk &chunk, int head, int channel,
                          const Row &row) {
    const bool inside = channel < op.key_dim, first_head = head % heads_per_key(op) == 0;
    float d_log_decay = row.across;
    for (int t = chunk.length - 1; t >= 0; t--) {
        const int token = chunk.start + t;
        const float written = row.beta[t] * row.k[t], d_write = row.d_write[t] + row.own[t] * row.q[t];
        d_log_decay += row.q[t] * row.dq[t] + row.k[t] * row.d_read[t] - written * row.d_write[t];
        add_channels(element_at<float>(op.d_beta, token, head), inside ? row.k[t] * d_write : 0.0F, channel < WARP);
        if (!scan_has_channel_gate(&op)) {
            add_channels(element_at<float>(op.d_log_decay, token, head), inside ? d_log_decay : 0.0F, channel < WARP);
        } else if (inside) {
            *element_at<float>(op.d_log_decay, token, head * op.key_dim + channel) = d_log_decay;
        }
        if (!inside) continue;
        const int64_t i = (int64_t)t * op.key_dim + channel;
        key.dq[i] = (first_head ? 0.0F : key.dq[i]) + op.scale * (row.dq[t] + row.own[t] * written);
        key.dk[i] = (first_head ? 0.0F : key.dk[i]) + row.d_read[t] + row.beta[t] * d_write;
    }
}

template <typename T>
__device__ void head_gradients(const Scan &op, const Saved &forward, const Saved &backward, const KeyHead &key,
                               const Chunk &chunk, int head) {
    const Document document = op.borders.documents[chunk.document];
    const bool last = chunk.offset + chunk.length == document.length;
    const float *entering =
        chunk.offset > 0 ? saved_state(op, forward, chunk.start, head) : first_state(op, document, head, false);
    const float *leaving =
        last ? first_state(op, document, head, true) : saved_state(op, backward, chunk.start + CHUNK_TOKENS, head);
    for (int first_channel = 0; first_channel < op.key_dim; first_channel += WARP) {
        const int channel = min(first_channel + (int)threadIdx.x, op.key_dim - 1);
        const int64_t offset = (int64_t)channel * op.value_dim;
        Row row;
        load_row<T>(op, key, chunk, head, channel, row);
        for (int first = 0; first < op.value_dim; first += SPAN) {
            walk_span<T>(op, forward, backward, chunk, head, first, entering ? entering + offset : nullptr,
                         leaving ? leaving + offset : nullptr, row);
        }
        store_row(op, key, chunk, head, first_channel + threadIdx.x, row);
    }
}

template <typename T>
__device__ float norm_factor(const Scan &op, const T *x) {
    float squares = 0;
    for (int c = threadIdx.x; c < op.key_dim; c += WARP) squares += to_float(x[c]) * to_float(x[c]);
    return inverse_norm(op, warp_sum(squares));
}

/* From the gradient of factor * x to that of x. */
template <typename T>
__device__ void undo_norm(const Scan &op, const T *x, float factor, const float *gradient, T *dx) {
    float along = 0;
    for (int c = threadIdx.x; c < op.key_dim; c += WARP) along += to_float(x[c]) * gradient[c];
    along = op.normalise_qk ? warp_sum(along) * factor * factor : 0.0F;
    for (int c = threadIdx.x; c < op.key_dim; c += WARP) {
        dx[c] = from_float<T>(factor * (gradient[c] - along * to_float(x[c])));
    }
}

/* Grid: (key heads, chunks), of one warp. `sums` has a KeyHead's dq and dk for each block. */
template <typename T>
__global__ void __launch_bounds__(WARP)
    row_gradients(const Scan op, const Saved forward, const Saved backward, float *sums) {
    __shared__ float q_factor[CHUNK_TOKENS], k_factor[CHUNK_TOKENS];
    const int64_t size = (int64_t)CHUNK_TOKENS * op.key_dim, block = (int64_t)blockIdx.y * gridDim.x + blockIdx.x;
    const KeyHead key = {q_factor, k_factor, sums + 2 * block * size, sums + (2 * block + 1) * size};
    const int column = blockIdx.x * op.key_dim;
    for (int i = blockIdx.y; i < op.borders.counts->chunks; i += gridDim.y) {
        const Chunk chunk = op.borders.chunks[i];
        for (int t = 0; t < chunk.length; t++) {
            const float of_q = norm_factor(op, element_at<T>(op.q, chunk.start + t, column));
            const float of_k = norm_factor(op, element_at<T>(op.k, chunk.start + t, column));
            if (threadIdx.x == 0) q_factor[t] = of_q;
            if (threadIdx.x == 0) k_factor[t] = of_k;
        }
        __syncthreads();
        for (int member = 0; member < heads_per_key(op); member++) {
            head_gradients<T>(op, forward, backward, key, chunk, blockIdx.x * heads_per_key(op) + member);
        }
        for (int t = 0; t < chunk.length; t++) {
            const int token = chunk.start + t;
            undo_norm(op, element_at<T>(op.q, token, column), q_factor[t], key.dq + (int64_t)t * op.key_dim,
                      element_at<T>(op.dq, token, column));
            undo_norm(op, element_at<T>(op.k, token, column), k_factor[t], key.dk + (int64_t)t * op.key_dim,
                      element_at<T>(op.dk, token, column));
        }
        __syncthreads();
    }
}

} // namespace

size_t general_scan_kept_bytes(const Scan &op) {
    KeptParts parts = {nullptr};
    take_saved(op, parts);
    return parts.bytes;
}

void general_scan(Launch *launch, const Scan &op) {
    KeptParts parts = {op.kept};
    launch_walk(launch, op, take_saved(op, parts), false);
}

void general_scan_backward(Launch *launch, const Scan &op) {
    KeptParts parts = {op.kept};
    const Saved forward = take_saved(op, parts);
    const Saved backward = {scratch_array<float>(launch, residual_count(op)),
                            scratch_array<float>(launch, state_count(op))};
    launch_walk(launch, op, backward, true);

    const int64_t rows = ceil_div((int64_t)cuda_device(launch)->multiprocessors * 16, op.key_heads);
    const dim3 grid(op.key_heads, (unsigned)min_i64(rows, 2 * border_places(op)));
    float *sums = scratch_array<float>(launch, (int64_t)2 * CHUNK_TOKENS * op.key_dim * grid.x * grid.y);
    dispatch_dtype(op.v.dtype, [&](auto element) {
        launch_kernel(launch, row_gradients<decltype(element)>, grid, WARP, 0, op, forward, backward, sums);
    });
    add_skip_gradients(launch, op);
}
