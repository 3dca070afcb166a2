/* The scan's entries: the choice between its two forms, and the memory of the chunked one (scan_chunks.cuh). */
#include "base/log.h"
#include "kernels/cuda/scan_chunks.cuh"
#include "kernels/cuda/scan_step.cuh"

namespace {

bool on_tensor_cores(const Scan &op) {
    return op.v.dtype != DTYPE_F32 && op.key_dim <= MOST_KEYS && op.key_dim % PACK == 0 && op.value_dim % PACK == 0 &&
           op.borders.longest > 1;
}

void warn_once_of_slow_heads(const Scan &op) {
    static bool warned = false;
    if (warned || op.v.dtype == DTYPE_F32 || op.borders.longest == 1 || on_tensor_cores(op)) return;
    warned = true;
    log_warning("recurrent heads of %d key and %d value channels run token by token on the GPU, which is far slower. "
                "Tensor cores take multiples of %d, with up to %d key channels.",
                op.key_dim, op.value_dim, PACK, MOST_KEYS);
}

int64_t state_words(const Scan &op) {
    return border_places(op) * op.value_heads * slice_count(op) * (padded_keys(op) * SLICE / 2);
}

Matrix by_head(const Scan &op, void *data, int width) {
    return matrix_dense(data, op.borders.tokens, (int64_t)op.value_heads * width, op.v.dtype);
}

/* Lays out what the forward pass makes. Without `for_backward`, only what it needs itself. */
Chunked lay_out(const Scan &op, KeptParts &parts, bool for_backward) {
    const int64_t rows = op.borders.tokens * op.value_heads;
    Chunked scan = {op, heads_per_key(op), slice_count(op)};
    scan.gates = parts.take<Gate>(rows);
    const int64_t width = (int64_t)(op.rule == SCAN_ADDITIVE ? op.key_heads : op.value_heads) * CHUNK;
    scan.mixing = matrix_dense(parts.take<uint16_t>(op.borders.tokens * width), op.borders.tokens, width, op.v.dtype);
    if (!for_backward) return scan;
    scan.states = parts.take<uint32_t>(state_words(op));
    scan.residuals = op.v;
    if (op.rule == SCAN_ADDITIVE) return scan;
    for (Matrix *part : {&scan.residuals, &scan.low_residuals}) {
        *part = by_head(op, parts.take<uint16_t>(rows * op.value_dim), op.value_dim);
    }
    return scan;
}

size_t laid_out_bytes(const Scan &op, bool for_backward) {
    KeptParts parts = {nullptr};
    lay_out(op, parts, for_backward);
    return parts.bytes;
}

/* A channel gate's operands are as large as all that is kept, so each pass makes them for itself. */
void take_channel_operands(Launch *launch, Chunked &scan) {
    const Scan &op = scan.op;
    const int64_t width = (int64_t)op.value_heads * op.key_dim;
    for (Matrix *operand : {&scan.queries, &scan.read_keys, &scan.write_keys}) {
        *operand = by_head(op, scratch_array<uint16_t>(launch, op.borders.tokens * width), op.key_dim);
    }
    scan.decays = scratch_array<float>(launch, border_places(op) * width);
}

/* The kernels want aligned rows. This gives `m` itself if it has them, and else as much scratch. */
Matrix aligned_room(Launch *launch, const Matrix &m) {
    const size_t element = dtype_size(m.dtype);
    if (rows_aligned(m) && (size_t)m.stride * element <= UINT32_MAX) return m;
    return matrix_dense(scratch_take(launch, (size_t)(m.rows * m.cols) * element), m.rows, m.cols, m.dtype);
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
    if (has_channel_gate(op)) op.log_decay = aligned_copy(launch, op.log_decay);
    return op;
}

void chunked_backward(Launch *launch, const Scan &op) {
    const Form form = form_of(op);
    KeptParts parts = {op.kept};
    Chunked scan = lay_out(op, parts, true);
    scan.d_states = scratch_array<uint32_t>(launch, state_words(op));
    if (form == ADDITIVE && op.skip && op.d_skip) {
        scan.skip_products = scratch_array<float>(launch, op.borders.tokens * op.value_heads);
    }
    if (form == CHANNEL_DELTA) {
        take_channel_operands(launch, scan);
        prepare_chunks(launch, scan, false);
    }
    walk_chunks(launch, scan, true);
    if (form == CHANNEL_DELTA) {
        channel_gradients(launch, scan);
    } else {
        scalar_gradients(launch, scan);
    }
    if (form != ADDITIVE) add_skip_gradients(launch, op);
    if (scan.skip_products) add_skip_products(launch, op, scan.skip_products);
}

} // namespace

size_t cuda_scan_kept_bytes(const Scan *op) {
    return on_tensor_cores(*op) ? laid_out_bytes(*op, true) : general_scan_kept_bytes(*op);
}

void cuda_scan(Launch *launch, const Scan *op) {
    if (scan_step(launch, *op)) return;
    warn_once_of_slow_heads(*op);
    if (!on_tensor_cores(*op)) return general_scan(launch, *op);
    Scan aligned = with_aligned_inputs(launch, *op);
    aligned.o = aligned_room(launch, op->o);
    KeptParts parts = {op->kept ? op->kept : scratch_take(launch, laid_out_bytes(*op, false))};
    Chunked scan = lay_out(aligned, parts, op->kept != nullptr);
    if (form_of(*op) == CHANNEL_DELTA) take_channel_operands(launch, scan);
    prepare_chunks(launch, scan, true);
    walk_chunks(launch, scan, false);
    copy_if_moved(launch, aligned.o, op->o);
}

void cuda_scan_backward(Launch *launch, const Scan *op) {
    if (!on_tensor_cores(*op)) return general_scan_backward(launch, *op);
    Scan aligned = with_aligned_inputs(launch, *op);
    aligned.d_o = aligned_copy(launch, op->d_o);
    for (Matrix *output : {&aligned.dq, &aligned.dk, &aligned.dv}) *output = aligned_room(launch, *output);
    if (has_channel_gate(*op)) aligned.d_log_decay = aligned_room(launch, op->d_log_decay);
    chunked_backward(launch, aligned);
    copy_if_moved(launch, aligned.dq, op->dq);
    copy_if_moved(launch, aligned.dk, op->dk);
    copy_if_moved(launch, aligned.dv, op->dv);
    copy_if_moved(launch, aligned.d_log_decay, op->d_log_decay);
}
