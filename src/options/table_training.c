/* The options of a training run. */
#include "options/table.h"

#define RANGE_COUNT "[1, 1e15]"
#define RANGE_COUNT_OR_ZERO "[0, 1e15]"

static const Option length[] = {
    {"micro-batch-size", OPTION_INT, "1", "Rows in one forward and backward pass; in rl, responses",
     .range = RANGE_SIZE, .commands = COMMANDS_UPDATING | COMMAND_SCORE, .traits = TRAIT_NONE},
    {"global-batch-size", OPTION_INT, NULL,
     "Rows in a step; by default --micro-batch-size. In rl, responses; by default a rollout's", .range = RANGE_SIZE},
    {"step-batch-size-schedule", OPTION_TEXT, NULL, "Rows in a step, from each count of tokens on: \"0:768 250B:1536\"",
     .placeholder = "LIST", .commands = COMMANDS_TRAINING},
    {"rampup-batch-size", OPTION_LIST, NULL, "START STEP ROWS: grow the batch to --global-batch-size over so many rows",
     .placeholder = "N", .commands = COMMANDS_TRAINING},
    {"epochs", OPTION_NUMBER, NULL, "The run's length in passes over the data, in place of --train-iters",
     .range = RANGE_POSITIVE, .commands = COMMANDS_TRAINING, .traits = TRAIT_NONE},
    {"train-iters", OPTION_INT, NULL, "The number of steps; by default one pass over the data", .range = RANGE_SIZE,
     .commands = COMMANDS_TRAINING, .traits = TRAIT_NONE},
    {"train-samples", OPTION_INT, NULL, "The run's length in rows, in place of --train-iters", .range = RANGE_COUNT,
     .commands = COMMANDS_TRAINING, .traits = TRAIT_NONE},
};

static const Option optimiser[] = {
    {"optimizer", OPTION_TEXT, "adam", "adam is AdamW; muon and dist_muon give the hidden matrices to Muon",
     .choices = "adam muon dist_muon"},
    {"adam-beta1", OPTION_NUMBER, "0.9", "The decay of the gradient's average", .range = RANGE_BELOW_ONE},
    {"adam-beta2", OPTION_NUMBER, "0.999", "The decay of its square's average", .range = RANGE_BELOW_ONE},
    {"adam-eps", OPTION_NUMBER, "1e-8", "Added to the divisor", .range = RANGE_POSITIVE},
    {"clip-grad", OPTION_NUMBER, "1", "The largest norm of the gradient; 0 is no clipping",
     .range = RANGE_NOT_NEGATIVE},
    {"weight-decay", OPTION_NUMBER, "0.01", "Of matrices, not of vectors", .range = RANGE_NOT_NEGATIVE},
    {"apply-wd-to-qk-layernorm", OPTION_SWITCH, NULL, "Decay attention's norms of q and k too"},
    {"weight-decay-incr-style", OPTION_TEXT, "constant", "How weight decay changes over the run",
     .choices = "constant linear cosine"},
    {"start-weight-decay", OPTION_NUMBER, NULL, "Where it starts, if it changes", .range = RANGE_NOT_NEGATIVE},
    {"end-weight-decay", OPTION_NUMBER, NULL, "Where it ends", .range = RANGE_NOT_NEGATIVE},
    {"loss-scale", OPTION_NUMBER, NULL, "With --fp16, a fixed loss scale; by default it adapts",
     .range = RANGE_POSITIVE},
    {"initial-loss-scale", OPTION_NUMBER, "4294967296", "Where an adapting scale starts", .range = RANGE_POSITIVE},
    {"min-loss-scale", OPTION_NUMBER, "1", "Its floor", .range = RANGE_POSITIVE},
    {"loss-scale-window", OPTION_INT, "1000", "It doubles after this many good steps", .range = RANGE_SIZE},
    {"hysteresis", OPTION_INT, "2", "It halves from this many overflows on", .range = RANGE_SIZE},
};

static const Option muon[] = {
    {"muon-momentum", OPTION_NUMBER, "0.9", "The decay of the gradient's average", .range = RANGE_BELOW_ONE},
    {"muon-nesterov", OPTION_SWITCH, NULL, "Look ahead, by mixing the gradient into that average again"},
    {"muon-num-ns-steps", OPTION_INT, "5", "Newton-Schulz steps", .range = "[1, 1000]"},
    {"muon-coefficient-type", OPTION_TEXT, "quintic", "Their polynomials", .choices = "quintic simple"},
    {"muon-fp32-matmul-prec", OPTION_TEXT, "medium", "On a GPU, medium runs them in bf16 and the others in fp32",
     .choices = "low medium high highest"},
    {"muon-scale-mode", OPTION_TEXT, "spectral", "How a matrix's shape scales its update",
     .choices = "spectral unit_rms_norm shape_scaling"},
    {"muon-extra-scale-factor", OPTION_NUMBER, "1", "A further factor of the update", .range = RANGE_POSITIVE},
    {"muon-no-split-qkv", OPTION_SWITCH, NULL, "Take attention's fused projection as one matrix"},
    {"muon-tp-mode", OPTION_TEXT, "duplicated",
     "Under tensor parallelism, blockwise takes each rank's share for a matrix, which changes the result; the others "
     "take the whole",
     .choices = "duplicated distributed blockwise"},
    {"muon-scalar-optimizer", OPTION_TEXT, "adam", "What takes the other parameters", .choices = "adam"},
};

static const Option qk_clip[] = {
    {"qk-clip", OPTION_SWITCH, NULL, "After each update, scale down the queries and keys of heads with large logits"},
    {"qk-clip-threshold", OPTION_NUMBER, "100", "The largest logit that is left alone", .range = RANGE_POSITIVE},
    {"qk-clip-alpha", OPTION_NUMBER, "0.5", "The queries' share of the scaling", .range = "(0, 1)"},
};

static const Option schedule[] = {
    {"lr", OPTION_NUMBER, NULL, "The peak learning rate; by default 1e-5 when fine-tuning and 1e-6 in rl",
     .range = RANGE_NOT_NEGATIVE},
    {"min-lr", OPTION_NUMBER, "0", "The rate after the decay", .range = RANGE_NOT_NEGATIVE},
    {"decoupled-lr", OPTION_NUMBER, NULL, "The peak rate of the embedding and the output layer; by default --lr",
     .range = RANGE_NOT_NEGATIVE},
    {"decoupled-min-lr", OPTION_NUMBER, NULL, "Their rate after the decay; by default --min-lr",
     .range = RANGE_NOT_NEGATIVE},
    {"lr-decay-style", OPTION_TEXT, "linear", "The shape of the decay",
     .choices = "constant linear cosine inverse-square-root WSD"},
    {"lr-decay-iters", OPTION_INT, NULL, "The step at which the decay ends; by default the last", .range = RANGE_SIZE},
    {"lr-decay-samples", OPTION_INT, NULL, "The same in rows", .range = RANGE_COUNT},
    {"lr-warmup-iters", OPTION_INT, NULL, "Steps of linear warm-up", .range = RANGE_SIZE_OR_ZERO},
    {"lr-warmup-samples", OPTION_INT, NULL, "The same in rows", .range = RANGE_COUNT_OR_ZERO},
    {"lr-warmup-fraction", OPTION_NUMBER, NULL, "The same as a share of the decay's end", .range = RANGE_BELOW_ONE},
    {"lr-warmup-init", OPTION_NUMBER, "0", "The rate at which the warm-up starts", .range = RANGE_NOT_NEGATIVE},
    {"lr-wsd-decay-iters", OPTION_INT, NULL, "WSD: the steps of its final decay", .range = RANGE_SIZE},
    {"lr-wsd-decay-samples", OPTION_INT, NULL, "The same in rows", .range = RANGE_COUNT},
    {"lr-wsd-decay-style", OPTION_TEXT, "exponential", "WSD: the shape of that decay",
     .choices = "exponential linear cosine minus_sqrt"},
};

static const Option memory[] = {
    {"recompute-granularity", OPTION_TEXT, NULL, "Compute activations again in the backward pass, to save memory",
     .choices = "full selective"},
    {"recompute-method", OPTION_TEXT, "uniform", "full: every run of layers, or only the leading layers",
     .choices = "uniform block"},
    {"recompute-num-layers", OPTION_INT, "1", "full: the layers in a run, or the leading layers", .range = "[1, 4096]"},
    {"recompute-modules", OPTION_LIST, "core_attn", "selective: the parts to compute again",
     .choices = "core_attn layernorm mlp mlp_act moe moe_act shared_experts mla_up_proj mhc gdn gdn_norm_out"},
    {"recompute-activations", OPTION_SWITCH, NULL, "The same as --recompute-granularity selective"},
};

static const Option saving[] = {
    {"save", OPTION_TEXT, NULL, "The run's directory: metrics, checkpoints and at the end hf/", .placeholder = "DIR"},
    {"save-interval", OPTION_INT, NULL, "Steps between checkpoints; there is always one at the end",
     .range = RANGE_SIZE, .aliases = "persistent-save-interval"},
    {"keep-last", OPTION_INT, NULL, "Remove all but this many of the run's checkpoints", .range = RANGE_SIZE},
    {"save-retain-interval", OPTION_INT, NULL,
     "Remove older checkpoints, but for those at multiples of this step and those of --keep-last", .range = RANGE_SIZE},
    {"save-buffer-gb", OPTION_NUMBER, NULL,
     "The most host memory, in each process, for a checkpoint that is being written; 0 waits for the disk. "
     "By default 4 beside a GPU, and on a CPU 2% of the weights' and optimiser's memory",
     .range = RANGE_NOT_NEGATIVE},
    {"exit-interval", OPTION_INT, NULL, "Save and stop at a step that is a multiple of this", .range = RANGE_SIZE},
    {"load", OPTION_TEXT, NULL, "Go on from this run's checkpoint, unless --save has one", .placeholder = "DIR"},
    {"finetune", OPTION_SWITCH, NULL, "Take only the weights of --load, and start at step 0"},
    {"allow-data-change", OPTION_SWITCH, NULL, "Resume although the data has changed"},
    {"override-opt-param-scheduler", OPTION_SWITCH, NULL, "Resume although the optimiser or schedule has changed",
     .aliases = "override-opt_param-scheduler"},
};

static const Option reports[] = {
    {"metrics-file", OPTION_TEXT, NULL, "A JSON line for each step; by default metrics.jsonl in --save",
     .placeholder = "FILE"},
    {"log-interval", OPTION_INT, "100",
     "Steps between lines of the log, when it is not a terminal; prepare logs by time", .range = RANGE_SIZE,
     .commands = COMMANDS_UPDATING | COMMAND_PREPARE},
    {"profile", OPTION_SWITCH, NULL, "Log the third step's time by operation, beside each one's bound",
     .commands = COMMANDS_TRAINING},
    {"log-layer-statistics", OPTION_SWITCH, NULL, "Add each layer's statistics to the metrics, under its name"},
    {"log-max-attention-logit", OPTION_SWITCH, NULL, "Add the largest attention logit to the metrics"},
    {"eval-interval", OPTION_INT, NULL, "Steps between validations; there is then one at the end too",
     .range = RANGE_SIZE},
    {"eval-global-batch-size", OPTION_INT, NULL, "Rows in each of --eval-iters; by default --global-batch-size",
     .range = RANGE_SIZE, .commands = COMMANDS_TRAINING},
    {"eval-iters", OPTION_INT, "100", "Batches in a validation; by default no more than the validation data holds",
     .range = RANGE_SIZE_OR_ZERO, .commands = COMMANDS_TRAINING},
};

const OptionTopic training_topics[] = {
    {"Batches and length", length, COUNT(length), COMMANDS_UPDATING, TRAIT_RUN},
    {"Optimiser", optimiser, COUNT(optimiser), COMMANDS_UPDATING, TRAIT_RUN},
    {"Muon", muon, COUNT(muon), COMMANDS_UPDATING, TRAIT_RUN},
    {"QK clip", qk_clip, COUNT(qk_clip), COMMANDS_UPDATING, TRAIT_RUN},
    {"Learning rate", schedule, COUNT(schedule), COMMANDS_UPDATING, TRAIT_RUN},
    {"Memory", memory, COUNT(memory), COMMANDS_UPDATING | COMMAND_SCORE},
    {"Saving and resuming", saving, COUNT(saving), COMMANDS_UPDATING},
    {"Reports", reports, COUNT(reports), COMMANDS_UPDATING},
    {0},
};
