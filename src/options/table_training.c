/* The options of a training run. */
#include "options/table.h"

static const Option optimiser[] = {
    {"lr", OPTION_NUMBER, NULL, "The peak learning rate", .range = RANGE_NOT_NEGATIVE},
    {"train-iters", OPTION_INT, NULL, "The number of steps", .range = RANGE_SIZE},
};

const OptionTopic training_topics[] = {
    {"Optimiser and schedule", optimiser, COUNT(optimiser), COMMANDS_TRAINING, TRAIT_RUN},
    {0},
};
