/* The CPU's kernels, for the instruction set that this file is compiled for. */
#pragma once

#include "kernels/cpu/rows.h"
#include "kernels/cpu/tasks.h"
#include "kernels/kernels.h"

void cpu_matmul(Launch *launch, const Matmul *op) PER_ISA(cpu_matmul);
void cpu_column_sum(Launch *launch, const ColumnSum *op) PER_ISA(cpu_column_sum);
void cpu_combine(Launch *launch, const Combine *op) PER_ISA(cpu_combine);
void cpu_embed(Launch *launch, const Embed *op) PER_ISA(cpu_embed);
void cpu_embed_backward(Launch *launch, const Embed *op) PER_ISA(cpu_embed_backward);
void cpu_activate(Launch *launch, const Activate *op) PER_ISA(cpu_activate);
void cpu_activate_backward(Launch *launch, const Activate *op) PER_ISA(cpu_activate_backward);
void cpu_dropout(Launch *launch, const Dropout *op) PER_ISA(cpu_dropout);
void cpu_token_loss(Launch *launch, const TokenLoss *op) PER_ISA(cpu_token_loss);
void cpu_shard_summary(Launch *launch, const ShardLoss *op) PER_ISA(cpu_shard_summary);
void cpu_shard_loss(Launch *launch, const ShardLoss *op) PER_ISA(cpu_shard_loss);
void cpu_norm(Launch *launch, const Norm *op) PER_ISA(cpu_norm);
void cpu_norm_backward(Launch *launch, const Norm *op) PER_ISA(cpu_norm_backward);
void cpu_gated_norm(Launch *launch, const GatedNorm *op) PER_ISA(cpu_gated_norm);
void cpu_gated_norm_backward(Launch *launch, const GatedNorm *op) PER_ISA(cpu_gated_norm_backward);
void cpu_stream_weights(Launch *launch, const StreamWeights *op) PER_ISA(cpu_stream_weights);
void cpu_stream_weights_backward(Launch *launch, const StreamWeights *op) PER_ISA(cpu_stream_weights_backward);
void cpu_mix_streams(Launch *launch, const MixStreams *op) PER_ISA(cpu_mix_streams);
void cpu_mix_streams_backward(Launch *launch, const MixStreams *op) PER_ISA(cpu_mix_streams_backward);
void cpu_series_store(Launch *launch, const SeriesStore *op) PER_ISA(cpu_series_store);
void cpu_compress(Launch *launch, const Compress *op) PER_ISA(cpu_compress);
void cpu_compress_backward(Launch *launch, const Compress *op) PER_ISA(cpu_compress_backward);
void cpu_select_entries(Launch *launch, const SelectEntries *op) PER_ISA(cpu_select_entries);
void cpu_sparse_attention(Launch *launch, const SparseAttention *op) PER_ISA(cpu_sparse_attention);
void cpu_sparse_attention_backward(Launch *launch, const SparseAttention *op) PER_ISA(cpu_sparse_attention_backward);
void cpu_short_conv(Launch *launch, const ShortConv *op) PER_ISA(cpu_short_conv);
void cpu_short_conv_backward(Launch *launch, const ShortConv *op) PER_ISA(cpu_short_conv_backward);
void cpu_scan_gates(Launch *launch, const ScanGates *op) PER_ISA(cpu_scan_gates);
void cpu_scan_gates_backward(Launch *launch, const ScanGates *op) PER_ISA(cpu_scan_gates_backward);
size_t cpu_scan_kept_bytes(const Scan *op) PER_ISA(cpu_scan_kept_bytes);
void cpu_scan(Launch *launch, const Scan *op) PER_ISA(cpu_scan);
void cpu_scan_tally(Launch *launch, const ScanTally *op) PER_ISA(cpu_scan_tally);
void cpu_scan_backward(Launch *launch, const Scan *op) PER_ISA(cpu_scan_backward);
void cpu_rope(Launch *launch, const Rope *op) PER_ISA(cpu_rope);
void cpu_rope_backward(Launch *launch, const Rope *op) PER_ISA(cpu_rope_backward);
void cpu_join_heads(Launch *launch, const JoinHeads *op) PER_ISA(cpu_join_heads);
void cpu_join_heads_backward(Launch *launch, const JoinHeads *op) PER_ISA(cpu_join_heads_backward);
void cpu_attention(Launch *launch, const Attention *op) PER_ISA(cpu_attention);
void cpu_attention_backward(Launch *launch, const Attention *op) PER_ISA(cpu_attention_backward);
void cpu_cache_store(Launch *launch, const Attention *op) PER_ISA(cpu_cache_store);
void cpu_cache_attention(Launch *launch, const Attention *op) PER_ISA(cpu_cache_attention);
void cpu_route(Launch *launch, const Route *op) PER_ISA(cpu_route);
void cpu_route_backward(Launch *launch, const Route *op) PER_ISA(cpu_route_backward);
void cpu_router_tally(Launch *launch, const RouterTally *op) PER_ISA(cpu_router_tally);
void cpu_balance(Launch *launch, const Balance *op) PER_ISA(cpu_balance);
void cpu_sort_pairs(Launch *launch, const SortPairs *op) PER_ISA(cpu_sort_pairs);
void cpu_experts(Launch *launch, const Experts *op) PER_ISA(cpu_experts);
void cpu_experts_backward(Launch *launch, const Experts *op) PER_ISA(cpu_experts_backward);
void cpu_draw_tokens(Launch *launch, const DrawTokens *op) PER_ISA(cpu_draw_tokens);
void cpu_copy_slots(Launch *launch, const CopySlots *op) PER_ISA(cpu_copy_slots);
void cpu_grouped_linear(Launch *launch, const GroupedLinear *op) PER_ISA(cpu_grouped_linear);
void cpu_grouped_linear_backward(Launch *launch, const GroupedLinear *op) PER_ISA(cpu_grouped_linear_backward);
void cpu_sum_pairs(Launch *launch, const SumPairs *op) PER_ISA(cpu_sum_pairs);
void cpu_sum_pairs_backward(Launch *launch, const SumPairs *op) PER_ISA(cpu_sum_pairs_backward);
void cpu_sum_squares(Launch *launch, const SumSquares *op) PER_ISA(cpu_sum_squares);
void cpu_adamw(Launch *launch, const AdamW *op) PER_ISA(cpu_adamw);
void cpu_muon_start(Launch *launch, const Muon *op) PER_ISA(cpu_muon_start);
void cpu_muon_finish(Launch *launch, const Muon *op) PER_ISA(cpu_muon_finish);
void cpu_cast_weights(Launch *launch, const CastWeights *op) PER_ISA(cpu_cast_weights);
void cpu_draw_weights(Launch *launch, const DrawWeights *op) PER_ISA(cpu_draw_weights);
