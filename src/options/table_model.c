/* The options that describe a model. Megatron's defaults describe GPT-2, and braid keeps them. */
#include "options/table.h"

enum { SHAPE = TRAIT_MODEL | TRAIT_SHAPE };

#define RANGE_WIDTH "[1, 1048576]"
#define RANGE_EXPERTS "[1, 16384]"
#define RANGE_HEADS "[1, 8192]"
#define RANGE_HEAD_SIZE "[1, 1024]"
#define RANGE_TAPS "[1, 16]"
#define SOFTMAX_TYPES "vanilla off-by-one learnable"

static const Option stack[] = {
    {"hybrid-layer-pattern", OPTION_TEXT, NULL,
     "The layers, a letter each: M Mamba-2, G Gated DeltaNet, K KDA, * attention, + MLA, W C H DeepSeek-V4's "
     "attention, - MLP, E experts",
     .placeholder = "PATTERN", .aliases = "hybrid-override-pattern"},
    {"num-layers", OPTION_INT, NULL, "Without a pattern: this many blocks of attention and an MLP",
     .range = "[1, 4096]", .aliases = "encoder-num-layers"},
    {"moe-layer-freq", OPTION_TEXT, "1",
     "Without a pattern: --num-experts go to the first of every N blocks, or to those that a list marks with 1",
     .placeholder = "N|LIST"},
    {"experimental-attention-variant", OPTION_TEXT, NULL, "Without a pattern: the kind of the linear blocks",
     .choices = "gdn gated_delta_net kda", .aliases = "linear-attention-type"},
    {"linear-attention-freq", OPTION_TEXT, NULL,
     "Without a pattern: all blocks are linear but every Nth; or a list with 1 for those that are",
     .placeholder = "N|LIST"},
    {"hidden-size", OPTION_INT, NULL, "The width of the residual stream", .range = RANGE_WIDTH},
    {"make-vocab-size-divisible-by", OPTION_INT, "128", "Pad a new model's vocabulary to a multiple of this",
     .range = RANGE_WIDTH, .traits = TRAIT_NONE},
    {"padded-vocab-size", OPTION_INT, NULL, "The embedding's rows; by default the vocabulary, padded",
     .range = RANGE_SIZE},
    {"untie-embeddings-and-output-weights", OPTION_SWITCH, NULL, "Give the output layer weights of its own"},
    {"normalization", OPTION_TEXT, "LayerNorm", "The kind of norm", .choices = "LayerNorm RMSNorm"},
    {"norm-epsilon", OPTION_NUMBER, "1e-5", "Added to a norm's mean square", .range = RANGE_POSITIVE,
     .aliases = "layernorm-epsilon"},
    {"apply-layernorm-1p", OPTION_SWITCH, NULL, "A norm's gain is 1 + its weight"},
    {"disable-bias-linear", OPTION_SWITCH, NULL,
     "No biases in attention and MLPs, but for those that --add flags name"},
    {"add-qkv-bias", OPTION_SWITCH, NULL, "Biases on attention's input projection"},
    {"add-attention-output-bias", OPTION_SWITCH, NULL, "A bias on attention's output projection"},
    {"add-mlp-bias", OPTION_SWITCH, NULL, "Biases in the MLPs"},
    {"fp32-residual-connection", OPTION_SWITCH, NULL, "Keep the residual stream in float32", .traits = TRAIT_MODEL},
    {"hidden-dropout", OPTION_NUMBER, "0.1", "Dropout after the embedding and each layer", .range = RANGE_BELOW_ONE,
     .traits = TRAIT_MODEL},
    {"init-method-std", OPTION_NUMBER, "0.02", "The standard deviation of fresh weights", .range = RANGE_NOT_NEGATIVE,
     .traits = TRAIT_MODEL},
    {"embedding-init-method-std", OPTION_NUMBER, NULL, "The same for embeddings; by default --init-method-std",
     .range = RANGE_NOT_NEGATIVE, .traits = TRAIT_MODEL},
};

static const Option mlp[] = {
    {"ffn-hidden-size", OPTION_INT, NULL, "The inner width; by default 4 times --hidden-size, or 8/3 with --swiglu",
     .range = RANGE_WIDTH},
    {"swiglu", OPTION_SWITCH, NULL, "A gated MLP with SiLU, in place of GELU", .excludes = "squared-relu"},
    {"squared-relu", OPTION_SWITCH, NULL, "Squared ReLU in place of GELU"},
    {"activation-func-clamp-value", OPTION_NUMBER, NULL, "Clamp both halves of SwiGLU's input to this",
     .range = RANGE_POSITIVE},
};

static const Option attention[] = {
    {"num-attention-heads", OPTION_INT, NULL, "Query heads", .range = RANGE_HEADS},
    {"kv-channels", OPTION_INT, NULL, "The size of a head; by default --hidden-size over the heads",
     .range = RANGE_HEAD_SIZE},
    {"group-query-attention", OPTION_SWITCH, NULL, "Share keys and values between query heads", .traits = TRAIT_MODEL},
    {"num-query-groups", OPTION_INT, "1", "Key and value heads, with --group-query-attention", .range = RANGE_HEADS},
    {"qk-layernorm", OPTION_SWITCH, NULL, "A norm on each head of the queries and keys; in MLA, on the latents"},
    {"attention-output-gate", OPTION_SWITCH, NULL, "A sigmoid gate on attention's output"},
    {"attention-value-head-dim", OPTION_INT, NULL, "The size of a value head; by default --kv-channels",
     .range = RANGE_HEAD_SIZE},
    {"attention-value-scale", OPTION_NUMBER, "1", "Multiply the values by this", .range = RANGE_POSITIVE},
    {"softmax-type", OPTION_TEXT, "vanilla", "A sink in the softmax's denominator: none, 1, or learnt for each head",
     .choices = SOFTMAX_TYPES},
    {"attention-dropout", OPTION_NUMBER, "0.1", "Dropout of attention's weights", .range = RANGE_BELOW_ONE,
     .traits = TRAIT_MODEL},
};

static const Option windows[] = {
    {"window-size", OPTION_TEXT, NULL, "A token sees only itself and the L before it", .placeholder = "L,0"},
    {"window-attn-skip-freq", OPTION_TEXT, NULL, "Every Nth layer has no window; or a list with 1 for those that have",
     .placeholder = "N|LIST"},
    {"window-attn-by-block", OPTION_SWITCH, NULL,
     "That flag counts blocks of two layers, as it does without a pattern"},
    {"window-attn-in-mtp", OPTION_SWITCH, NULL, "Attention in an MTP block has the window, whatever that flag says"},
    {"window-num-query-groups", OPTION_INT, NULL, "In place of --num-query-groups in layers with a window",
     .range = RANGE_HEADS},
    {"window-rotary-base", OPTION_NUMBER, NULL, "In place of --rotary-base in layers with a window",
     .range = "(1, inf)"},
    {"window-softmax-type", OPTION_TEXT, NULL, "In place of --softmax-type in layers with a window",
     .choices = SOFTMAX_TYPES},
};

static const Option latent[] = {
    {"multi-latent-attention", OPTION_SWITCH, NULL, "Without a pattern, the blocks' attention is MLA; + implies it"},
    {"q-lora-rank", OPTION_INT, NULL,
     "The width of the queries' latent; by default none, or in W C H --hidden-size / 4", .range = RANGE_WIDTH},
    {"kv-lora-rank", OPTION_INT, "32", "The width of the latent of keys and values", .range = RANGE_WIDTH},
    {"qk-head-dim", OPTION_INT, "128", "The channels of a query or key head that do not turn", .range = "[1, 768]"},
    {"qk-pos-emb-head-dim", OPTION_INT, "64", "Those that turn", .range = "[1, 256]"},
    {"v-head-dim", OPTION_INT, "128", "The size of a value head", .range = RANGE_HEAD_SIZE},
    {"rope-type", OPTION_TEXT, "yarn", "How they turn, whatever --position-embedding-type says",
     .choices = "yarn rope none"},
    {"mla-rotary-halves", OPTION_SWITCH, NULL, "Turn the two halves together, not neighbouring channels"},
    {"mla-norm-epsilon", OPTION_NUMBER, NULL, "That of the latents' norms; by default --norm-epsilon",
     .range = RANGE_POSITIVE},
    {"gated-attention-proj-granularity", OPTION_TEXT, "elementwise",
     "With --attention-output-gate: a gate for each channel, or for each head", .choices = "elementwise headwise"},
};

static const Option compressed[] = {
    {"csa-window-size", OPTION_INT, "128", "The latest tokens that a query sees, its own included",
     .range = RANGE_WIDTH},
    {"csa-compress-ratio", OPTION_INT, "4", "C: the tokens for each compressed entry", .range = "[1, 4096]"},
    {"hca-compress-ratio", OPTION_INT, "128", "H: the same", .range = "[1, 4096]"},
    {"csa-compress-rotary-base", OPTION_NUMBER, "40000", "In place of --rotary-base in C and H", .range = "(1, inf)"},
    {"dsa-indexer-n-heads", OPTION_INT, NULL, "C: the indexer's heads", .range = RANGE_HEADS},
    {"dsa-indexer-head-dim", OPTION_INT, NULL, "C: the size of one", .range = RANGE_HEAD_SIZE},
    {"dsa-indexer-topk", OPTION_INT, NULL, "C: the entries that it picks for each query", .range = RANGE_WIDTH},
    {"o-groups", OPTION_INT, "8", "Runs of the heads' channels that are projected down apart", .range = RANGE_HEADS},
    {"o-lora-rank", OPTION_INT, "1024", "The width that each run is projected to", .range = "[1, 65536]"},
};

static const Option streams[] = {
    {"enable-hyper-connections", OPTION_SWITCH, NULL, "Several residual streams, which each layer mixes"},
    {"num-residual-streams", OPTION_INT, "4", "How many", .range = "[1, 32]"},
    {"mhc-sinkhorn-iterations", OPTION_INT, "20", "Rounds that make the mixing matrix's rows and columns sum to 1",
     .range = "[1, 256]"},
    {"mhc-epsilon", OPTION_NUMBER, "1e-6", "Added to the streams' weights, and to those sums", .range = RANGE_POSITIVE},
};

static const Option positions[] = {
    {"position-embedding-type", OPTION_TEXT, "learned_absolute", "How attention knows positions",
     .choices = "learned_absolute rope yarn none"},
    {"max-position-embeddings", OPTION_INT, NULL, "The longest sequence that the model is for; by default --seq-length",
     .range = RANGE_SIZE, .traits = TRAIT_MODEL},
    {"rotary-base", OPTION_NUMBER, "10000", "The base of the rotary frequencies", .range = "(1, inf)"},
    {"rotary-percent", OPTION_NUMBER, "1", "The share of a head's channels that turn", .range = "(0, 1]"},
    {"rotary-interleaved", OPTION_SWITCH, NULL, "Turn neighbouring channels together, not the two halves"},
    {"rotary-seq-len-interpolation-factor", OPTION_NUMBER, "1", "Divide positions by this", .range = "[1, inf)"},
    {"use-rope-scaling", OPTION_SWITCH, NULL, "Scale the frequencies as Llama 3 does"},
    {"rope-scaling-factor", OPTION_NUMBER, "8", "Llama 3: by how much low frequencies are slowed",
     .range = RANGE_POSITIVE},
    {"rope-low-freq-factor", OPTION_NUMBER, "1", "Llama 3: pairs with fewer turns are slowed fully",
     .range = RANGE_POSITIVE},
    {"rope-high-freq-factor", OPTION_NUMBER, "4", "Llama 3: pairs with more turns are not slowed",
     .range = RANGE_POSITIVE},
    {"original-max-position-embeddings", OPTION_INT, NULL,
     "The length before scaling; by default 8192 for Llama 3's and 4096 for YaRN", .range = RANGE_SIZE,
     .aliases = "yarn-original-max-position-embeddings"},
    {"rotary-scaling-factor", OPTION_NUMBER, "1", "YaRN: by how much the context is stretched",
     .range = RANGE_POSITIVE},
    {"yarn-beta-fast", OPTION_NUMBER, "32", "YaRN: pairs with more turns are not slowed", .range = RANGE_POSITIVE,
     .aliases = "beta-fast"},
    {"yarn-beta-slow", OPTION_NUMBER, "1", "YaRN: pairs with fewer turns are slowed fully", .range = RANGE_POSITIVE,
     .aliases = "beta-slow"},
    {"yarn-no-truncate", OPTION_SWITCH, NULL, "YaRN: do not round the ends of the ramp to whole pairs",
     .aliases = "no-yarn-correction-range-round-to-int"},
    {"mscale", OPTION_NUMBER, "1", "YaRN: the weight of the correction to magnitudes", .range = RANGE_NOT_NEGATIVE},
    {"mscale-all-dim", OPTION_NUMBER, "0", "YaRN: the same, in the divisor", .range = RANGE_NOT_NEGATIVE},
    {"yarn-attention-factor", OPTION_NUMBER, NULL, "YaRN: the magnitude itself, in place of the two above",
     .range = RANGE_POSITIVE},
};

static const Option delta[] = {
    {"linear-num-key-heads", OPTION_INT, "16", "Query and key heads", .range = RANGE_HEADS},
    {"linear-num-value-heads", OPTION_INT, "32", "Value heads, a multiple of the key heads", .range = RANGE_HEADS},
    {"linear-key-head-dim", OPTION_INT, "128", "The size of a key head", .range = RANGE_HEAD_SIZE},
    {"linear-value-head-dim", OPTION_INT, "128", "The size of a value head", .range = RANGE_HEAD_SIZE},
    {"linear-conv-kernel-dim", OPTION_INT, "4", "The width of the short convolution", .range = RANGE_TAPS},
    {"linear-plain-out-norm", OPTION_SWITCH, NULL, "Exempt the output norm from --apply-layernorm-1p, as Qwen3.5 does"},
    {"kda-low-rank-gates", OPTION_SWITCH, NULL, "KDA: the decay and the output gate pass through one head's width"},
    {"kda-lower-bound", OPTION_NUMBER, NULL, "KDA: the log-decay is a sigmoid between this and 0",
     .range = "[-1e30, 0)"},
    {"kda-safe-gate", OPTION_SWITCH, NULL, "KDA: insist on a --kda-lower-bound of at least -5", .traits = TRAIT_MODEL},
};

static const Option mamba[] = {
    {"mamba-num-heads", OPTION_INT, NULL, "Heads; by default twice --hidden-size over --mamba-head-dim",
     .range = RANGE_HEADS},
    {"mamba-head-dim", OPTION_INT, "64", "The size of a head", .range = RANGE_HEAD_SIZE},
    {"mamba-state-dim", OPTION_INT, "128", "The size of B and C, and so the rows of a head's state",
     .range = RANGE_HEAD_SIZE},
    {"mamba-num-groups", OPTION_INT, "8", "Groups of heads that share B and C", .range = RANGE_HEADS},
    {"mamba-conv-kernel-dim", OPTION_INT, "4", "The width of the short convolution", .range = RANGE_TAPS},
    {"disable-mamba-conv-bias", OPTION_SWITCH, NULL, "No bias in the convolution"},
    {"add-mamba-bias", OPTION_SWITCH, NULL, "Biases on the input and output projections"},
    {"mamba-dt-limit-min", OPTION_NUMBER, "0", "Clamp the step from below", .range = RANGE_NOT_NEGATIVE},
    {"mamba-dt-limit-max", OPTION_NUMBER, NULL, "Clamp the step from above", .range = RANGE_POSITIVE},
    {"mamba-norm-groups", OPTION_INT, NULL, "The gated norm's groups; by default --mamba-num-groups",
     .range = RANGE_HEADS},
    {"mamba-norm-epsilon", OPTION_NUMBER, "1e-5", "The gated norm's epsilon", .range = RANGE_POSITIVE},
};

static const Option prediction[] = {
    {"mtp-num-layers", OPTION_INT, NULL, "The depths; 0 switches a loaded model's off and carries their weights along",
     .range = "[0, 64]"},
    {"mtp-hybrid-override-pattern", OPTION_TEXT, NULL, "The layers of a depth, for a pattern that has no /",
     .placeholder = "PATTERN", .traits = SHAPE},
    {"mtp-stored-layers", OPTION_INT, NULL, "The depths that have weights, used or not; by default those in use",
     .range = "[0, 64]", .traits = SHAPE},
    {"mtp-loss-scaling-factor", OPTION_NUMBER, "0.1", "The weight of the depths' mean loss",
     .range = RANGE_NOT_NEGATIVE},
    {"mtp-use-repeated-layer", OPTION_SWITCH, NULL, "One set of weights serves every depth"},
    {"mtp-detach-heads", OPTION_SWITCH, NULL, "Their loss trains nothing but their own weights"},
};

static const Option experts[] = {
    {"num-experts", OPTION_INT, NULL, "The experts of an E layer", .range = RANGE_EXPERTS},
    {"moe-router-topk", OPTION_INT, "2", "The experts that each token takes", .range = RANGE_EXPERTS},
    {"moe-ffn-hidden-size", OPTION_INT, NULL, "An expert's inner width; by default --ffn-hidden-size",
     .range = RANGE_WIDTH},
    {"moe-shared-expert-intermediate-size", OPTION_INT, NULL, "The inner width of an MLP that every token takes too",
     .range = "[0, 1048576]"},
    {"moe-shared-expert-gate", OPTION_SWITCH, NULL, "A sigmoid gate on the shared expert"},
    {"moe-latent-size", OPTION_INT, NULL, "Project to this width for the routed experts, and back",
     .range = RANGE_WIDTH},
    {"moe-router-score-function", OPTION_TEXT, "softmax", "How the router's logits become scores",
     .choices = "softmax sigmoid sqrtsoftplus"},
    {"moe-router-pre-softmax", OPTION_SWITCH, NULL, "Weight experts by their softmax over all, not over the chosen",
     .traits = TRAIT_MODEL},
    {"moe-router-norm-topk-prob", OPTION_SWITCH, NULL,
     "Divide the chosen scores by their sum, or with =false do not; by default yes, unless pre-softmax or top-1"},
    {"moe-router-topk-scaling-factor", OPTION_NUMBER, "1", "Multiplies the chosen experts' weights",
     .range = RANGE_POSITIVE},
    {"moe-router-num-groups", OPTION_INT, NULL, "Cut the experts into this many groups", .range = RANGE_EXPERTS},
    {"moe-router-group-topk", OPTION_INT, NULL, "A token chooses within this many best groups", .range = RANGE_EXPERTS},
    {"moe-router-group-score-topk", OPTION_INT, NULL,
     "A group is worth the sum of this many best experts; by default top-k over group top-k", .range = RANGE_EXPERTS},
    {"moe-router-enable-expert-bias", OPTION_SWITCH, NULL, "Steer the choice by a bias that evens out the load"},
    {"moe-n-hash-layers", OPTION_INT, "0",
     "E layers among this many first layers take experts from a table by token id", .range = RANGE_SIZE_OR_ZERO},
};

static const Option balance[] = {
    {"moe-router-bias-update-rate", OPTION_NUMBER, "1e-3", "How far a step moves the expert bias; 0 freezes it",
     .range = RANGE_NOT_NEGATIVE},
    {"moe-router-load-balancing-type", OPTION_LIST, "aux_loss", "Balance over each micro-batch, row or step",
     .choices = "aux_loss seq_aux_loss global_aux_loss none"},
    {"moe-aux-loss-coeff", OPTION_LIST, "0", "The weight of each of those losses", .placeholder = "X"},
    {"moe-z-loss-coeff", OPTION_NUMBER, "0", "The weight of the loss on the size of router logits",
     .range = RANGE_NOT_NEGATIVE},
    {"moe-per-layer-logging", OPTION_SWITCH, NULL, "Log these losses for each layer too", .traits = TRAIT_MODEL},
};

const OptionTopic model_topics[] = {
    {"Model", stack, COUNT(stack), COMMANDS_WITH_MODEL, SHAPE},
    {"MLP", mlp, COUNT(mlp), COMMANDS_WITH_MODEL, SHAPE},
    {"Attention", attention, COUNT(attention), COMMANDS_WITH_MODEL, SHAPE},
    {"Sliding windows", windows, COUNT(windows), COMMANDS_WITH_MODEL, SHAPE},
    {"Multi-head latent attention", latent, COUNT(latent), COMMANDS_WITH_MODEL, SHAPE},
    {"DeepSeek-V4's attention", compressed, COUNT(compressed), COMMANDS_WITH_MODEL, SHAPE},
    {"Hyper-connections", streams, COUNT(streams), COMMANDS_WITH_MODEL, SHAPE},
    {"Positions", positions, COUNT(positions), COMMANDS_WITH_MODEL, SHAPE},
    {"Gated DeltaNet and KDA", delta, COUNT(delta), COMMANDS_WITH_MODEL, SHAPE},
    {"Mamba-2", mamba, COUNT(mamba), COMMANDS_WITH_MODEL, SHAPE},
    {"Experts", experts, COUNT(experts), COMMANDS_WITH_MODEL, SHAPE},
    {"Balancing experts", balance, COUNT(balance), COMMANDS_WITH_MODEL, TRAIT_MODEL | TRAIT_RUN},
    {"Multi-token prediction", prediction, COUNT(prediction), COMMANDS_WITH_MODEL, TRAIT_MODEL},
    {0},
};
