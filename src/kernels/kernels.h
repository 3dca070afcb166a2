/* The table of kernels. reference/, cpu/ and cuda/ each fill it, one file a kernel, with the same names in each.
 *
 * What holds for every kernel:
 * - A Matrix of activations is fp32 on a host. On a GPU all those of one call are fp32, bf16 or fp16 alike, unless
 *   the operand says otherwise. Arithmetic is fp32 or better; 16-bit values may be operands of tensor cores.
 * - Small parameters and their gradients are plain fp32 arrays. A parameter's gradient is added to, and is NULL if
 *   the parameter is frozen. Every other output is written whole, whatever the memory held before.
 * - A backward kernel takes its forward's arguments again. Of the forward's outputs it reads only those marked "kept".
 *   If it is given a `y_again`, it writes the forward's y there, bit for bit, so that y need not be kept.
 * - The same arguments give the same bits, on any number of threads: no floating-point atomics, fixed orders.
 * - Offsets are 64-bit. Any size, stride and alignment works; those of real models are fast.
 * - A kernel allocates nothing and never waits for the device. */
#pragma once

#include "kernels/device.h"
#include "kernels/operands/attention.h"
#include "kernels/operands/compressed.h"
#include "kernels/operands/dense.h"
#include "kernels/operands/experts.h"
#include "kernels/operands/fused.h"
#include "kernels/operands/norm.h"
#include "kernels/operands/optimiser.h"
#include "kernels/operands/pairs.h"
#include "kernels/operands/sampling.h"
#include "kernels/operands/scan.h"
#include "kernels/operands/shard_loss.h"
#include "kernels/operands/streams.h"

struct Kernels {
    void (*matmul)(Launch *, const Matmul *);
    void (*column_sum)(Launch *, const ColumnSum *);
    void (*combine)(Launch *, const Combine *);
    void (*embed)(Launch *, const Embed *);
    void (*embed_backward)(Launch *, const Embed *);
    void (*activate)(Launch *, const Activate *);
    void (*activate_backward)(Launch *, const Activate *);
    void (*dropout)(Launch *, const Dropout *);
    void (*token_loss)(Launch *, const TokenLoss *);
    void (*shard_summary)(Launch *, const ShardLoss *);
    void (*shard_loss)(Launch *, const ShardLoss *);

    bool (*linear_activate)(Launch *, const LinearActivate *);
    bool (*linear_activate_backward)(Launch *, const LinearActivate *);
    bool (*linear_loss)(Launch *, const LinearLoss *);

    void (*norm)(Launch *, const Norm *);
    void (*norm_backward)(Launch *, const Norm *);
    void (*gated_norm)(Launch *, const GatedNorm *);
    void (*gated_norm_backward)(Launch *, const GatedNorm *);

    void (*stream_weights)(Launch *, const StreamWeights *);
    void (*stream_weights_backward)(Launch *, const StreamWeights *);
    void (*mix_streams)(Launch *, const MixStreams *);
    void (*mix_streams_backward)(Launch *, const MixStreams *);
    void (*series_store)(Launch *, const SeriesStore *);
    void (*compress)(Launch *, const Compress *);
    void (*compress_backward)(Launch *, const Compress *);
    void (*select_entries)(Launch *, const SelectEntries *);
    void (*sparse_attention)(Launch *, const SparseAttention *);
    void (*sparse_attention_backward)(Launch *, const SparseAttention *);

    void (*short_conv)(Launch *, const ShortConv *);
    void (*short_conv_backward)(Launch *, const ShortConv *);
    void (*scan_gates)(Launch *, const ScanGates *);
    void (*scan_gates_backward)(Launch *, const ScanGates *);
    size_t (*scan_kept_bytes)(const Scan *);
    void (*scan)(Launch *, const Scan *);
    void (*scan_backward)(Launch *, const Scan *);
    void (*scan_tally)(Launch *, const ScanTally *);

    void (*rope)(Launch *, const Rope *);
    void (*rope_backward)(Launch *, const Rope *);
    void (*join_heads)(Launch *, const JoinHeads *);
    void (*join_heads_backward)(Launch *, const JoinHeads *);
    void (*attention)(Launch *, const Attention *);
    void (*attention_backward)(Launch *, const Attention *);
    void (*cache_store)(Launch *, const Attention *);
    void (*cache_attention)(Launch *, const Attention *);

    void (*route)(Launch *, const Route *);
    void (*route_backward)(Launch *, const Route *);
    void (*router_tally)(Launch *, const RouterTally *);
    void (*balance)(Launch *, const Balance *);
    void (*sort_pairs)(Launch *, const SortPairs *);
    void (*experts)(Launch *, const Experts *);
    void (*experts_backward)(Launch *, const Experts *);
    void (*grouped_linear)(Launch *, const GroupedLinear *);
    void (*grouped_linear_backward)(Launch *, const GroupedLinear *);
    void (*sum_pairs)(Launch *, const SumPairs *);
    void (*sum_pairs_backward)(Launch *, const SumPairs *);

    void (*draw_tokens)(Launch *, const DrawTokens *);
    void (*copy_slots)(Launch *, const CopySlots *);

    void (*sum_squares)(Launch *, const SumSquares *);
    void (*adamw)(Launch *, const AdamW *);
    void (*muon_start)(Launch *, const Muon *);
    void (*muon_finish)(Launch *, const Muon *);
    void (*cast_weights)(Launch *, const CastWeights *);
    void (*draw_weights)(Launch *, const DrawWeights *);
};
