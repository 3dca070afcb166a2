/* Megatron's flags for starting, stopping and logging a run, and its older ways to state a model. */
#include "options/table.h"

static const Option loading[] = {
    {"pretrained-checkpoint", OPTION_TEXT, NULL, "Start from these weights, unless --load has a checkpoint",
     .placeholder = "DIR"},
    {"ckpt-step", OPTION_INT, NULL, "Take this step's checkpoint from --load, not the newest",
     .range = RANGE_SIZE_OR_ZERO},
    {"exit-on-missing-checkpoint", OPTION_SWITCH, NULL, "Refuse to start afresh if --load has no checkpoint"},
    {"no-load-optim", OPTION_SWITCH, NULL,
     "Keep the step and the place in the data of --load, but start the optimiser and its schedule anew"},
    {"no-save-optim", OPTION_SWITCH, NULL, "Save no moments, so that going on needs --no-load-optim"},
    {"use-checkpoint-args", OPTION_SWITCH, NULL,
     "Take --seq-length and the tokenizer from --load, like the model's shape"},
    {"no-use-tokenizer-model-from-checkpoint-args", OPTION_SWITCH, NULL, "But not the tokenizer",
     .aliases = "disable-use-tokenizer-model-from-checkpoint-args"},
    {"use-checkpoint-opt-param-scheduler", OPTION_SWITCH, NULL,
     "Take the rates and the weight decay from the checkpoint's schedule, whatever the flags say",
     .aliases = "use-checkpoint-opt_param-scheduler", .excludes = "override-opt-param-scheduler"},
};

static const Option stopping[] = {
    {"exit-duration-in-mins", OPTION_NUMBER, NULL, "Save and stop at the first step that ends after this long",
     .range = RANGE_POSITIVE},
    {"exit-signal-handler", OPTION_SWITCH, NULL,
     "On SIGTERM, SIGINT or SIGUSR1, finish the step, save and stop. The command does so anyway with --save",
     .aliases = "exit-signal-handler-for-training"},
    {"no-check-for-nan-in-loss-and-grad", OPTION_SWITCH, NULL,
     "Skip a step whose loss or gradient is not finite, with a warning, and do not stop"},
    {"max-non-finite-steps", OPTION_INT, "100", "But stop after more than so many in a row",
     .range = RANGE_SIZE_OR_ZERO},
    {"skip-train", OPTION_SWITCH, NULL, "Only validate the model, once", .commands = COMMANDS_TRAINING},
};

static const Option dashboards[] = {
    {"tensorboard-dir", OPTION_TEXT, NULL, "Write TensorBoard events here, under Megatron's names",
     .placeholder = "DIR"},
    {"tensorboard-log-interval", OPTION_INT, "1", "Steps between those events", .range = RANGE_SIZE},
    {"golden-values-file", OPTION_TEXT, NULL, "Write the same scalars in the JSON of Megatron's regression tests",
     .placeholder = "FILE"},
    {"log-throughput", OPTION_SWITCH, NULL, "Add each device's TFLOP/s to the iteration line",
     .commands = COMMANDS_WITH_MODEL},
    {"log-params-norm", OPTION_SWITCH, NULL,
     "Add the norm of the trained weights, which takes a copy of them to the host"},
    {"log-num-zeros-in-grad", OPTION_SWITCH, NULL, "Add the count of zeros in the gradient, likewise"},
    {"log-timers-to-tensorboard", OPTION_SWITCH, NULL, "Add iteration-time, and with --log-throughput, throughput",
     .commands = COMMANDS_WITH_MODEL},
    {"log-memory-to-tensorboard", OPTION_SWITCH, NULL, "Add mem-allocated-bytes and mem-max-allocated-bytes",
     .commands = COMMANDS_WITH_MODEL},
    {"log-validation-ppl-to-tensorboard", OPTION_SWITCH, NULL, "Add the validation loss's exponential",
     .commands = COMMANDS_WITH_MODEL},
    {"log-world-size-to-tensorboard", OPTION_SWITCH, NULL, "Add the number of processes",
     .commands = COMMANDS_WITH_MODEL},
    {"no-log-loss-scale-to-tensorboard", OPTION_SWITCH, NULL, "Leave loss-scale out",
     .aliases = "disable-log-loss-scale-to-tensorboard"},
};

static const Option older[] = {
    {"use-rotary-position-embeddings", OPTION_SWITCH, NULL, "The same as --position-embedding-type rope"},
    {"no-position-embedding", OPTION_SWITCH, NULL, "Insist that positions are not learned"},
    {"no-pad-vocab-size", OPTION_SWITCH, NULL, "The same as --make-vocab-size-divisible-by 1",
     .aliases = "disable-pad-vocab-size"},
    {"checkpoint-activations", OPTION_SWITCH, NULL, "The same as --recompute-granularity full"},
    {"activations-checkpoint-method", OPTION_TEXT, NULL, "That, with this --recompute-method",
     .choices = "uniform block"},
    {"hybrid-attention-ratio", OPTION_NUMBER, NULL,
     "Without a pattern: this share of --num-layers is attention, evenly spread among Mamba-2",
     .range = RANGE_FRACTION},
    {"hybrid-mlp-ratio", OPTION_NUMBER, NULL, "The same for MLPs", .range = RANGE_FRACTION},
};

const OptionTopic megatron_topics[] = {
    {"Loading as Megatron does", loading, COUNT(loading), COMMANDS_UPDATING},
    {"Stopping early", stopping, COUNT(stopping), COMMANDS_UPDATING},
    {"Dashboards", dashboards, COUNT(dashboards), COMMANDS_UPDATING},
    {"Megatron's older spellings", older, COUNT(older), COMMANDS_WITH_MODEL},
    {0},
};
