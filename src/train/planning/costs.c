#include "train/planning/costs.h"

#include <math.h>

#include "model/sketch.h"
#include "train/profile.h"

/* Shares of the peak rates that braid's kernels reach on an H100, and what a launch and an exchange cost beside. */
static const double PRODUCT_EFFICIENCY = 0.62, MEMORY_EFFICIENCY = 0.5, LAUNCH_SECONDS = 4e-6, EXCHANGE_SECONDS = 2e-5;
static const double H100_FLOPS = 989e12, H100_MEMORY_RATE = 3.35e12, GIGA = 1e9;

Cluster cluster_resolve(const Options *options, const Device *device, int ranks) {
    const bool states_memory = options_has(options, "gpu-memory");
    return (Cluster){
        .ranks = ranks,
        .ranks_in_node = (int)options_int(options, "gpus-per-node"),
        .memory_bytes = states_memory ? GIGA * options_number(options, "gpu-memory") : (double)device->memory_bytes,
        .flops = PRODUCT_EFFICIENCY * (device->peak_flops > 0 ? device->peak_flops : H100_FLOPS),
        .memory_rate = MEMORY_EFFICIENCY * (device->peak_bandwidth > 0 ? device->peak_bandwidth : H100_MEMORY_RATE),
        .link_rate = GIGA * options_number(options, "link-speed"),
        .network_rate = GIGA * options_number(options, "network-speed"),
    };
}

double ring_rate(const Cluster *cluster, int64_t size, int64_t stride) {
    if (size * stride <= cluster->ranks_in_node) return cluster->link_rate;
    return fmin(cluster->link_rate, cluster->network_rate * (double)max_i64(1, cluster->ranks_in_node / stride));
}

/* The share of the peers that lie in other nodes is reached through the network. */
static double exchange_seconds(const Cluster *cluster, Traffic traffic) {
    const Group *group = traffic.group;
    if (!group || group->size == 1) return 0;
    int far = 0;
    for (int i = 0; i < group->size; i++) far += group->members[i] - group->members[0] >= cluster->ranks_in_node;
    const double share = (double)far / (group->size - 1);
    return EXCHANGE_SECONDS + traffic.bytes * fmax(share / cluster->network_rate, (1 - share) / cluster->link_rate);
}

static double pass_seconds(const Cluster *cluster, const Pass *pass) {
    const Graph *graph = pass->program->graph;
    const double tokens = (double)pass->batch->shape.tokens,
                 pairs = (double)(pass->spec.shape.tokens * pass->spec.shape.longest);
    double seconds = 0;
    for (int64_t i = 0; i < graph->nodes.count; i = node_loop_end(graph, i)) {
        const Node *node = graph->nodes.items[i];
        const double flops = node->flops.per_token * tokens + node->flops.per_pair * pairs;
        seconds += LAUNCH_SECONDS + fmax(flops / cluster->flops, node_bytes_moved(node) / cluster->memory_rate);
        seconds += exchange_seconds(cluster, node->traffic);
    }
    return seconds;
}

Cost layer_cost(const Model *model, const Cluster *cluster, RankLayout layout, const Recompute *recompute, int layer,
                int64_t micro_rows, int64_t seq_length) {
    enum { STAGES = 3 };
    const int count = model->config->layer_count, first = layer >= 0 ? layer : 0;
    const int stage = layer == COST_OF_START ? 0 : 1 + (layer == COST_OF_FINISH);
    int starts[STAGES + 1] = {0, first, layer >= 0 ? layer + 1 : count, count};
    const int row = layout.tensor * layout.context, experts = layout.expert_tensor * layout.expert;
    const int in_stage = (int)(row / greatest_common_divisor(row, experts) * experts);
    layout = (RankLayout){
        .ranks = in_stage * STAGES,
        .tensor = layout.tensor,
        .context = layout.context,
        .data = in_stage / row,
        .pipeline = STAGES,
        .expert_tensor = layout.expert_tensor,
        .expert = layout.expert,
        .expert_data = in_stage / experts,
        .sequence = layout.sequence,
        .headwise = layout.headwise,
        .instances = 1,
    };

    Arena *arena = arena_new();
    Model *sketch = model_sketch(arena, model, &layout, (Segments){STAGES, starts, STAGES}, stage, false);
    sketch->recompute = *recompute;
    const Pass *pass = training_pass(sketch, micro_rows, seq_length);
    const Program *program = pass->program;
    const Tensor *border = pass->border.inputs[FORWARD] ? pass->border.inputs[FORWARD] : pass->border.outputs[FORWARD];
    Cost cost = {.seconds = pass_seconds(cluster, pass), .border_bytes = (double)tensor_bytes(border)};
    cost.passing_bytes = (double)(program->workspace_bytes - program->slot_bytes);
    for (int64_t i = 0; i < program->graph->tensors.count; i++) {
        const Tensor *x = program->graph->tensors.items[i];
        if (x->in_slot && x->storage == STORAGE_PLANNED) cost.kept_bytes += (double)tensor_bytes(x);
    }
    arena_free(arena);
    return cost;
}
