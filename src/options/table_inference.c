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
    {"max-new-tokens", OPTION_INT, "256", "The most tokens to add; the default yields to a model's learned positions",
     .range = "[0, 16777216]"},
    {"temperature", OPTION_NUMBER, "1", "Divides the logits; 0 is greedy", .range = RANGE_NOT_NEGATIVE},
    {"top-k", OPTION_INT, "0", "Sample from this many likeliest tokens; 0 is all", .range = RANGE_SIZE_OR_ZERO},
    {"top-p", OPTION_NUMBER, "1", "Sample from the likeliest tokens that have this much probability",
     .range = "(0, 1]"},
    {"ignore-eos", OPTION_SWITCH, NULL, "Go on past an end token"},
    {"max-batch-size", OPTION_INT, "16", "The most prompts to continue at a time", .range = "[1, 4096]"},
};

static const Option convert[] = {
    {"output", OPTION_TEXT, NULL, "The directory to create", .placeholder = "DIR"},
    {"to", OPTION_TEXT, "hf", "The format", .choices = "hf"},
};

const OptionTopic inference_topics[] = {
    {"Scoring", score, COUNT(score), COMMAND_SCORE},
    {"Generating", generate, COUNT(generate), COMMAND_GENERATE},
    {"Converting", convert, COUNT(convert), COMMAND_CONVERT},
    {0},
};
