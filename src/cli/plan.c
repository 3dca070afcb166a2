#include <math.h>

#include "base/log.h"
#include "cli/commands.h"
#include "cli/output.h"
#include "cli/plan_layouts.h"
#include "comm/world.h"
#include "graph/adapters.h"
#include "train/length.h"

typedef struct Plan {
    const Model *model;
    int64_t step_rows, micro_rows, seq_length;
    double flops;
    Proposal asked;   /* the layout that the flags give */
    StageBytes bytes; /* of its fullest stage */
    Cluster cluster;
    Workload work;
    Proposals proposals;
    bool searched;
} Plan;

static Json *tensors_json(const Model *model) {
    const WeightMap map = map_megatron(model->arena, model->params);
    Json *tensors = json_object_new_array();
    for (int64_t i = 0; i < map.count; i++) {
        const StoredTensor *stored = &map.items[i].stored;
        const Param *param = map.items[i].pieces.items[0].param;
        Json *tensor = json_object_new_object(), *shape = json_object_new_array();
        for (int axis = 0; axis < stored->rank; axis++)
            json_object_array_add(shape, json_object_new_int64(stored->shape[axis]));
        json_set_text(tensor, "name", stored->name);
        json_object_object_add(tensor, "shape", shape);
        json_set_text(tensor, "dtype", dtype_name(param->precision));
        json_object_array_add(tensors, tensor);
    }
    return tensors;
}

static void print_as_json(const Plan *plan) {
    const Model *model = plan->model;
    Json *json = json_object_new_object();
    json_set_text(json, "pattern", model->config->whole_pattern);
    json_set_int(json, "parameters", params_count(model->params));
    json_set_int(json, "active_parameters", params_active_count(model->params));
    if (model->lora) json_set_int(json, "trainable_parameters", adapters_count(model->params));
    json_object_object_add(json, "flops_per_step",
                           plan->flops < 0x1p63 ? json_object_new_int64(llround(plan->flops))
                                                : json_new_double(plan->flops));
    json_set_int(json, "peak_memory_bytes", (int64_t)plan->bytes.peak);
    json_set_int(json, "state_memory_bytes", (int64_t)plan->bytes.state);
    json_set_int(json, "ranks", plan->asked.layout.ranks);
    if (plan->searched)
        json_object_object_add(json, "layouts", layouts_json(&plan->proposals, &plan->work, plan->seq_length));
    json_set_text(json, "device", model->device->kind);
    json_object_object_add(json, "options", json_object_get(model->config->description));
    json_object_object_add(json, "tensors", tensors_json(model));
    print_json(json);
}

static int64_t count_under(const ParamStore *params, const char *prefix) {
    int64_t count = 0;
    for (int64_t i = 0; i < params->list.count; i++) {
        const Param *param = params->list.items[i];
        if (!param->spec.untrained && !param->is_adapter && text_starts_with(param->name, prefix))
            count += param->count;
    }
    return count;
}

static void print_layers(Arena *arena, const Model *model) {
    const ModelConfig *config = model->config;
    int64_t outside = params_count(model->params);
    for (const LayerKind *const *kind = layer_kinds; *kind; kind++) {
        int64_t layers = 0, parameters = 0;
        for (int i = 0; i < config->stored_layer_count; i++) {
            if (config->layers[i].kind != *kind) continue;
            layers++;
            parameters += count_under(model->params, arena_printf(arena, "%s.", config->layers[i].place.name));
        }
        outside -= parameters;
        if (layers == 0) continue;
        printf("  %c %3lld x %-22s %s\n", (*kind)->symbol, (long long)layers, (*kind)->title,
               human_count((double)parameters).text);
    }
    printf("  %-30s %s\n", "outside the layers", human_count((double)outside).text);
}

static void print_as_text(Arena *arena, const Plan *plan) {
    const Model *model = plan->model;
    const Device *device = model->device;
    const size_t state = plan->bytes.state;
    printf("Pattern     %s\nParameters  %s (%lld)\n", model->config->whole_pattern,
           human_count((double)params_count(model->params)).text, (long long)params_count(model->params));
    print_layers(arena, model);
    const int64_t active = params_active_count(model->params);
    if (active < params_count(model->params))
        printf("Active      %s for each token\n", human_count((double)active).text);
    printf("Step        %lld rows of %lld tokens, %lld at a time: %.4g FLOPs\n", (long long)plan->step_rows,
           (long long)plan->seq_length, (long long)plan->micro_rows, plan->flops);
    printf("Device      %s, %s\n", device->description, dtype_name(model->params->precision));
    const RankLayout *layout = &plan->asked.layout;
    if (layout->ranks > 1)
        printf("Ranks       %d, as the flags stand: %s\n", layout->ranks, layout_text(arena, layout));
    printf("Memory      %s of %s: %s\n", human_bytes((double)plan->bytes.peak).text,
           human_bytes(plan->cluster.memory_bytes).text,
           (double)plan->bytes.peak <= plan->cluster.memory_bytes ? "it fits" : "it does not fit");
    printf("  %-30s %s\n", "weights, gradients, optimiser", human_bytes((double)state).text);
    printf("  %-30s %s\n", "activations", human_bytes((double)(plan->bytes.peak - state)).text);
    puts("Resolved");
    json_object_object_foreach(model->config->description, name, value) {
        const bool is_switch = json_object_is_type(value, json_type_boolean);
        if (!is_switch) printf("  --%s %s\n", name, json_line(value));
        if (is_switch && json_object_get_boolean(value)) printf("  --%s\n", name);
    }
    if (plan->searched) print_layouts(arena, &plan->proposals, &plan->work, plan->seq_length);
}

/* Unless the user has chosen it, a step has a micro-batch or more for each rank, so all layouts do the same work. */
static bool resolve_step(Arena *arena, Options *options, Plan *plan, Error *err) {
    RunLength length;
    const int64_t micro = options_int(options, "micro-batch-size");
    const bool chosen = options_given(options, "global-batch-size") || options_has(options, "step-batch-size-schedule");
    if (plan->searched && !chosen) {
        const int64_t rows =
            round_up(max_i64(1, options_int(options, "global-batch-size")), micro * plan->cluster.ranks);
        if (!options_set(options, "global-batch-size", arena_printf(arena, "%lld", (long long)rows), SOURCE_MODEL, err))
            return false;
    }
    if ((!plan->searched && !run_batches_deal(options, plan->asked.layout.data, err)) ||
        !run_batches_resolve(arena, options, &length, err)) {
        return false;
    }
    plan->step_rows = largest_step_rows(&length);
    plan->micro_rows = length.micro_rows;
    plan->seq_length = options_int(options, "seq-length");
    return true;
}

/* What the machine at hand has free says nothing of the GPUs that are asked about. */
static void assume_gpus(Options *options) {
    enum { H100_GB = 80 };
    Error absent;
    Device *gpu = cuda_device_open(&(DeviceRequest){.measure_only = true}, &absent);
    if (!gpu) {
        log_warning("this braid was built without CUDA, so activations are planned as a CPU keeps them, in fp32.");
        options_derive_int(options, "gpu-memory", H100_GB);
        options_derive_text(options, "bf16", "true");
        return;
    }
    gpu->close(gpu);
    options_derive_text(options, "device", "cuda");
}

bool command_plan(Arena *arena, Options *options, Error *err) {
    Model *model = model_open(arena, options, options_text(options, "model"), HUB_SMALL_FILES, err);
    Plan plan = {model, .searched = options_has(options, "gpus")};
    if (plan.searched && !options_given(options, "device")) assume_gpus(options);
    const int ranks = plan.searched ? (int)options_int(options, "gpus") : world()->ranks > 1 ? world()->ranks : 0;
    if (!model || !model_resolve_seq_length(model, options, err) || !model_place(model, options, true, err) ||
        !placement_resolve(arena, options, model->config, ranks, &plan.asked.layout, &plan.asked.segments, err)) {
        return false;
    }
    plan.cluster = cluster_resolve(options, model->device, plan.asked.layout.ranks);
    if (!resolve_step(arena, options, &plan, err)) return false;
    plan.flops = training_flops(model, plan.step_rows, plan.seq_length);
    plan.asked.recompute = model->recompute;
    for (int stage = 0; stage < plan.asked.layout.pipeline; stage++) {
        const StageBytes bytes = stage_bytes(model, options, &plan.asked, stage);
        if (bytes.peak > plan.bytes.peak) plan.bytes = bytes;
    }
    plan.work = workload_of(arena, model, &plan.cluster, plan.step_rows, plan.micro_rows);
    if (plan.searched) plan.proposals = propose_layouts(arena, model, options, &plan.work);
    if (options_switch(options, "json")) {
        print_as_json(&plan);
    } else {
        print_as_text(arena, &plan);
    }
    return true;
}
