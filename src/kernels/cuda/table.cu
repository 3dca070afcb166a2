#include "kernels/cuda/table.cuh"
#include "kernels/kernels.h"

static Kernels filled_table() {
    Kernels table = {};
    /* Tokens alone */
    table.matmul = cuda_matmul;
    table.column_sum = cuda_column_sum;
    table.combine = cuda_combine;
    table.embed = cuda_embed;
    table.embed_backward = cuda_embed_backward;
    table.activate = cuda_activate;
    table.activate_backward = cuda_activate_backward;
    table.dropout = cuda_dropout;
    table.token_loss = cuda_token_loss;
    table.shard_summary = cuda_shard_summary;
    table.shard_loss = cuda_shard_loss;
    table.norm = cuda_norm;
    table.norm_backward = cuda_norm_backward;
    table.gated_norm = cuda_gated_norm;
    table.gated_norm_backward = cuda_gated_norm_backward;
#ifdef __NVCC__
    table.linear_activate = cuda_linear_activate;
    table.linear_activate_backward = cuda_linear_activate_backward;
    table.linear_loss = cuda_linear_loss;
#endif

    /* Hyper-connections and compressed attention */
    table.stream_weights = cuda_stream_weights;
    table.stream_weights_backward = cuda_stream_weights_backward;
    table.mix_streams = cuda_mix_streams;
    table.mix_streams_backward = cuda_mix_streams_backward;
    table.series_store = cuda_series_store;
    table.compress = cuda_compress;
    table.compress_backward = cuda_compress_backward;
    table.select_entries = cuda_select_entries;
    table.sparse_attention = cuda_sparse_attention;
    table.sparse_attention_backward = cuda_sparse_attention_backward;

    /* Recurrent mixers */
    table.short_conv = cuda_short_conv;
    table.short_conv_backward = cuda_short_conv_backward;
    table.scan_gates = cuda_scan_gates;
    table.scan_gates_backward = cuda_scan_gates_backward;
    table.scan_kept_bytes = cuda_scan_kept_bytes;
    table.scan = cuda_scan;
    table.scan_backward = cuda_scan_backward;
    table.scan_tally = cuda_scan_tally;

    /* Attention */
    table.rope = cuda_rope;
    table.rope_backward = cuda_rope_backward;
    table.join_heads = cuda_join_heads;
    table.join_heads_backward = cuda_join_heads_backward;
    table.attention = cuda_attention;
    table.attention_backward = cuda_attention_backward;
    table.cache_store = cuda_cache_store;
    table.cache_attention = cuda_cache_attention;

    /* Mixtures of experts */
    table.route = cuda_route;
    table.route_backward = cuda_route_backward;
    table.router_tally = cuda_router_tally;
    table.balance = cuda_balance;
    table.sort_pairs = cuda_sort_pairs;
    table.experts = cuda_experts;
    table.experts_backward = cuda_experts_backward;
    table.grouped_linear = cuda_grouped_linear;
    table.grouped_linear_backward = cuda_grouped_linear_backward;
    table.sum_pairs = cuda_sum_pairs;
    table.sum_pairs_backward = cuda_sum_pairs_backward;

    /* Sampling */
    table.draw_tokens = cuda_draw_tokens;
    table.copy_slots = cuda_copy_slots;

    /* Updates */
    table.sum_squares = cuda_sum_squares;
    table.adamw = cuda_adamw;
    table.muon_start = cuda_muon_start;
    table.muon_finish = cuda_muon_finish;
    table.cast_weights = cuda_cast_weights;
    table.draw_weights = cuda_draw_weights;
    return table;
}

const Kernels *cuda_kernels() {
    static const Kernels table = filled_table();
    return &table;
}
