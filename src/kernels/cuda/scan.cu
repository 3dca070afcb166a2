/* The scan's entries: the choice between its two forms, and the memory of the chunked one (scan_chunks.cuh). */
#include "kernels/cuda/scan_chunks.cuh"

namespace {

bool on_tensor_cores(const Scan &op) {
    return op.v.dtype != DTYPE_F32 && op.key_dim <= MOST_KEYS && op.borders.longest > 1;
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
    Chunked scan = {op, heads_per_key(op)};
    scan.gates = parts.take<Gate>(rows);
    scan.mixing = by_head(op, parts.take<uint16_t>(rows * CHUNK), CHUNK);
    if (!for_backward) return scan;
    scan.states = parts.take<uint32_t>(state_words(op));
    scan.residuals =
        op.rule == SCAN_ADDITIVE ? op.v : by_head(op, parts.take<uint16_t>(rows * op.value_dim), op.value_dim);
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

} // namespace

size_t cuda_scan_kept_bytes(const Scan *op) {
    return on_tensor_cores(*op) ? laid_out_bytes(*op, true) : general_scan_kept_bytes(*op);
}

void cuda_scan(Launch *launch, const Scan *op) {
    if (!on_tensor_cores(*op)) return general_scan(launch, *op);
    KeptParts parts = {op->kept ? op->kept : scratch_take(launch, laid_out_bytes(*op, false))};
    Chunked scan = lay_out(*op, parts, op->kept != nullptr);
    if (form_of(*op) == CHANNEL_DELTA) take_channel_operands(launch, scan);
    prepare_chunks(launch, scan, true);
    walk_chunks(launch, scan, false);
}

void cuda_scan_backward(Launch *launch, const Scan *op) {
    if (!on_tensor_cores(*op)) return general_scan_backward(launch, *op);
    const Form form = form_of(*op);
    KeptParts parts = {op->kept};
    Chunked scan = lay_out(*op, parts, true);
    scan.d_states = scratch_array<uint32_t>(launch, state_words(*op));
    if (form == ADDITIVE && op->skip && op->d_skip) {
        scan.skip_products = scratch_array<float>(launch, op->borders.tokens * op->value_heads);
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
    if (form != ADDITIVE) add_skip_gradients(launch, *op);
    if (scan.skip_products) add_skip_products(launch, *op, scan.skip_products);
}
