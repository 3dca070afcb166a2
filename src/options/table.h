/* How an option is declared. Each table_*.c holds the topics of one part of braid. */
#pragma once

#include "options/options.h"

typedef enum OptionType {
    OPTION_SWITCH, /* off unless its default is "true" */
    OPTION_INT,
    OPTION_NUMBER,
    OPTION_TEXT,
    OPTION_LIST, /* of texts; as a flag it takes every word up to the next flag */
} OptionType;

/* Flags of Megatron's that share a fate and its reason. They are words, by what they take: nothing, a value or a list.
 * A refused one may be written NAME=VALUE, with its harmless value. */
typedef struct FlagGroup {
    const char *reason;
    unsigned traits; /* beside TRAIT_IGNORED or TRAIT_REFUSED */
    const char *switches, *values, *lists;
} FlagGroup;

/* The first four fields are given in order, the rest by name. Several words in one string are parted by spaces. */
typedef struct Option {
    const char *name; /* one that ends in a star stands for every flag that starts so, with any values or none */
    OptionType type;
    const char *initial; /* the default as text, or NULL */
    const char *help;
    const char *range;       /* of an int or a number, as an interval: "[1, 64]", "(0, inf)" */
    const char *choices;     /* of a text, or of a list's items */
    const char *aliases;     /* other spellings */
    const char *excludes;    /* the switches that this switch turns off */
    const char *placeholder; /* for the value in --help, such as "PATH" */
    bool takes_bare_words;   /* a list that gets its command's words without a flag, in place of a run file */
    unsigned commands;       /* 0: the topic's */
    unsigned traits;         /* 0: the topic's */
    const char *heading;     /* filled in from the topic */
    const FlagGroup *group;  /* of an ignored or refused flag that a group declares */
    const char *harmless;    /* the value, if any, with which a refused flag asks for nothing */
} Option;

#define RANGE_SIZE "[1, 2147483647]"
#define RANGE_SIZE_OR_ZERO "[0, 2147483647]"
#define RANGE_POSITIVE "(0, inf)"
#define RANGE_NOT_NEGATIVE "[0, inf)"
#define RANGE_FRACTION "[0, 1]"
#define RANGE_BELOW_ONE "[0, 1)"

enum {
    COMMANDS_TRAINING = COMMAND_TRAIN | COMMAND_PEEK | COMMAND_PLAN | COMMAND_CHECK, /* all take a run's flags */
    COMMANDS_UPDATING = COMMANDS_TRAINING | COMMAND_RL,
    COMMANDS_WITH_MODEL = COMMANDS_UPDATING | COMMAND_SCORE | COMMAND_GENERATE | COMMAND_CONVERT,
    COMMANDS_ALL = COMMANDS_WITH_MODEL | COMMAND_PREPARE,
    TRAIT_NONE = 1 << 30, /* for an option without traits in a topic that has some */
};

typedef struct OptionTopic {
    const char *heading;
    const Option *options;
    size_t count;
    unsigned commands, traits;
} OptionTopic;

/* Each ends with a zeroed entry. */
extern const OptionTopic general_topics[], model_topics[], data_topics[], training_topics[], inference_topics[],
    lora_topics[], rl_topics[], report_topics[], megatron_topics[], parallel_topics[], ignored_topics[];
extern const FlagGroup ignored_groups[], refused_groups[];

typedef LIST(Option) OptionTable;

/* Every option, in the order of --help, with what it inherits from its topic. */
OptionTable option_table(Arena *arena);

/* Finds an option by the user's spelling: its name or an alias, with dashes or underscores. An unknown name is refused
 * with the nearest one. */
const Option *option_find(const OptionTable *table, const char *spelling, Error *err);

bool option_is_family(const Option *option);

/* The values that it may take, if there is a fixed set of them. */
StringList option_choices(Arena *arena, const Option *option);

const char *command_name(Command command);

/* "train, peek, plan". */
const char *command_names(Arena *arena, unsigned commands);
