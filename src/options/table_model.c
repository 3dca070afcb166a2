/* The options that describe a model. */
#include "options/table.h"

static const Option shape[] = {
    {"hybrid-layer-pattern", OPTION_TEXT, NULL, "The layers, a letter each", .placeholder = "PATTERN",
     .aliases = "hybrid-override-pattern"},
    {"hidden-size", OPTION_INT, NULL, "The width of the residual stream", .range = RANGE_SIZE},
};

const OptionTopic model_topics[] = {
    {"Model", shape, COUNT(shape), COMMANDS_WITH_MODEL, TRAIT_MODEL | TRAIT_SHAPE},
    {0},
};
