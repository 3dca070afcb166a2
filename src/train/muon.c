#include "train/muon.h"

#include "graph/buckets.h"

/* Experts are orthogonalised together, since one alone leaves a GPU idle; but no more than bound the scratch. */
enum { STACK_ELEMENTS = 1 << 25, STACK_MATRICES = 1024 };

static const Polynomial quintic[] = {{4.0848F, -6.8946F, 2.9270F},
                                     {3.9505F, -6.3029F, 2.6377F},
                                     {3.7418F, -5.5913F, 2.3037F},
                                     {2.8769F, -3.1427F, 1.2046F},
                                     {2.8366F, -3.0525F, 1.2012F}};
static const Polynomial simple[] = {{3.4445F, -4.7750F, 2.0315F}};

MuonConfig muon_configure(const Options *options, const Device *device) {
    const bool is_simple = options_is(options, "muon-coefficient-type", "simple");
    const bool narrow = !device->is_host && options_is(options, "muon-fp32-matmul-prec", "medium");
    MuonConfig config = {
        .momentum = options_number(options, "muon-momentum"),
        .nesterov = options_switch(options, "muon-nesterov"),
        .split_qkv = !options_switch(options, "muon-no-split-qkv"),
        .blockwise = options_is(options, "muon-tp-mode", "blockwise"),
        .polynomials = is_simple ? simple : quintic,
        .polynomial_count = is_simple ? COUNT(simple) : COUNT(quintic),
        .steps = options_int(options, "muon-num-ns-steps"),
        .dtype = narrow ? DTYPE_BF16 : DTYPE_F32,
        .extra_scale = options_number(options, "muon-extra-scale-factor"),
    };
    if (options_is(options, "muon-scale-mode", "unit_rms_norm")) config.scale_mode = SCALE_UNIT_RMS;
    if (options_is(options, "muon-scale-mode", "shape_scaling")) config.scale_mode = SCALE_BY_SHAPE;
    return config;
}

static double update_scale(const MuonConfig *config, double rows, double cols) {
    const double squares[] = {
        [SCALE_SPECTRAL] = fmax(rows, cols), [SCALE_UNIT_RMS] = rows / cols, [SCALE_BY_SHAPE] = fmax(1, rows / cols)};
    return config->extra_scale * sqrt(squares[config->scale_mode]);
}

/* One parameter's update, queued or measured. Its kernels run one after another, so they share their scratch. */
typedef struct Job {
    const MuonConfig *config;
    const Param *param;
    Update update;
    Launch launch;
    size_t peak_bytes;
} Job;

/* Gives back all scratch but the first `kept` bytes. */
static void release_scratch(Job *job, size_t kept) {
    if (job->launch.scratch_used > job->peak_bytes) job->peak_bytes = job->launch.scratch_used;
    job->launch.scratch_used = kept;
}

/* The first of `count` matrices. */
static Matrix take_matrices(Job *job, int64_t count, int64_t rows, int64_t cols) {
    const DType dtype = job->config->dtype;
    void *memory = scratch_take(&job->launch, (size_t)(count * rows * cols) * dtype_size(dtype));
    return matrix_dense(memory, rows, cols, dtype);
}

static void multiply(Job *job, int64_t count, Matmul product) {
    const size_t kept = job->launch.scratch_used;
    product.further = (int)count - 1;
    job->launch.device->kernels->matmul(&job->launch, &product);
    release_scratch(job, kept);
}

/* Returns where the results lie. A tall X takes the transposed formulas, whose A is the smaller. */
static Matrix orthogonalise(Job *job, int64_t count, Matrix x) {
    const MuonConfig *config = job->config;
    const bool tall = x.rows > x.cols;
    const int64_t side = min_i64(x.rows, x.cols);
    const Matrix gram = take_matrices(job, count, side, side), mix = take_matrices(job, count, side, side);
    Matrix spare = take_matrices(job, count, x.rows, x.cols);
    for (int64_t step = 0; step < config->steps; step++) {
        const Polynomial p = config->polynomials[step % config->polynomial_count];
        const Matrix next = spare;
        multiply(job, count, (Matmul){x, x, gram, .transpose_a = tall, .transpose_b = !tall});
        multiply(job, count, (Matmul){gram, gram, mix, .addend = gram, .product_factor = p.c, .addend_factor = p.b});
        multiply(
            job, count,
            (Matmul){tall ? x : mix, tall ? mix : x, next, .addend = x, .product_factor = 1, .addend_factor = p.a});
        spare = x;
        x = next;
    }
    return x;
}

/* The shares of some matrices, as one matrix of which the whole has every rank's side by side. A share of rows is one
 * long row of it. The whole's rows are then out of order, which orthogonalising does not mind. */
static Matrix as_blocks(const Job *job, void *data, int64_t count, int64_t rows, DType dtype) {
    const int64_t cols = job->param->share.shape[1];
    const bool by_rows = job->param->spec.shard == SHARD_ROWS;
    return matrix_dense(data, by_rows ? count : count * rows, by_rows ? rows * cols : cols, dtype);
}

static Matrix block_of_whole(void *whole, Matrix block, int rank, int ranks) {
    return matrix_columns(matrix_dense(whole, block.rows, ranks * block.cols, block.dtype), rank * block.cols,
                          block.cols);
}

static void copy_matrix(Job *job, Matrix to, Matrix from) {
    const size_t kept = job->launch.scratch_used;
    job->launch.device->kernels->combine(&job->launch, &(Combine){.a = from, .y = to, .scale = 1});
    release_scratch(job, kept);
}

static float *gather_whole(Job *job, Matrix block) {
    Group *ranks = job->param->cutters;
    const int64_t count = block.rows * block.cols;
    float *whole = scratch_take(&job->launch, (size_t)(ranks->size * count) * sizeof(float));
    const size_t kept = job->launch.scratch_used;
    float *blocks = scratch_take(&job->launch, (size_t)(ranks->size * count) * sizeof(float));
    if (!job->launch.measuring) all_gather(ranks, blocks, block.data, count, DTYPE_F32);
    for (int r = 0; r < ranks->size; r++) {
        block.data = blocks + r * count;
        copy_matrix(job, block_of_whole(whole, block, r, ranks->size), block);
    }
    release_scratch(job, kept);
    return whole;
}

static Matrix start_matrices(Job *job, Muon *op, int64_t rows, int64_t cols) {
    const Matrix x = take_matrices(job, op->matrices, rows, cols);
    op->x = x.data;
    op->matrix_elements = rows * cols;
    op->scale = (float)update_scale(job->config, (double)rows, (double)cols);
    const size_t kept = job->launch.scratch_used;
    job->launch.device->kernels->muon_start(&job->launch, op);
    release_scratch(job, kept);
    return x;
}

/* Every tensor rank orthogonalises the whole, from copies of its gradient and momentum, and keeps its own share. */
static void orthogonalise_whole(Job *job, Muon *op, int64_t rows, int64_t cols) {
    const Group *ranks = job->param->cutters;
    const bool by_rows = job->param->spec.shard == SHARD_ROWS;
    Muon whole = *op;
    whole.update.gradient = gather_whole(job, as_blocks(job, op->update.gradient, op->matrices, rows, DTYPE_F32));
    whole.m = gather_whole(job, as_blocks(job, op->m, op->matrices, rows, DTYPE_F32));
    const Matrix own = as_blocks(job, start_matrices(job, op, rows, cols).data, op->matrices, rows, op->x_dtype);
    const Matrix x =
        start_matrices(job, &whole, by_rows ? rows * ranks->size : rows, by_rows ? cols : cols * ranks->size);
    copy_matrix(job, own, block_of_whole(orthogonalise(job, op->matrices, x).data, own, ranks->rank, ranks->size));
    op->scale = whole.scale;
}

/* `count` matrices of `rows` rows each, from row `first_row` of those that the rank holds. */
static void update_matrices(Job *job, int64_t first_row, int64_t rows, int64_t count) {
    const MuonConfig *config = job->config;
    const int64_t cols = job->param->share.shape[1], first = first_row * cols;
    Muon op = {
        .update = job->update,
        .momentum = (float)config->momentum,
        .momentum_complement = (float)(1 - config->momentum),
        .nesterov = config->nesterov,
        .x_dtype = config->dtype,
        .matrices = count,
    };
    if (!job->launch.measuring) {
        WorkingCopy *working = &op.update.working;
        op.m = (float *)job->param->arrays[ARRAY_FIRST_MOMENT] + first;
        op.update.master += first;
        op.update.gradient += first;
        if (working->data) working->data = (char *)working->data + (size_t)first * dtype_size(working->dtype);
    }
    if (job->param->cutters->size > 1 && !config->blockwise) {
        orthogonalise_whole(job, &op, rows, cols);
    } else {
        op.x = orthogonalise(job, count, start_matrices(job, &op, rows, cols)).data;
    }
    job->launch.device->kernels->muon_finish(&job->launch, &op);
    release_scratch(job, 0);
}

static void update_param(Job *job) {
    const ParamSpec *spec = &job->param->share;
    const int64_t rows = spec->shape[0],
                  matrices = param_held(job->param, ARRAY_MASTER).count / (rows * spec->shape[1]);
    if (spec->muon == MUON_BY_SECTION || (spec->muon == MUON_AS_QKV && job->config->split_qkv)) {
        int64_t first = 0;
        for (int64_t i = 0; i < matrices * spec->rows.count; i++) {
            const int64_t size = spec->rows.items[i % spec->rows.count].size;
            if (size > 0) update_matrices(job, first, size, 1);
            first += size;
        }
        return;
    }
    const int64_t together = min_i64(STACK_MATRICES, ceil_div(STACK_ELEMENTS, rows * spec->shape[1]));
    for (int64_t done = 0; done < matrices; done += together) {
        update_matrices(job, done * rows, rows, min_i64(together, matrices - done));
    }
}

size_t muon_scratch_bytes(const MuonConfig *config, const ParamStore *params) {
    Job job = {config, .launch = {.device = params->device, .measuring = true, .scratch = MEASURING_ADDRESS}};
    for (int64_t i = 0; i < params->list.count; i++) {
        job.param = params->list.items[i];
        if (job.param->by_muon && !job.param->frozen) update_param(&job);
    }
    return job.peak_bytes;
}

void muon_queue(const MuonConfig *config, Device *device, const Param *param, const Update *update, char *scratch) {
    update_param(&(Job){config, param, *update, {.device = device, .scratch = scratch}});
}
