/* How a run is divided among processes. None of these changes what it computes. */
#include "options/table.h"

#define RANGE_RANKS "[1, 65536]"

static const Option sizes[] = {
    {"tensor-model-parallel-size", OPTION_INT, "1", "Ranks that divide each layer's heads and hidden units",
     .range = RANGE_RANKS},
    {"sequence-parallel", OPTION_SWITCH, NULL, "Between layers, the tensor ranks divide the tokens too"},
    {"pipeline-model-parallel-size", OPTION_INT, "1", "Ranks that divide the layers", .range = RANGE_RANKS},
    {"context-parallel-size", OPTION_INT, "1", "Ranks that divide the tokens of each row", .range = RANGE_RANKS},
    {"linear-cp-mode", OPTION_TEXT, "chunkwise",
     "How context ranks share a recurrent layer: by passing states, or by heads", .choices = "chunkwise headwise"},
    {"expert-model-parallel-size", OPTION_INT, "1", "Ranks that divide the experts", .range = RANGE_RANKS},
    {"expert-tensor-parallel-size", OPTION_INT, NULL,
     "Ranks that divide each expert's hidden units; by default the tensor ranks", .range = RANGE_RANKS},
    {"use-tp-pp-dp-mapping", OPTION_SWITCH, NULL, "Number the ranks with the data axis last, not the pipeline's"},
    {"distributed-timeout-minutes", OPTION_NUMBER, "10",
     "The longest that a rank waits for another before it ends the job", .range = RANGE_POSITIVE},
};

static const Option sharding[] = {
    {"use-distributed-optimizer", OPTION_SWITCH, NULL,
     "Ranks with the same weights divide the master weights and moments"},
    {"use-megatron-fsdp", OPTION_SWITCH, NULL, "They divide what --data-parallel-sharding-strategy names"},
    {"use-torch-fsdp2", OPTION_SWITCH, NULL, "The same as --use-megatron-fsdp"},
    {"data-parallel-sharding-strategy", OPTION_TEXT, "optim_grads_params",
     "What is divided: nothing, the optimiser's state, gradients too, or weights too",
     .choices = "no_shard optim optim_grads optim_grads_params"},
    {"num-distributed-optimizer-instances", OPTION_INT, "1",
     "Keep this many copies of what is divided, each on neighbouring ranks", .range = RANGE_RANKS},
};

static const Option stages[] = {
    {"decoder-first-pipeline-num-layers", OPTION_INT, NULL, "Layers of the first stage; the others divide the rest",
     .range = RANGE_SIZE_OR_ZERO},
    {"decoder-last-pipeline-num-layers", OPTION_INT, NULL, "Layers of the last stage", .range = RANGE_SIZE_OR_ZERO},
    {"num-layers-per-virtual-pipeline-stage", OPTION_INT, NULL,
     "Interleave the pipeline, in segments of this many layers", .range = RANGE_SIZE},
    {"num-virtual-stages-per-pipeline-rank", OPTION_INT, NULL,
     "Interleave the pipeline, with this many segments on each rank", .range = RANGE_SIZE},
    {"pipeline-model-parallel-layout", OPTION_TEXT, NULL,
     "The segments spelt out: E embedding, t layer, m MTP, L loss, | between them, x*3 and (...)*3 to repeat",
     .placeholder = "TEXT"},
    {"account-for-embedding-in-pipeline-split", OPTION_SWITCH, NULL,
     "Count the embedding as a layer in dividing the layers"},
    {"account-for-loss-in-pipeline-split", OPTION_SWITCH, NULL, "Count the loss as a layer likewise"},
    {"microbatch-group-size-per-virtual-pipeline-stage", OPTION_INT, NULL,
     "Micro-batches that go through a segment before the next; by default the pipeline's size", .range = RANGE_SIZE},
};

static const Option cluster[] = {
    {"gpus", OPTION_INT, NULL, "Plan for this many ranks, and list the layouts that fit, fastest first",
     .range = RANGE_RANKS},
    {"gpus-per-node", OPTION_INT, "8", "Ranks that share a node's fast links", .range = RANGE_RANKS},
    {"gpu-memory", OPTION_NUMBER, NULL, "GB on each; by default the device's, and for cuda an H100's",
     .range = RANGE_POSITIVE},
    {"link-speed", OPTION_NUMBER, "360", "GB/s that a rank sends within its node", .range = RANGE_POSITIVE},
    {"network-speed", OPTION_NUMBER, "45", "GB/s that a rank sends to other nodes", .range = RANGE_POSITIVE},
};

const OptionTopic parallel_topics[] = {
    {"Parallelism", sizes, COUNT(sizes), COMMANDS_WITH_MODEL},
    {"Sharding among data ranks", sharding, COUNT(sharding), COMMANDS_WITH_MODEL},
    {"Pipeline stages", stages, COUNT(stages), COMMANDS_WITH_MODEL},
    {"Planning for a cluster", cluster, COUNT(cluster), COMMAND_PLAN},
    {0},
};
