/* The options that most commands share. */
#include "options/table.h"

static const Option general[] = {
    {"model", OPTION_TEXT, NULL,
     "A Hugging Face directory or hub name, a config.json, a checkpoint directory or a safetensors file",
     .aliases = "hf-checkpoint", .placeholder = "PATH", .commands = COMMANDS_ALL},
    {"preset", OPTION_TEXT, NULL, "Start from a built-in run file", .placeholder = "NAME"},
    {"device", OPTION_TEXT, "auto", "Where to compute; auto takes a GPU if there is one", .choices = "auto cpu cuda"},
    {"threads", OPTION_INT, NULL, "CPU threads; by default one for each core that the process may use",
     .range = "[1, 4096]", .commands = COMMANDS_ALL},
    {"seed", OPTION_INT, "1234", "The seed of initial weights, data order, dropout and sampling",
     .range = RANGE_NOT_NEGATIVE, .traits = TRAIT_RUN | TRAIT_DATA},
    {"bf16", OPTION_SWITCH, NULL, "Compute in bfloat16, the default on a GPU", .excludes = "fp16 fp32"},
    {"fp16", OPTION_SWITCH, NULL, "Compute in float16", .excludes = "fp32"},
    {"fp32", OPTION_SWITCH, NULL, "Compute in float32, the default on a CPU"},
    {"json", OPTION_SWITCH, NULL, "Print the result as JSON",
     .commands = COMMAND_SCORE | COMMAND_GENERATE | COMMAND_PEEK | COMMAND_PLAN | COMMAND_CHECK},
};

const OptionTopic general_topics[] = {
    {"General", general, COUNT(general), COMMANDS_WITH_MODEL},
    {0},
};
