/* The options of the commands that use a trained model. */
#include "options/table.h"

static const Option generation[] = {
    {"prompt", OPTION_TEXT, NULL, "The text to continue"},
    {"temperature", OPTION_NUMBER, "1", "Divides the logits before sampling; 0 is greedy", .range = RANGE_NOT_NEGATIVE},
};

const OptionTopic inference_topics[] = {
    {"Generation", generation, COUNT(generation), COMMAND_GENERATE},
    {0},
};
