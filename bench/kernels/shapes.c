/* The peers' figures are for bf16 on one H100 80GB HBM3: flash-linear-attention 0.5.2, mamba_ssm 2.3.2,
 * causal-conv1d 1.6.1, and cuDNN 9.19 and FlashAttention-2 through PyTorch 2.11. Those of KDA and Mamba-2 include the
 * gates, which are rows of their own here. */
#include "problems.h"

/* clang-format off */
#define GDN_QWEN .heads = 16, .key_heads = 16, .key_dim = 128, .value_dim = 128
#define KDA_LING GDN_QWEN, .mixer = MIXER_KDA
#define WIDE_HEADS .heads = 8, .key_heads = 8, .key_dim = 256, .value_dim = 256
#define MAMBA_NANO .heads = 64, .key_heads = 8, .key_dim = 128, .value_dim = 64, .mixer = MIXER_MAMBA
#define GQA_NANO .heads = 32, .key_heads = 2, .key_dim = 128, .value_dim = 128
#define GQA_NEXT .heads = 16, .key_heads = 2, .key_dim = 256, .value_dim = 256
#define GQA_QWEN .heads = 8, .key_heads = 2, .key_dim = 256, .value_dim = 256
#define MLA_LING .heads = 16, .key_heads = 16, .key_dim = 192, .value_dim = 128
#define SMALL_HEADS .heads = 6, .key_dim = 64, .value_dim = 64

const Problem problems[] = {
    {"scan/gdn/16x128/even", time_scan, BATCH_EVEN, GDN_QWEN, .peer = {"FLA", 1.22, 4.70}},
    {"scan/gdn/16x128/ragged", time_scan, BATCH_RAGGED, GDN_QWEN, .peer = {"FLA", 1.37, 5.19}},
    {"scan/gdn/16x128/long", time_scan, BATCH_LONG, GDN_QWEN, .peer = {"FLA", 2.05, 7.33}},
    {"scan/gdn/16x128/half", time_scan, BATCH_HALF, GDN_QWEN},
    {"scan/gdn/32on16x128/even", time_scan, BATCH_EVEN, .heads = 32, .key_heads = 16, .key_dim = 128, .value_dim = 128,
     .peer = {"FLA", 2.17, 9.25}},
    {"scan/gdn/8x192/even", time_scan, BATCH_EVEN, .heads = 8, .key_heads = 8, .key_dim = 192, .value_dim = 192},
    {"scan/gdn/8x256/even", time_scan, BATCH_EVEN, WIDE_HEADS},
    {"scan/kda/8x256/even", time_scan, BATCH_EVEN, WIDE_HEADS, .mixer = MIXER_KDA},
    {"scan/kda/16x128/even", time_scan, BATCH_EVEN, KDA_LING, .peer = {"FLA", 2.14, 8.31}},
    {"scan/kda/16x128/ragged", time_scan, BATCH_RAGGED, KDA_LING, .peer = {"FLA", 2.26, 8.64}},
    {"scan/kda/16x128/long", time_scan, BATCH_LONG, KDA_LING, .peer = {"FLA", 2.86, 9.82}},
    {"scan/kda/16x128/half", time_scan, BATCH_HALF, KDA_LING},
    {"scan/mamba/64x64/even", time_scan, BATCH_EVEN, MAMBA_NANO, .peer = {"mamba_ssm", 1.48, 6.91}},
    {"scan/mamba/64x64/ragged", time_scan, BATCH_RAGGED, MAMBA_NANO, .peer = {"mamba_ssm", 1.51, 7.69}},
    {"scan/mamba/64x64/long", time_scan, BATCH_LONG, MAMBA_NANO, .peer = {"mamba_ssm", 1.53, 7.79}},
    {"gates/gdn/16", time_gates, BATCH_EVEN, GDN_QWEN},
    {"gates/kda/16x128", time_gates, BATCH_EVEN, KDA_LING},
    {"gates/mamba/64", time_gates, BATCH_EVEN, MAMBA_NANO},
    {"conv/6144/even", time_conv, BATCH_EVEN, 6144, .peer = {"causal-conv1d", 0.31, 1.06}},
    {"conv/6144/ragged", time_conv, BATCH_RAGGED, 6144, .peer = {"causal-conv1d", 0.41, 1.32}},

    {"attention/32on2x128/even", time_attention, BATCH_EVEN, GQA_NANO, .peer = {"cuDNN", 1.77, 8.09}},
    {"attention/32on2x128/ragged", time_attention, BATCH_RAGGED, GQA_NANO, .peer = {"FlashAttention-2", 1.73, 7.18}},
    {"attention/16on2x256/even", time_attention, BATCH_EVEN, GQA_NEXT, .peer = {"cuDNN", 1.65, 9.88}},
    {"attention/16on2x256/ragged", time_attention, BATCH_RAGGED, GQA_NEXT, .peer = {"FlashAttention-2", 1.69, 7.87}},
    {"attention/16x192x128/even", time_attention, BATCH_EVEN, MLA_LING, .peer = {"cuDNN", 1.16, 5.47}},
    {"attention/16x192x128/ragged", time_attention, BATCH_RAGGED, MLA_LING, .peer = {"FlashAttention-2", 1.63, 6.35}},
    {"attention/8on2x256/even", time_attention, BATCH_EVEN, GQA_QWEN},
    {"attention/8on2x256/ragged", time_attention, BATCH_RAGGED, GQA_QWEN},
    {"attention/32on8x64/even", time_attention, BATCH_EVEN, .heads = 32, .key_heads = 8, .key_dim = 64, .value_dim = 64},

    /* Qwen3-Next, Ling Tiny and Nemotron Nano. The peer writes fresh 16-bit gradients of the weights, and we fp32 ones. */
    {"experts/10of512/2048x512", time_experts, BATCH_HALF, 2048, 512, .experts = 512, .top_k = 10, .gated = true,
     .peer = {"grouped_mm", 3.48, 10.07}},
    {"experts/8of128/1536x512", time_experts, BATCH_HALF, 1536, 512, .experts = 128, .top_k = 8, .gated = true,
     .peer = {"grouped_mm", 1.69, 4.78}},
    {"experts/6of128/2688x1856", time_experts, BATCH_HALF, 2688, 1856, .experts = 128, .top_k = 6,
     .peer = {"grouped_mm", 4.22, 12.53}},
    {"experts/10of512/2048x512/adding", time_experts, BATCH_HALF, 2048, 512, .experts = 512, .top_k = 10, .gated = true,
     .adds = true},
    {"experts/8of128/1536x512/adding", time_experts, BATCH_HALF, 1536, 512, .experts = 128, .top_k = 8, .gated = true,
     .adds = true},
    {"experts/6of128/2688x1856/adding", time_experts, BATCH_HALF, 2688, 1856, .experts = 128, .top_k = 6, .adds = true},
    {"router/10of512", time_router, BATCH_HALF, .experts = 512, .top_k = 10},
    {"router/8of128", time_router, BATCH_HALF, .experts = 128, .top_k = 8},

    /* The rest of Qwen3.5-0.8B. */
    {"linear/gdn-in/1024x8224", time_linear, BATCH_EVEN, 1024, 8224},
    {"linear/attention-in/1024x5120", time_linear, BATCH_EVEN, 1024, 5120},
    {"linear/mixer-out/2048x1024", time_linear, BATCH_EVEN, 2048, 1024},
    {"linear/mlp-in/1024x7168", time_linear, BATCH_EVEN, 1024, 7168},
    {"linear/mlp-out/3584x1024", time_linear, BATCH_EVEN, 3584, 1024},
    {"linear/head/1024x248320", time_linear, BATCH_SLICE, 1024, 248320},
    {"fused/swiglu/1024x3584", time_linear_swiglu, BATCH_EVEN, 1024, 3584},
    {"fused/swiglu/4096x3584", time_linear_swiglu, BATCH_HALF, 4096, 3584},
    {"fused/loss/1024x248320", time_linear_loss, BATCH_SLICE, 1024, 248320},
    {"fused/loss/2688x131072", time_linear_loss, BATCH_SLICE, 2688, 131072},
    {"loss/248320", time_loss, BATCH_SLICE, 248320},
    {"embed/1024x248320", time_embed, BATCH_EVEN, 1024, 248320},
    {"norm/1024", time_norm, BATCH_EVEN, 1024},
    {"gated-norm/16x128", time_gated_norm, BATCH_EVEN, GDN_QWEN},
    {"rope/8x256", time_rope, BATCH_EVEN, GQA_QWEN},
    {"swiglu/3584", time_swiglu, BATCH_EVEN, 3584},
    {"sum/1024", time_sum, BATCH_EVEN, 1024},
    {"sum-squares/1024x248320", time_sum_squares, BATCH_EVEN, 1024, 248320},
    {"adamw/1024x248320", time_adamw, BATCH_EVEN, 1024, 248320},

    /* A model of 20 million parameters, for a host. */
    {"scan/gdn/6x64/small", time_scan, BATCH_SMALL, SMALL_HEADS, .key_heads = 6},
    {"scan/kda/6x64/small", time_scan, BATCH_SMALL, SMALL_HEADS, .key_heads = 6, .mixer = MIXER_KDA},
    {"scan/mamba/6x64/small", time_scan, BATCH_SMALL, SMALL_HEADS, .key_heads = 1, .mixer = MIXER_MAMBA},
    {"gates/gdn/6/small", time_gates, BATCH_SMALL, SMALL_HEADS},
    {"conv/1152/small", time_conv, BATCH_SMALL, 1152},
    {"attention/6on2x64/small", time_attention, BATCH_SMALL, SMALL_HEADS, .key_heads = 2},
    {"linear/gdn-in/384x1548/small", time_linear, BATCH_SMALL, 384, 1548},
    {"linear/attention-in/384x1024/small", time_linear, BATCH_SMALL, 384, 1024},
    {"linear/mixer-out/384x384/small", time_linear, BATCH_SMALL, 384, 384},
    {"linear/mlp-in/384x2560/small", time_linear, BATCH_SMALL, 384, 2560},
    {"linear/mlp-out/1280x384/small", time_linear, BATCH_SMALL, 1280, 384},
    {"linear/head/384x8192/small", time_linear, BATCH_SMALL, 384, 8192},
    {"loss/8192/small", time_loss, BATCH_SMALL, 8192},
    {"embed/384x8192/small", time_embed, BATCH_SMALL, 384, 8192},
    {"norm/384/small", time_norm, BATCH_SMALL, 384},
    {"gated-norm/6x64/small", time_gated_norm, BATCH_SMALL, SMALL_HEADS},
    {"rope/6x64/small", time_rope, BATCH_SMALL, SMALL_HEADS},
    {"swiglu/1280/small", time_swiglu, BATCH_SMALL, 1280},
    {"sum/384/small", time_sum, BATCH_SMALL, 384},
    {"experts/4of32/384x192/small", time_experts, BATCH_SMALL, 384, 192, .experts = 32, .top_k = 4, .gated = true},
    {"router/4of32/small", time_router, BATCH_SMALL, .experts = 32, .top_k = 4},
    {"sum-squares/2560x8000/small", time_sum_squares, BATCH_SMALL, 2560, 8000},
    {"adamw/2560x8000/small", time_adamw, BATCH_SMALL, 2560, 8000},
};

static const int32_t ragged_lengths[] = {
    554, 688,  1338, 605, 2734, 144,  873,  200, 631, 498, 497, 81,   724, 1246, 3567, 1532, 66,
    196, 1707, 231,  815, 150,  1456, 2151, 873, 871, 799, 346, 1169, 637, 746,  1082, 3471, 90,
};
/* clang-format on */

const size_t problem_count = COUNT(problems);

void use_batch(Timing *t, Batch batch) {
    static const struct {
        int32_t documents, longest;
    } sizes[] = {
        [BATCH_EVEN] = {8, 4096},  [BATCH_RAGGED] = {COUNT(ragged_lengths), 4096},
        [BATCH_LONG] = {1, 32768}, [BATCH_SLICE] = {1, 4096},
        [BATCH_SMALL] = {8, 512},  [BATCH_HALF] = {4, 4096},
    };
    const int32_t documents = sizes[batch].documents;
    int32_t starts[COUNT(ragged_lengths) + 1] = {0};
    for (int32_t d = 0; d < documents; d++) {
        const int32_t length = batch == BATCH_RAGGED ? ragged_lengths[d] : sizes[batch].longest;
        starts[d + 1] = starts[d] + length;
        t->causal_pairs += 0.5 * length * (length + 1);
    }
    t->tokens = starts[documents];
    void *block = arena_alloc(t->arena, borders_bytes(t->tokens));
    borders_fill(block, t->tokens, starts, documents, NULL, NULL);
    t->borders = borders_view(timing_upload(t, block, borders_bytes(t->tokens)), t->tokens, sizes[batch].longest);
}
