/* Attention in fp32 arithmetic, for any element type and head size. attention_forms.cuh has the mathematics.
 *
 * A block owns 64 rows and walks over the other side 64 places at a time. Every product goes through two 64 x 64
 * panels of shared memory, and each thread holds 4 x 4 of its result. Memory does not grow with the head size: the
 * walk is repeated for each 128 columns of the output. Shared memory's bandwidth limits the speed. */
#include "kernels/cuda/attention_forms.cuh"

namespace {

constexpr int SIDE = 64, OWN = 4, LANES = SIDE / OWN, THREADS = LANES * LANES;
constexpr int OUTPUT_PANELS = 2, OUTPUT_COLUMNS = OUTPUT_PANELS * SIDE;
constexpr int BLOCKS = 2; /* a multiprocessor */

using Panel = float[SIDE][SIDE + OWN]; /* [summed index][index of the result], padded against bank conflicts */
using Square = float[OWN][OWN];

struct alignas(16) Workspace {
    Panel left, right;
    Job job;
};

__device__ int own_row(int i) {
    return (int)threadIdx.x / LANES * OWN + i;
}

__device__ int own_column(int j) {
    return (int)threadIdx.x % LANES * OWN + j;
}

/* Calls visit(i, j) for each value of a Square. */
template <typename Visit>
__device__ __forceinline__ void for_square(Visit visit) {
#pragma unroll
    for (int index = 0; index < OWN * OWN; index++) visit(index / OWN, index % OWN);
}

/* A warp reads 8 columns of 4 rows, which suits both memories whether or not the panel is their transpose. */
template <typename T>
__device__ void fill_panel(Panel &panel, const Region<T> &source, bool transposed) {
#pragma unroll 4
    for (int i = (int)threadIdx.x; i < SIDE * SIDE; i += THREADS) {
        const int row = i / 8 % SIDE, column = i / (8 * SIDE) * 8 + i % 8;
        const Region<T> rest = source.from(row, column);
        const float value = rest.rows > 0 && rest.columns > 0 ? to_float(*rest.data) : 0.0F;
        (transposed ? panel[column][row] : panel[row][column]) = value;
    }
}

/* c += left^T right, between the barriers after the panels' writers and before their next ones. */
__device__ __forceinline__ void multiply_panels(Square &c, const Workspace &w, int depth) {
    __syncthreads();
#pragma unroll 4
    for (int k = 0; k < depth; k++) {
        const float4 left = *reinterpret_cast<const float4 *>(&w.left[k][own_row(0)]);
        const float4 right = *reinterpret_cast<const float4 *>(&w.right[k][own_column(0)]);
        const float a[OWN] = {left.x, left.y, left.z, left.w}, b[OWN] = {right.x, right.y, right.z, right.w};
        for_square([&](int i, int j) { c[i][j] += a[i] * b[j]; });
    }
    __syncthreads();
}

/* c = owned walked^T */
template <typename T>
__device__ __forceinline__ void dot_rows(Square &c, Workspace &w, const Region<T> &owned, const Region<T> &walked) {
    for_square([&](int i, int j) { c[i][j] = 0; });
    for (int first = 0; first < owned.columns; first += SIDE) {
        fill_panel(w.left, owned.from(0, first), true);
        fill_panel(w.right, walked.from(0, first), true);
        multiply_panels(c, w, min(SIDE, owned.columns - first));
    }
}

/* output += weights walked */
template <typename T>
__device__ __forceinline__ void weigh_rows(Square (&output)[OUTPUT_PANELS], Workspace &w, const Square &weights,
                                           const Region<T> &walked) {
    if (walked.columns <= 0) return;
    for_square([&](int i, int j) { w.left[own_column(j)][own_row(i)] = weights[i][j]; });
#pragma unroll
    for (int panel = 0; panel < OUTPUT_PANELS; panel++) {
        if (panel * SIDE >= walked.columns) break;
        fill_panel(w.right, walked.from(0, panel * SIDE), false);
        multiply_panels(output[panel], w, min(SIDE, walked.rows));
    }
}

template <typename T>
__device__ __forceinline__ void store_output(const Region<T> &destination, const Square (&output)[OUTPUT_PANELS]) {
#pragma unroll
    for (int panel = 0; panel < OUTPUT_PANELS; panel++) {
        for_square([&](int i, int j) {
            const Region<T> rest = destination.from(own_row(i), panel * SIDE + own_column(j));
            if (rest.rows > 0 && rest.columns > 0) *rest.data = from_float<T>(output[panel][i][j]);
        });
    }
}

__device__ __attribute__((noinline)) float drawn_factor(DropoutSite site, int64_t token, int head, int key_place) {
    return random_keep(dropout_row_key(&site, token, head), key_place, site.rate) ? 1.0F / (1.0F - site.rate) : 0.0F;
}

__device__ __forceinline__ float dropout_factor(const Attention &op, int64_t token, int head, int key_place) {
    return op.dropout.rate > 0 ? drawn_factor(op.dropout, token, head, key_place) : 1.0F;
}

/* Turns the products q . k at `place` into weights, and brings the rows' softmax and output up to date. */
__device__ __forceinline__ void advance_softmax(const Attention &op, const Job &job, int place, Square &p,
                                                RowSoftmax (&softmax)[OWN], Square (&o)[OUTPUT_PANELS]) {
    float shrink[OWN];
    for_square([&](int i, int j) {
        p[i][j] = sees(job, own_row(i), place + own_column(j)) ? p[i][j] * op.scale : -INFINITY;
        softmax[i].largest = fmaxf(softmax[i].largest, p[i][j]);
    });
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        softmax[i].largest = warp_max(softmax[i].largest, LANES);
        shrink[i] = expf(softmax[i].reference - softmax[i].largest);
        softmax[i].reference = softmax[i].largest;
        softmax[i].sum *= shrink[i];
    }
    for_square([&](int i, int j) {
        p[i][j] = expf(p[i][j] - softmax[i].reference);
        softmax[i].sum += p[i][j];
        p[i][j] *= dropout_factor(op, job.token + own_row(i), job.head, place + own_column(j));
        for (Square &panel : o) panel[i][j] *= shrink[i];
    });
}

template <typename T>
__global__ void __launch_bounds__(THREADS, BLOCKS) forward_kernel(Attention op, Schedule schedule, DecodedParts parts) {
    __shared__ Workspace w;
    const Job &job = w.job;
    while (next_job(w.job, op, schedule, SIDE)) {
        for (int column = 0; column < op.value_dim; column += OUTPUT_COLUMNS) {
            Square o[OUTPUT_PANELS] = {}, p;
            RowSoftmax softmax[OWN];
            for (RowSoftmax &row : softmax) row = {LOWEST_REFERENCE, 0, LOWEST_REFERENCE};
            for (int place = job.begin; place < job.end; place += SIDE) {
                dot_rows(p, w, forward_queries<T>(op, job), walked_rows<T>(job, op.k, job.kv_head, op.key_dim, place));
                advance_softmax(op, job, place, p, softmax, o);
                weigh_rows(o, w, p, walked_rows<T>(job, op.v, job.kv_head, op.value_dim, place).from(0, column));
            }
            float factors[OWN];
#pragma unroll
            for (int i = 0; i < OWN; i++) {
                softmax[i].sum = warp_sum(softmax[i].sum, LANES);
                factors[i] = finish_row(op, parts, job, own_row(i), softmax[i], column + own_column(0) == 0);
            }
            for (Square &panel : o) for_square([&](int i, int j) { panel[i][j] *= factors[i]; });
            if (job.part >= 0) {
                store_output(part_outputs(op, parts, job).from(0, column), o);
            } else {
                store_output(owned_rows<T>(job, op.o, job.head, op.value_dim).from(0, column), o);
            }
        }
    }
}

/* Turns the products q . k in `p` into weights after dropout, and d_o . v in `ds` into the former's gradients. */
__device__ __forceinline__ void differentiate(const Attention &op, const float *deltas, const Job &job, bool owns_keys,
                                              int head, int place, Square &p, Square &ds) {
    for_square([&](int i, int j) {
        const int row = own_row(i), walked = place + own_column(j);
        if (row >= job.rows || !sees(job, row, walked)) {
            p[i][j] = ds[i][j] = 0;
            return;
        }
        const int64_t token = owns_keys ? job.origin + walked : job.token + row;
        const int64_t statistic = head * op.borders.tokens + token;
        const float factor = dropout_factor(op, token, head, owns_keys ? job.place + row : walked);
        const float weight = expf(p[i][j] * op.scale - op.log_sum[statistic]);
        p[i][j] = weight * factor;
        ds[i][j] = op.scale * weight * (ds[i][j] * factor - deltas[statistic]);
    });
}

template <typename T>
__global__ void __launch_bounds__(THREADS, BLOCKS)
    query_gradients_kernel(Attention op, Schedule schedule, const float *deltas) {
    __shared__ Workspace w;
    const Job &job = w.job;
    while (next_job(w.job, op, schedule, SIDE)) {
        for (int column = 0; column < op.key_dim; column += OUTPUT_COLUMNS) {
            Square dq[OUTPUT_PANELS] = {}, p, ds;
            for (int place = job.begin; place < job.end; place += SIDE) {
                const Region<T> k = walked_rows<T>(job, op.k, job.kv_head, op.key_dim, place);
                const Region<T> v = walked_rows<T>(job, op.v, job.kv_head, op.value_dim, place);
                dot_rows(p, w, owned_rows<T>(job, op.q, job.head, op.key_dim), k);
                dot_rows(ds, w, owned_rows<T>(job, op.d_o, job.head, op.value_dim), v);
                differentiate(op, deltas, job, false, job.head, place, p, ds);
                weigh_rows(dq, w, ds, k.from(0, column));
            }
            store_output(owned_rows<T>(job, op.dq, job.head, op.key_dim).from(0, column), dq);
        }
    }
}

template <typename T>
__global__ void __launch_bounds__(THREADS) key_gradients_kernel(Attention op, Schedule schedule, const float *deltas) {
    __shared__ Workspace w;
    const Job &job = w.job;
    const int run = op.heads / schedule.heads;
    while (next_job(w.job, op, schedule, SIDE)) {
        for (int column = 0; column < max(op.key_dim, op.value_dim); column += OUTPUT_COLUMNS) {
            Square dk[OUTPUT_PANELS] = {}, dv[OUTPUT_PANELS] = {}, p, ds;
            for (int head = job.head * run; head < (job.head + 1) * run; head++) {
                for (int place = job.begin; place < job.end; place += SIDE) {
                    const Region<T> q = walked_rows<T>(job, op.q, head, op.key_dim, place);
                    const Region<T> d_o = walked_rows<T>(job, op.d_o, head, op.value_dim, place);
                    dot_rows(p, w, owned_rows<T>(job, op.k, job.kv_head, op.key_dim), q);
                    dot_rows(ds, w, owned_rows<T>(job, op.v, job.kv_head, op.value_dim), d_o);
                    differentiate(op, deltas, job, true, head, place, p, ds);
                    weigh_rows(dv, w, p, d_o.from(0, column));
                    weigh_rows(dk, w, ds, q.from(0, column));
                }
            }
            const auto store = [&](auto element) {
                using Stored = decltype(element);
                store_output(owned_rows<Stored>(job, op.dk, job.head, op.key_dim).from(0, column), dk);
                store_output(owned_rows<Stored>(job, op.dv, job.head, op.value_dim).from(0, column), dv);
            };
            op.dk.dtype == DTYPE_F32 ? store(float()) : store(T());
        }
    }
}

template <typename Kernel, typename Last>
void launch_jobs(Launch *launch, Kernel kernel, const Attention &op, Owner owner, const Last &last) {
    const Schedule schedule = schedule_jobs(launch, op, owner, SIDE);
    launch_kernel(launch, kernel, BLOCKS * cuda_device(launch)->multiprocessors, THREADS, 0, op, schedule, last);
}

} // namespace

void general_forward(Launch *launch, const Attention &op, Owner owner, const DecodedParts &parts) {
    dispatch_dtype(op.q.dtype,
                   [&](auto element) { launch_jobs(launch, forward_kernel<decltype(element)>, op, owner, parts); });
}

void general_query_gradients(Launch *launch, const Attention &op, const float *deltas) {
    dispatch_dtype(op.q.dtype, [&](auto element) {
        launch_jobs(launch, query_gradients_kernel<decltype(element)>, op, Owner::QUERIES, deltas);
    });
}

void general_key_gradients(Launch *launch, const Attention &op, const float *deltas) {
    dispatch_dtype(op.q.dtype, [&](auto element) {
        launch_jobs(launch, key_gradients_kernel<decltype(element)>, op, Owner::KEYS, deltas);
    });
}

int general_key_strip_height(const Launch *, const Attention &) {
    return SIDE;
}
