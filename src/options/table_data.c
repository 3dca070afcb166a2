/* The options that turn files into rows of tokens. */
#include "options/table.h"

enum { COMMANDS_WITH_ROWS = COMMANDS_TRAINING | COMMAND_SCORE | COMMAND_GENERATE };

static const Option data[] = {
    {"data-path", OPTION_LIST, NULL,
     "Text, JSON, Parquet, folders of them, or .bin/.idx prefixes, with optional weights", .placeholder = "PATH"},
    {"seq-length", OPTION_INT, NULL, "Tokens in a row; by default the shorter of 4096 and the model's limit",
     .range = RANGE_SIZE, .aliases = "encoder-seq-length"},
    {"data-args-path", OPTION_TEXT, NULL, "A file that holds the words of --data-path", .placeholder = "FILE"},
    {"json-keys", OPTION_LIST, NULL, "The keys of a JSON line that hold text, each a document; by default text",
     .placeholder = "KEY", .commands = COMMANDS_WITH_ROWS | COMMAND_PREPARE},
};

static const Option training_data[] = {
    {"train-data-path", OPTION_LIST, NULL, "As --data-path, all of it for training", .placeholder = "PATH"},
    {"valid-data-path", OPTION_LIST, NULL, "As --data-path, all of it for validation", .placeholder = "PATH"},
    {"test-data-path", OPTION_LIST, NULL, "Data on which the loss is measured once, after the last step",
     .placeholder = "PATH", .traits = TRAIT_NONE},
    {"per-split-data-args-path", OPTION_TEXT, NULL,
     "A JSON file with the words of those three, as train, valid and test", .placeholder = "FILE",
     .traits = TRAIT_NONE},
    {"dataloader-type", OPTION_TEXT, "single", "Both take the rows in the order of Megatron's single",
     .choices = "single cyclic", .traits = TRAIT_NONE},
    {"split", OPTION_TEXT, "969,30,1",
     "The shares of --data-path for training, validation and test; --sft has no default split", .placeholder = "A,B,C"},
    {"mock-data", OPTION_SWITCH, NULL, "Train on random tokens"},
    {"sft", OPTION_SWITCH, NULL,
     "Pack whole documents into rows, as score always does; conversations, completions and masks imply it",
     .commands = COMMANDS_TRAINING | COMMAND_SCORE},
    {"long-documents", OPTION_TEXT, "error", "What --sft does with a document that is longer than a row",
     .choices = "error cut drop"},
    {"eod-mask-loss", OPTION_SWITCH, NULL, "Do not learn the token that follows the end of a document"},
    {"reset-position-ids", OPTION_SWITCH, NULL, "Count positions from 0 again after each end token"},
    {"reset-attention-mask", OPTION_SWITCH, NULL, "Let no attention or recurrent state pass an end token"},
    {"dataloader-inter-document-masking", OPTION_SWITCH, NULL,
     "Restart attention, state and positions at each stored document, with or without an end token"},
    {"mid-level-dataset-surplus", OPTION_NUMBER, "0.005",
     "The share of spare rows that each source of a blend prepares", .range = RANGE_FRACTION},
    {"data-cache-path", OPTION_TEXT, NULL,
     "Where tokens and their order are kept; by default braid/ in the user's cache folder", .placeholder = "DIR",
     .traits = TRAIT_NONE},
    {"rows", OPTION_INT, "4", "How many rows to show", .range = RANGE_SIZE, .commands = COMMAND_PEEK,
     .traits = TRAIT_NONE},
};

static const Option prepare[] = {
    {"input", OPTION_LIST, NULL, "Text, JSON, Parquet, folders of them, or patterns such as 'part-*'",
     .placeholder = "PATH"},
    {"output-prefix", OPTION_TEXT, NULL, "Write PREFIX_KEY_document.bin and .idx for each of --json-keys",
     .placeholder = "PREFIX"},
    {"append-eod", OPTION_SWITCH, NULL, "End each document with the tokenizer's end token"},
    {"workers", OPTION_INT, NULL, "Threads that tokenise; by default --threads", .range = "[1, 4096]"},
    {"partitions", OPTION_INT, "1", "Deal the documents out to so many parts, and write those one after another",
     .range = "[1, 4096]"},
    {"keep-sequential-samples", OPTION_SWITCH, NULL, "Keep the documents in order, whatever --partitions is"},
};

static const Option tokenizer[] = {
    {"tokenizer-model", OPTION_TEXT, NULL, "A tokenizer's file, its directory or a hub name; by default the model's",
     .placeholder = "PATH"},
    {"tokenizer-type", OPTION_TEXT, NULL, "The kind of tokenizer; by default what its files suggest",
     .choices = "HuggingFaceTokenizer NullTokenizer GPT2BPETokenizer SentencePieceTokenizer GPTSentencePieceTokenizer "
                "Llama2Tokenizer TikTokenizer"},
    {"vocab-file", OPTION_TEXT, NULL, "The vocab.json of GPT2BPETokenizer", .placeholder = "FILE",
     .traits = TRAIT_NONE},
    {"merge-file", OPTION_TEXT, NULL, "Its merges.txt", .placeholder = "FILE", .traits = TRAIT_NONE},
    {"tiktoken-pattern", OPTION_TEXT, "v2", "How TikTokenizer cuts text into words", .choices = "v1 v2"},
    {"tiktoken-num-special-tokens", OPTION_INT, "1000", "How many of its first ids are special tokens",
     .range = "[1, 65536]"},
    {"tokenizer-special-tokens", OPTION_LIST, NULL,
     "The first special tokens of TikTokenizer, or more for GPT2BPETokenizer", .aliases = "tiktoken-special-tokens",
     .placeholder = "TOKEN"},
    {"vocab-size", OPTION_INT, NULL, "The number of token ids; by default the tokenizer's", .range = RANGE_SIZE,
     .traits = TRAIT_MODEL | TRAIT_SHAPE},
    {"null-tokenizer-eod-id", OPTION_INT, NULL, "The id that ends a document under NullTokenizer",
     .range = RANGE_SIZE_OR_ZERO},
    {"null-tokenizer-pad-id", OPTION_INT, "-1", "Its pad token, which is not learnt; -1 is none",
     .range = "[-1, 2147483647]"},
    {"allow-ambiguous-pad-tokens", OPTION_SWITCH, NULL,
     "Treat the pad token as padding even if it has another special use", .commands = COMMANDS_TRAINING},
    {"tokenizer-hf-no-include-special-tokens", OPTION_SWITCH, NULL,
     "Leave out what the tokenizer puts around a text, such as a BOS",
     .commands = COMMANDS_WITH_ROWS | COMMAND_PREPARE},
    {"chat-template", OPTION_TEXT, NULL,
     "A Jinja file, or a model whose chat template to use in place of the tokenizer's; it is saved with the model",
     .aliases = "chat-template-path", .placeholder = "PATH", .traits = TRAIT_NONE},
    {"chat-template-kwargs", OPTION_TEXT, NULL, "A JSON object of variables for the chat template",
     .aliases = "apply-chat-template-kwargs", .placeholder = "JSON"},
};

const OptionTopic data_topics[] = {
    {"Data", data, COUNT(data), COMMANDS_WITH_ROWS, TRAIT_DATA},
    {"Training data", training_data, COUNT(training_data), COMMANDS_TRAINING, TRAIT_DATA},
    {"Preparing data", prepare, COUNT(prepare), COMMAND_PREPARE},
    {"Tokenizer", tokenizer, COUNT(tokenizer), COMMANDS_ALL, TRAIT_DATA},
    {0},
};
