/* The functions of the CUDA table. Each is defined in the file of its kernel, and entered in table.cu. */
#pragma once

#include "kernels/cuda/launch.cuh"

const Kernels *cuda_kernels();

void cuda_matmul(Launch *launch, const Matmul *op);
void cuda_column_sum(Launch *launch, const ColumnSum *op);
void cuda_combine(Launch *launch, const Combine *op);
void cuda_embed(Launch *launch, const Embed *op);
void cuda_embed_backward(Launch *launch, const Embed *op);
void cuda_activate(Launch *launch, const Activate *op);
void cuda_activate_backward(Launch *launch, const Activate *op);
void cuda_dropout(Launch *launch, const Dropout *op);
void cuda_token_loss(Launch *launch, const TokenLoss *op);

bool cuda_linear_activate(Launch *launch, const LinearActivate *op);
bool cuda_linear_activate_backward(Launch *launch, const LinearActivate *op);
bool cuda_linear_loss(Launch *launch, const LinearLoss *op);

void cuda_norm(Launch *launch, const Norm *op);
void cuda_norm_backward(Launch *launch, const Norm *op);
void cuda_gated_norm(Launch *launch, const GatedNorm *op);
void cuda_gated_norm_backward(Launch *launch, const GatedNorm *op);

void cuda_stream_weights(Launch *launch, const StreamWeights *op);
void cuda_stream_weights_backward(Launch *launch, const StreamWeights *op);
void cuda_mix_streams(Launch *launch, const MixStreams *op);
void cuda_mix_streams_backward(Launch *launch, const MixStreams *op);
void cuda_series_store(Launch *launch, const SeriesStore *op);
void cuda_compress(Launch *launch, const Compress *op);
void cuda_compress_backward(Launch *launch, const Compress *op);
void cuda_select_entries(Launch *launch, const SelectEntries *op);
void cuda_sparse_attention(Launch *launch, const SparseAttention *op);
void cuda_sparse_attention_backward(Launch *launch, const SparseAttention *op);

void cuda_short_conv(Launch *launch, const ShortConv *op);
void cuda_short_conv_backward(Launch *launch, const ShortConv *op);
void cuda_scan_gates(Launch *launch, const ScanGates *op);
void cuda_scan_gates_backward(Launch *launch, const ScanGates *op);
size_t cuda_scan_kept_bytes(const Scan *op);
void cuda_scan(Launch *launch, const Scan *op);
void cuda_scan_tally(Launch *launch, const ScanTally *op);
void cuda_scan_backward(Launch *launch, const Scan *op);

void cuda_rope(Launch *launch, const Rope *op);
void cuda_rope_backward(Launch *launch, const Rope *op);
void cuda_join_heads(Launch *launch, const JoinHeads *op);
void cuda_join_heads_backward(Launch *launch, const JoinHeads *op);
void cuda_attention(Launch *launch, const Attention *op);
void cuda_attention_backward(Launch *launch, const Attention *op);
void cuda_cache_store(Launch *launch, const Attention *op);
void cuda_cache_attention(Launch *launch, const Attention *op);

void cuda_route(Launch *launch, const Route *op);
void cuda_route_backward(Launch *launch, const Route *op);
void cuda_router_tally(Launch *launch, const RouterTally *op);
void cuda_balance(Launch *launch, const Balance *op);
void cuda_sort_pairs(Launch *launch, const SortPairs *op);
void cuda_experts(Launch *launch, const Experts *op);
void cuda_experts_backward(Launch *launch, const Experts *op);

void cuda_sum_squares(Launch *launch, const SumSquares *op);
void cuda_adamw(Launch *launch, const AdamW *op);
void cuda_muon_start(Launch *launch, const Muon *op);
void cuda_muon_finish(Launch *launch, const Muon *op);
void cuda_cast_weights(Launch *launch, const CastWeights *op);
void cuda_draw_weights(Launch *launch, const DrawWeights *op);
