/* The options of the commands that use a model without training it. */
#include "options/table.h"

static const Option score[] = {
    {"grads", OPTION_TEXT, NULL, "Write the gradient of the loss to this safetensors file", .placeholder = "FILE"},
    {"return-routed-experts", OPTION_SWITCH, NULL, "Add to the JSON the experts that each token took in each E layer",
     .commands = COMMAND_SCORE | COMMAND_GENERATE},
};

static const Option generate[] = {
    {"prompt", OPTION_TEXT, NULL, "The text to continue; or name a file of prompts with --data-path",
     .placeholder = "TEXT"},
    {"chat", OPTION_SWITCH, NULL, "Make each text the user's message, and apply the chat template"},
    {"max-new-tokens", OPTION_INT, "256", "The most tokens to add; the default yields to a model's learned positions",
     .range = "[0, 16777216]"},
    {"temperature", OPTION_NUMBER, "1", "Divides the logits; 0 is greedy", .range = RANGE_NOT_NEGATIVE},
    {"top-k", OPTION_INT, "0", "Sample from this many likeliest tokens; 0 is all", .range = RANGE_SIZE_OR_ZERO},
    {"top-p", OPTION_NUMBER, "1", "Sample from the likeliest tokens that have this much probability",
     .range = "(0, 1]"},
    {"ignore-eos", OPTION_SWITCH, NULL, "Go on past an end token"},
    {"stop", OPTION_LIST, NULL, "Strings that end the text, and are left out of it", .placeholder = "TEXT"},
    {"stop-token-ids", OPTION_LIST, NULL, "Tokens that end it, beside the model's own", .placeholder = "ID"},
    {"num-samples", OPTION_INT, "1", "Continuations of each prompt, which share its prefill", .range = "[1, 65536]"},
    {"max-batch-size", OPTION_INT, "16", "The most continuations at a time; in rl, by default as many as fit",
     .range = "[1, 4096]", .commands = COMMAND_GENERATE | COMMAND_RL},
};

static const Option convert[] = {
    {"output", OPTION_TEXT, NULL, "The directory that convert creates, or the page that report writes",
     .placeholder = "PATH", .commands = COMMAND_CONVERT | COMMAND_REPORT},
    {"to", OPTION_TEXT, "hf", "The format", .choices = "hf megatron"},
    {"megatron-model", OPTION_TEXT, NULL,
     "Which of Megatron's models is to load it; by default hybrid, unless a GPT model saved it",
     .choices = "hybrid gpt"},
    {"mtp-spelling", OPTION_TEXT, "transformer_layer",
     "An MTP depth's inner module in a Megatron checkpoint; NVIDIA's hybrid model wants mtp_model_layer",
     .choices = "transformer_layer mtp_model_layer"},
};

const OptionTopic inference_topics[] = {
    {"Scoring", score, COUNT(score), COMMAND_SCORE},
    {"Generating", generate, COUNT(generate), COMMAND_GENERATE},
    {"Converting", convert, COUNT(convert), COMMAND_CONVERT},
    {0},
};
