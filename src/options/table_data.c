/* The options that turn files into rows of tokens. */
#include "options/table.h"

enum { COMMANDS_WITH_ROWS = COMMANDS_TRAINING | COMMAND_SCORE | COMMAND_GENERATE };

static const Option data[] = {
    {"data-path", OPTION_LIST, NULL, "Text, JSON Lines, folders of them, or .bin/.idx prefixes, with optional weights",
     .placeholder = "PATH"},
    {"seq-length", OPTION_INT, NULL, "Tokens in a row; by default the shorter of 4096 and the model's limit",
     .range = RANGE_SIZE},
};

static const Option tokenizer[] = {
    {"tokenizer-model", OPTION_TEXT, NULL, "A tokenizer.json, its directory or a hub name; by default the model's",
     .placeholder = "PATH"},
    {"tokenizer-type", OPTION_TEXT, NULL, "The kind of tokenizer", .choices = "HuggingFaceTokenizer NullTokenizer"},
    {"vocab-size", OPTION_INT, NULL, "The number of token ids; by default the tokenizer's", .range = RANGE_SIZE,
     .traits = TRAIT_MODEL | TRAIT_SHAPE},
    {"null-tokenizer-eod-id", OPTION_INT, NULL, "The id that ends a document under NullTokenizer",
     .range = RANGE_SIZE_OR_ZERO},
};

const OptionTopic data_topics[] = {
    {"Data", data, COUNT(data), COMMANDS_WITH_ROWS, TRAIT_DATA},
    {"Tokenizer", tokenizer, COUNT(tokenizer), COMMANDS_ALL, TRAIT_DATA},
    {0},
};
