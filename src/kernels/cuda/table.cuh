/* The functions of the CUDA table. Each is defined in the file of its kernel, and entered in table.cu. */
#pragma once

#include "kernels/cuda/launch.cuh"

const struct Kernels *cuda_kernels();

void cuda_matmul(Launch *launch, const struct Matmul *op);
void cuda_column_sum(Launch *launch, const struct ColumnSum *op);
void cuda_combine(Launch *launch, const struct Combine *op);
void cuda_embed(Launch *launch, const struct Embed *op);
void cuda_embed_backward(Launch *launch, const struct Embed *op);
void cuda_activate(Launch *launch, const struct Activate *op);
void cuda_activate_backward(Launch *launch, const struct Activate *op);
void cuda_dropout(Launch *launch, const struct Dropout *op);
void cuda_token_loss(Launch *launch, const struct TokenLoss *op);
void cuda_shard_summary(Launch *launch, const struct ShardLoss *op);
void cuda_shard_loss(Launch *launch, const struct ShardLoss *op);

bool cuda_linear_activate(Launch *launch, const struct LinearActivate *op);
bool cuda_linear_activate_backward(Launch *launch, const struct LinearActivate *op);
bool cuda_linear_loss(Launch *launch, const struct LinearLoss *op);

void cuda_norm(Launch *launch, const struct Norm *op);
void cuda_norm_backward(Launch *launch, const struct Norm *op);
void cuda_gated_norm(Launch *launch, const struct GatedNorm *op);
void cuda_gated_norm_backward(Launch *launch, const struct GatedNorm *op);

void cuda_stream_weights(Launch *launch, const struct StreamWeights *op);
void cuda_stream_weights_backward(Launch *launch, const struct StreamWeights *op);
void cuda_mix_streams(Launch *launch, const struct MixStreams *op);
void cuda_mix_streams_backward(Launch *launch, const struct MixStreams *op);
void cuda_series_store(Launch *launch, const struct SeriesStore *op);
void cuda_compress(Launch *launch, const struct Compress *op);
void cuda_compress_backward(Launch *launch, const struct Compress *op);
void cuda_select_entries(Launch *launch, const struct SelectEntries *op);
void cuda_sparse_attention(Launch *launch, const struct SparseAttention *op);
void cuda_sparse_attention_backward(Launch *launch, const struct SparseAttention *op);

void cuda_short_conv(Launch *launch, const struct ShortConv *op);
void cuda_short_conv_backward(Launch *launch, const struct ShortConv *op);
void cuda_scan_gates(Launch *launch, const struct ScanGates *op);
void cuda_scan_gates_backward(Launch *launch, const struct ScanGates *op);
size_t cuda_scan_kept_bytes(const struct Scan *op);
void cuda_scan(Launch *launch, const struct Scan *op);
void cuda_scan_tally(Launch *launch, const struct ScanTally *op);
void cuda_scan_backward(Launch *launch, const struct Scan *op);

void cuda_rope(Launch *launch, const struct Rope *op);
void cuda_rope_backward(Launch *launch, const struct Rope *op);
void cuda_join_heads(Launch *launch, const struct JoinHeads *op);
void cuda_join_heads_backward(Launch *launch, const struct JoinHeads *op);
void cuda_attention(Launch *launch, const struct Attention *op);
void cuda_attention_backward(Launch *launch, const struct Attention *op);
void cuda_cache_store(Launch *launch, const struct Attention *op);
void cuda_cache_attention(Launch *launch, const struct Attention *op);

void cuda_route(Launch *launch, const struct Route *op);
void cuda_route_backward(Launch *launch, const struct Route *op);
void cuda_router_tally(Launch *launch, const struct RouterTally *op);
void cuda_balance(Launch *launch, const struct Balance *op);
void cuda_sort_pairs(Launch *launch, const struct SortPairs *op);
void cuda_experts(Launch *launch, const struct Experts *op);
void cuda_experts_backward(Launch *launch, const struct Experts *op);
void cuda_grouped_linear(Launch *launch, const struct GroupedLinear *op);
void cuda_grouped_linear_backward(Launch *launch, const struct GroupedLinear *op);
void cuda_sum_pairs(Launch *launch, const struct SumPairs *op);
void cuda_sum_pairs_backward(Launch *launch, const struct SumPairs *op);

void cuda_draw_tokens(Launch *launch, const struct DrawTokens *op);
void cuda_copy_slots(Launch *launch, const struct CopySlots *op);

void cuda_sum_squares(Launch *launch, const struct SumSquares *op);
void cuda_adamw(Launch *launch, const struct AdamW *op);
void cuda_muon_start(Launch *launch, const struct Muon *op);
void cuda_muon_finish(Launch *launch, const struct Muon *op);
void cuda_cast_weights(Launch *launch, const struct CastWeights *op);
void cuda_draw_weights(Launch *launch, const struct DrawWeights *op);
