/* The scan's entries: the choice between its two forms, and the memory of the chunked one (scan_chunks.cuh). */
#include "base/log.h"
#include "kernels/cuda/scan_chunks.cuh"
#include "kernels/cuda/scan_step.cuh"

namespace {

/* On a GPU that lets a block have `shared_limit` bytes. */
bool on_tensor_cores(const Scan &op, size_t shared_limit) {
    return op.v.dtype != DTYPE_F32 && op.key_dim <= MOST_KEYS && op.key_dim % PACK == 0 && op.value_dim % PACK == 0 &&
           op.borders.longest > 1 && shared_bytes_needed(padded_keys(op), form_of(op)) <= shared_limit;
}

void warn_once_of_slow_heads(const Scan &op, size_t shared_limit) {
    static bool warned = false;
    if (warned || op.v.dtype == DTYPE_F32 || op.borders.longest == 1) return;
    warned = true;
    const bool takes_widest = shared_bytes_needed(MOST_KEYS, form_of(op)) <= shared_limit;
    log_warning("recurrent heads of %d key and %d value channels run token by token on the GPU, which is far slower. "
                "Tensor cores take multiples of %d, with up to %d key channels.",
                op.key_dim, op.value_dim, PACK, takes_widest ? MOST_KEYS : PANEL_KEYS);
}

bool has_hopper_walk(const Scan &op) {
    return op.key_dim == HOPPER_KEYS && op.value_dim % SLICE == 0;
}

bool has_hopper_gradients(const Scan &op) {
    return op.rule == SCAN_DELTA && op.key_dim == HOPPER_KEYS && op.value_dim == HOPPER_KEYS;
}

int64_t state_words(const Scan &op, bool paired) {
    const int64_t places = ceil_div(border_places(op), paired ? 2 : 1);
    return places * op.value_heads * slice_count(op) * (padded_keys(op) * SLICE / 2);
}

Matrix by_head(const Scan &op, void *data, int width) {
    return matrix_dense(data, op.borders.tokens, (int64_t)op.value_heads * width, op.v.dtype);
}

void lay_out_channel_operands(Chunked &scan, KeptParts &parts) {
    const Scan &op = scan.op;
    const int64_t width = (int64_t)op.value_heads * op.key_dim;
    for (Matrix *operand : {&scan.queries, &scan.read_keys, &scan.write_keys}) {
        *operand = by_head(op, parts.take<uint16_t>(op.borders.tokens * width), op.key_dim);
    }
    scan.decays = parts.take<float>(border_places(op) * width);
}

/* Lays out what the forward pass makes. Without `for_backward`, only what it needs itself. */
Chunked lay_out(const Scan &op, KeptParts &parts, bool for_backward, bool hopper) {
    const int64_t rows = op.borders.tokens * op.value_heads;
    Chunked scan = {op, heads_per_key(op), slice_count(op), (int)ceil_div(op.key_dim, PANEL_KEYS),
                    hopper && has_hopper_gradients(op) && !scan_has_channel_gate(&op)};
    scan.gates = parts.take<Gate>(rows);
    const int64_t width = (int64_t)(op.rule == SCAN_ADDITIVE ? op.key_heads : op.value_heads) * CHUNK;
    scan.mixing = matrix_dense(parts.take<uint16_t>(op.borders.tokens * width), op.borders.tokens, width, op.v.dtype);
    if (form_of(op) == CHANNEL_DELTA) lay_out_channel_operands(scan, parts);
    if (!for_backward) return scan;
    scan.states = parts.take<uint32_t>(state_words(op, scan.paired));
    if (scan.paired) return scan;
    scan.residuals = op.v;
    if (op.rule == SCAN_ADDITIVE) return scan;
    for (Matrix *part : {&scan.residuals, &scan.low_residuals}) {
        *part = by_head(op, parts.take<uint16_t>(rows * op.value_dim), op.value_dim);
    }
    return scan;
}

size_t laid_out_bytes(const Scan &op, bool for_backward, bool hopper) {
    KeptParts parts = {nullptr};
    lay_out(op, parts, for_backward, hopper);
    return parts.bytes;
}

/* The kernels want aligned rows. This gives `m` itself if it has them, and else as much scratch. */
Matrix aligned_room(Launch *launch, const Matrix &m) {
    if (rows_aligned(m) && (size_t)m.stride * dtype_size(m.dtype) <= UINT32_MAX) return m;
    return scratch_matrix(launch, m.rows, m.cols, m.dtype);
}

void copy_if_moved(Launch *launch, const Matrix &from, const Matrix &to) {
    const Combine copy = {from, {}, to, 1.0F};
    if (from.data != to.data || from.stride != to.stride) cuda_combine(launch, &copy);
}

Matrix aligned_copy(Launch *launch, const Matrix &m) {
    const Matrix room = aligned_room(launch, m);
    copy_if_moved(launch, m, room);
    return room;
}

Scan with_aligned_inputs(Launch *launch, Scan op) {
    for (Matrix *input : {&op.q, &op.k, &op.v}) *input = aligned_copy(launch, *input);
    if (scan_has_channel_gate(&op)) op.log_decay = aligned_copy(launch, op.log_decay);
    return op;
}

void walk(Launch *launch, const Chunked &scan, bool backward) {
#ifdef __NVCC__
    if (cuda_device(launch)->hopper && has_hopper_walk(scan.op)) return hopper_walk(launch, scan, backward);
#endif
    walk_chunks(launch, scan, backward);
}

void find_gradients(Launch *launch, Chunked scan) {
#ifdef __NVCC__
    if (cuda_device(launch)->hopper && has_hopper_gradients(scan.op)) return hopper_gradients(launch, scan);
#endif
    const auto find_panel = scan_has_channel_gate(&scan.op) ? channel_gradients : scalar_gradients;
    if (scan.panels == 1) return find_panel(launch, scan);
    scan.wide_dq = scratch_matrix(launch, scan.op.dq.rows, scan.op.dq.cols, DTYPE_F32);
    scan.wide_dk = scratch_matrix(launch, scan.op.dk.rows, scan.op.dk.cols, DTYPE_F32);
    for (scan.panel = 0; scan.panel < scan.panels; scan.panel++) find_panel(launch, scan);
    pass_norms(launch, scan);
}

size_t kept_bytes(const Scan &op, size_t shared_limit, bool hopper) {
    return on_tensor_cores(op, shared_limit) ? laid_out_bytes(op, true, hopper) : general_scan_kept_bytes(op);
}

void chunked_backward(Launch *launch, const Scan &op) {
    const ScanForm form = form_of(op);
    KeptParts parts = {op.kept};
    Chunked scan = lay_out(op, parts, true, cuda_device(launch)->hopper);
    scan.d_states = scratch_array<uint32_t>(launch, state_words(op, false));
    if (form == ADDITIVE && op.skip && op.d_skip) {
        scan.skip_products = scratch_array<float>(launch, op.borders.tokens * op.value_heads);
    }
    walk(launch, scan, true);
    find_gradients(launch, scan);
    if (form != ADDITIVE) add_skip_gradients(launch, op);
    if (scan.skip_products) add_skip_products(launch, op, scan.skip_products);
}

} // namespace

/* Enough for any GPU. */
size_t cuda_scan_kept_bytes(const Scan *op) {
    return (size_t)max_i64((int64_t)kept_bytes(*op, LEAST_SHARED_LIMIT, false),
                           (int64_t)kept_bytes(*op, SIZE_MAX, false));
}

size_t hopper_scan_kept_bytes(const Scan *op) {
    return kept_bytes(*op, SIZE_MAX, true);
}

void cuda_scan(Launch *launch, const Scan *op) {
    if (scan_step(launch, *op)) return;
    const size_t shared_limit = cuda_device(launch)->shared_limit;
    if (!on_tensor_cores(*op, shared_limit)) {
        warn_once_of_slow_heads(*op, shared_limit);
        return general_scan(launch, *op);
    }
    Scan aligned = with_aligned_inputs(launch, *op);
    aligned.o = aligned_room(launch, op->o);
    const bool hopper = cuda_device(launch)->hopper;
    KeptParts parts = {op->kept ? op->kept : scratch_take(launch, laid_out_bytes(*op, false, hopper))};
    Chunked scan = lay_out(aligned, parts, op->kept != nullptr, hopper);
    prepare_chunks(launch, scan);
    walk(launch, scan, false);
    copy_if_moved(launch, aligned.o, op->o);
}

void cuda_scan_backward(Launch *launch, const Scan *op) {
    if (!on_tensor_cores(*op, cuda_device(launch)->shared_limit)) return general_scan_backward(launch, *op);
    Scan aligned = with_aligned_inputs(launch, *op);
    aligned.d_o = aligned_copy(launch, op->d_o);
    for (Matrix *output : {&aligned.dq, &aligned.dk, &aligned.dv}) *output = aligned_room(launch, *output);
    if (scan_has_channel_gate(op)) aligned.d_log_decay = aligned_room(launch, op->d_log_decay);
    chunked_backward(launch, aligned);
    copy_if_moved(launch, aligned.dq, op->dq);
    copy_if_moved(launch, aligned.dk, op->dk);
    copy_if_moved(launch, aligned.dv, op->dv);
    copy_if_moved(launch, aligned.d_log_decay, op->d_log_decay);
}
