#include "cli/plan_layouts.h"

#include "base/log.h"

static double tokens_per_second(const Proposal *proposal, const Workload *work, int64_t seq_length) {
    return (double)(work->step_rows * seq_length) / proposal->estimate.seconds;
}

Json *layouts_json(const Proposals *proposals, const Workload *work, int64_t seq_length) {
    Json *list = json_object_new_array();
    for (const Proposal *p = proposals->items; p < proposals->items + proposals->count; p++) {
        const struct {
            const char *key;
            int64_t value;
        } counts[] = {{"tensor_model_parallel_size", p->layout.tensor},
                      {"context_parallel_size", p->layout.context},
                      {"pipeline_model_parallel_size", p->layout.pipeline},
                      {"data_parallel_size", p->layout.data},
                      {"expert_model_parallel_size", p->layout.expert},
                      {"expert_tensor_parallel_size", p->layout.expert_tensor},
                      {"peak_memory_bytes", (int64_t)p->peak_bytes}};
        Json *entry = json_object_new_object(), *flags = json_object_new_array();
        for (size_t i = 0; i < COUNT(counts); i++) json_set_int(entry, counts[i].key, counts[i].value);
        json_set_number(entry, "step_seconds", p->estimate.seconds);
        json_set_number(entry, "tokens_per_second", tokens_per_second(p, work, seq_length));
        for (int64_t i = 0; i < p->flags.count; i++)
            json_object_array_add(flags, json_object_new_string(p->flags.items[i]));
        json_object_object_add(entry, "flags", flags);
        json_object_array_add(list, entry);
    }
    return list;
}

void print_layouts(Arena *arena, const Proposals *proposals, const Workload *work, int64_t seq_length) {
    const Cluster *cluster = work->cluster;
    printf("Layouts     on %d ranks of %s, %d to a node, sending %s/s within a node and %s/s beyond. Times are "
           "predictions.\n",
           cluster->ranks, human_bytes(cluster->memory_bytes).text, cluster->ranks_in_node,
           human_bytes(cluster->link_rate).text, human_bytes(cluster->network_rate).text);
    if (proposals->count == 0)
        puts("  None fits. Try more GPUs, a shorter --seq-length, or leaving more of the layout's flags out.");
    for (int64_t i = 0; i < proposals->count; i++) {
        const Proposal *p = &proposals->items[i];
        printf("  %lld. %.3g s a step, %s tokens/s, %s a rank: %s\n    ", (long long)i + 1, p->estimate.seconds,
               human_count(tokens_per_second(p, work, seq_length)).text, human_bytes((double)p->peak_bytes).text,
               layout_text(arena, &p->layout));
        for (int64_t f = 0; f < p->flags.count; f++)
            printf(strchr(p->flags.items[f], '|') ? " '%s'" : " %s", p->flags.items[f]);
        putchar('\n');
    }
}
