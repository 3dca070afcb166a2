#include "kernels/host.h"
#include "kernels/reference/reference.h"

static const Kernels reference_kernels = {
    .matmul = reference_matmul,
    .column_sum = reference_column_sum,
    .combine = reference_combine,
    .embed = reference_embed,
    .embed_backward = reference_embed_backward,
    .activate = reference_activate,
    .activate_backward = reference_activate_backward,
    .dropout = reference_dropout,
    .token_loss = reference_token_loss,
    .norm = reference_norm,
    .norm_backward = reference_norm_backward,
    .gated_norm = reference_gated_norm,
    .gated_norm_backward = reference_gated_norm_backward,
    .short_conv = reference_short_conv,
    .short_conv_backward = reference_short_conv_backward,
    .scan_gates = reference_scan_gates,
    .scan_gates_backward = reference_scan_gates_backward,
    .scan_kept_bytes = reference_scan_kept_bytes,
    .scan = reference_scan,
    .scan_backward = reference_scan_backward,
    .rope = reference_rope,
    .rope_backward = reference_rope_backward,
    .join_heads = reference_join_heads,
    .join_heads_backward = reference_join_heads_backward,
    .attention = reference_attention,
    .attention_backward = reference_attention_backward,
    .cache_store = reference_cache_store,
    .cache_attention = reference_cache_attention,
    .route = reference_route,
    .route_backward = reference_route_backward,
    .router_tally = reference_router_tally,
    .balance = reference_balance,
    .sort_pairs = reference_sort_pairs,
    .experts = reference_experts,
    .experts_backward = reference_experts_backward,
    .sum_squares = reference_sum_squares,
    .adamw = reference_adamw,
    .cast_weights = reference_cast_weights,
};

Device *reference_device_open(const DeviceRequest *request, Error *err) {
    return host_device_open("reference", &reference_kernels, request);
}
