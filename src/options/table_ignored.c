/* Megatron's flags that pick an implementation and leave the mathematics alone. */
#include "options/table.h"

static const char no_effect[] = "Has no effect";

static const Option ignored[] = {
    {"calculate-per-token-loss", OPTION_SWITCH, NULL,
     "Has no effect: the loss is always the mean over the step's tokens"},
    {"use-mcore-models", OPTION_SWITCH, NULL, no_effect},
    {"use-flash-attn", OPTION_SWITCH, NULL, no_effect},
    {"is-hybrid-model", OPTION_SWITCH, NULL, no_effect},
    {"enable-experimental", OPTION_SWITCH, NULL, no_effect},
    {"deterministic-mode", OPTION_SWITCH, NULL, no_effect},
    {"no-masked-softmax-fusion", OPTION_SWITCH, NULL, no_effect},
    {"no-bias-gelu-fusion", OPTION_SWITCH, NULL, no_effect},
    {"no-bias-swiglu-fusion", OPTION_SWITCH, NULL, no_effect},
    {"no-bias-dropout-fusion", OPTION_SWITCH, NULL, no_effect},
    {"no-rope-fusion", OPTION_SWITCH, NULL, no_effect},
    {"no-persist-layer-norm", OPTION_SWITCH, NULL, no_effect},
    {"no-gradient-accumulation-fusion", OPTION_SWITCH, NULL, no_effect},
    {"cross-entropy-loss-fusion", OPTION_SWITCH, NULL, no_effect},
    {"attention-softmax-in-fp32", OPTION_SWITCH, NULL, no_effect},
    {"accumulate-allreduce-grads-in-fp32", OPTION_SWITCH, NULL, no_effect},
    {"moe-grouped-gemm", OPTION_SWITCH, NULL, no_effect},
    {"moe-permute-fusion", OPTION_SWITCH, NULL, no_effect},
    {"moe-router-fusion", OPTION_SWITCH, NULL, no_effect},
    {"transformer-impl", OPTION_TEXT, NULL, no_effect},
    {"attention-backend", OPTION_TEXT, NULL, no_effect},
    {"moe-token-dispatcher-type", OPTION_TEXT, NULL, no_effect},
    {"distributed-backend", OPTION_TEXT, NULL, no_effect},
    {"spec", OPTION_LIST, NULL, no_effect},
    {"cp-comm-type", OPTION_LIST, NULL, no_effect},
};

const OptionTopic ignored_topics[] = {
    {"Accepted from Megatron and ignored", ignored, COUNT(ignored), COMMANDS_WITH_MODEL, TRAIT_IGNORED},
    {0},
};
