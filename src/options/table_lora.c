/* The options of low-rank adapters. */
#include "options/table.h"

static const Option lora[] = {
    {"lora-rank", OPTION_INT, "0", "Freeze the model and train adapters of this rank; 0 trains the whole model",
     .range = "[0, 65536]"},
    {"lora-alpha", OPTION_NUMBER, "16", "An adapter's product is multiplied by this over the rank",
     .range = RANGE_POSITIVE},
    {"target-modules", OPTION_LIST, NULL,
     "The linear maps to adapt, by PEFT's or Megatron's names, such as q_proj or linear_qkv; by default all-linear",
     .aliases = "lora-target-modules", .placeholder = "NAME"},
    {"exclude-modules", OPTION_LIST, NULL, "The maps among those to leave alone, such as '*.experts.*'",
     .aliases = "lora-exclude-modules", .placeholder = "NAME"},
    {"lora-dropout", OPTION_NUMBER, "0", "Only 0: adapters have no dropout", .range = RANGE_BELOW_ONE},
    {"base-model", OPTION_TEXT, NULL, "If --model is an adapter: the model under it, in place of the one that it names",
     .placeholder = "PATH", .commands = COMMANDS_WITH_MODEL, .traits = TRAIT_NONE},
};

const OptionTopic lora_topics[] = {
    {"LoRA", lora, COUNT(lora), COMMANDS_UPDATING, TRAIT_RUN},
    {0},
};
