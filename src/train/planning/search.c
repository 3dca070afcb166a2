#include "train/planning/search.h"

#include <stdlib.h>

#include "model/sketch.h"

/* Estimates of memory are rough, so a few beyond the limit are planned in full too. */
enum { MOST_PROPOSALS = 6, MOST_PLANNED = 12, MOST_CHUNKS = 4, LEAST_CONTEXT_TOKENS = 4096 };
static const double MEMORY_DOUBT = 1.02;

typedef LIST(int) Sizes;

typedef struct KnownCost {
    RankLayout layout;
    bool recomputed;
    const void *what; /* the layer's kind, or a piece's place in the workload */
    Cost cost;
} KnownCost;

typedef struct Search {
    Arena *arena;
    const Model *model;
    const Options *options;
    const Workload *work;
    bool keeps_sharding, keeps_recompute, keeps_segments; /* the user chose them */
    LIST(KnownCost) known;
    Cost *costs; /* of the layout in hand, by piece */
    Proposals found;
} Search;

StageBytes stage_bytes(const Model *model, const Options *options, const Proposal *proposal, int stage) {
    Arena *arena = arena_new();
    Model *sketch = model_sketch(arena, model, &proposal->layout, proposal->segments, stage, true);
    sketch->recompute = proposal->recompute;
    const Pass *pass =
        training_pass(sketch, options_int(options, "micro-batch-size"), options_int(options, "seq-length"));
    const StageBytes bytes = {training_peak_bytes(sketch, pass, options), params_bytes(sketch->params, NEED_OPTIMISER)};
    arena_free(arena);
    return bytes;
}

static bool any_given(const Options *options, const char *const *flags, size_t count) {
    bool given = false;
    for (size_t i = 0; i < count; i++) given |= options_given(options, flags[i]);
    return given;
}

/* The user's value, or the divisors of `whole` up to `most`. */
static Sizes sizes_for(const Search *search, const char *flag, int whole, int64_t most) {
    Sizes sizes = {0};
    const bool given = options_given(search->options, flag);
    for (int size = 1; size <= whole; size++) {
        const bool wanted = given ? size == options_int(search->options, flag) : size == 1 || size <= most;
        if (whole % size == 0 && wanted) LIST_PUSH(search->arena, sizes, size);
    }
    return sizes;
}

/* Layers of one kind are taken to cost the same. */
static Cost piece_cost(Search *search, RankLayout layout, const Recompute *recompute, int piece) {
    const ModelConfig *config = search->model->config;
    const int layer = piece == 0 ? COST_OF_START : piece > config->layer_count ? COST_OF_FINISH : piece - 1;
    const bool has_experts =
        layer == COST_OF_FINISH ? config->mtp.depths > 0 : layer >= 0 && config->pattern[layer] == 'E';
    if (!has_experts) layout.expert = layout.expert_tensor = 1;
    KnownCost wanted = {layout, layer >= 0 && recompute->run > 0,
                        layer >= 0 ? (const void *)config->layers[layer].kind : &search->costs[piece]};
    for (int64_t i = search->known.count - 1; i >= 0; i--) {
        const KnownCost *known = &search->known.items[i];
        if (known->layout.tensor != layout.tensor || known->layout.context != layout.context) break;
        if (known->what == wanted.what && known->recomputed == wanted.recomputed &&
            known->layout.expert == layout.expert && known->layout.expert_tensor == layout.expert_tensor) {
            return known->cost;
        }
    }
    wanted.cost = layer_cost(search->model, search->work->cluster, layout, recompute, layer, search->work->micro_rows,
                             options_int(search->options, "seq-length"));
    LIST_PUSH(search->arena, search->known, wanted);
    return wanted.cost;
}

static void consider(Search *search, Proposal *best, const Proposal *candidate) {
    const Estimate estimate = estimate_layout(search->work, &candidate->layout, &candidate->segments, search->costs);
    if (estimate.bytes > MEMORY_DOUBT * search->work->cluster->memory_bytes) return;
    if (best->layout.ranks > 0 && best->estimate.seconds <= estimate.seconds) return;
    *best = *candidate;
    best->estimate = estimate;
    best->segments.starts =
        arena_copy(search->arena, candidate->segments.starts, (size_t)(candidate->segments.count + 1) * sizeof(int));
}

/* Keeps the fastest way of interleaving and sharding, so that the proposals differ in what matters. */
static void try_pipeline(Search *search, Proposal candidate) {
    const ModelConfig *config = search->model->config;
    RankLayout *layout = &candidate.layout;
    const int step = symbols_in_a_layer(search->options, config->pattern), stages = layout->pipeline;
    const int64_t rounds = search->work->step_rows / (search->work->micro_rows * layout->data);
    const bool interleaves = stages > 1 && rounds % stages == 0 && !search->keeps_segments;
    int starts[MOST_CHUNKS * stages + 1];
    Proposal best = {0};
    for (int chunks = 1; chunks <= (interleaves ? MOST_CHUNKS : 1); chunks *= 2) {
        Error unfit;
        candidate.segments = (Segments){chunks * stages, starts, stages};
        if (search->keeps_segments) {
            if (!segments_resolve(search->arena, search->options, config, stages, &candidate.segments, &unfit)) return;
        } else if (stages > 1 && chunks * stages * step > config->layer_count) {
            break;
        } else {
            balance_segments(search->work, search->costs, step, &candidate.segments);
        }
        const Sharding shardings[] = {search->keeps_sharding ? layout->sharding : SHARDS_OPTIMISER, SHARDS_WEIGHTS};
        for (size_t i = 0; i < (search->keeps_sharding ? 1 : COUNT(shardings)); i++) {
            layout->sharding = shardings[i];
            consider(search, &best, &candidate);
        }
    }
    if (best.layout.ranks > 0) LIST_PUSH(search->arena, search->found, best);
}

static bool divides_evenly(const Workload *work, const RankLayout *l) {
    const int64_t copies = greatest_common_divisor((int64_t)l->data * l->context, l->expert_data);
    return l->tensor * l->context * l->data % (l->expert_tensor * l->expert) == 0 &&
           work->step_rows % (work->micro_rows * l->data) == 0 && copies % l->instances == 0;
}

static void try_stage(Search *search, RankLayout layout) {
    const ModelConfig *config = search->model->config;
    const int row = layout.tensor * layout.context, experts = layout.expert_tensor * layout.expert;
    Error unfit;
    if (!placement_check(config, &layout, &unfit)) return;
    const Sizes stages = sizes_for(search, "pipeline-model-parallel-size", layout.ranks / row, config->layer_count);
    const Recompute recomputes[] = {search->model->recompute, {.run = 1, .layers = config->stored_layer_count}};
    for (size_t r = 0; r < (search->keeps_recompute ? 1 : COUNT(recomputes)); r++) {
        for (int piece = 0; piece < search->work->pieces; piece++)
            search->costs[piece] = piece_cost(search, layout, &recomputes[r], piece);
        for (int64_t i = 0; i < stages.count; i++) {
            layout.pipeline = stages.items[i];
            layout.data = layout.ranks / row / layout.pipeline;
            layout.expert_data = row * layout.data / experts;
            if (divides_evenly(search->work, &layout))
                try_pipeline(search, (Proposal){layout, .recompute = recomputes[r]});
        }
    }
}

static void try_experts(Search *search, RankLayout layout) {
    static const char cutters_flag[] = "expert-tensor-parallel-size";
    const bool has_experts = config_has_experts(search->model->config),
               given = options_given(search->options, cutters_flag);
    const int cutters[] = {given && has_experts ? (int)options_int(search->options, cutters_flag) : 1, layout.tensor};
    for (size_t c = 0; c < (given || !has_experts || layout.tensor == 1 ? 1 : COUNT(cutters)); c++) {
        layout.expert_tensor = cutters[c];
        if (layout.ranks % layout.expert_tensor != 0) continue;
        const Sizes sizes = has_experts ? sizes_for(search, "expert-model-parallel-size",
                                                    layout.ranks / layout.expert_tensor, layout.ranks)
                                        : (Sizes){&layout.expert_tensor, 1};
        for (int64_t i = 0; i < sizes.count; i++) {
            layout.expert = sizes.items[i];
            try_stage(search, layout);
        }
    }
}

static void add_flag(const Search *search, StringList *flags, const char *name, const char *value) {
    if (options_given(search->options, name)) return;
    LIST_PUSH(search->arena, *flags, arena_printf(search->arena, "--%s", name));
    if (value) LIST_PUSH(search->arena, *flags, value);
}

static void add_size(const Search *search, StringList *flags, const char *name, int size, int usual) {
    if (size != usual) add_flag(search, flags, name, arena_printf(search->arena, "%d", size));
}

static int segment_length(const Segments *segments, int s) {
    return segments->starts[s + 1] - segments->starts[s];
}

/* As --pipeline-model-parallel-layout takes it: "E(t*3|)*6t*2|tL". */
static const char *segments_text(const Search *search, const Segments *segments) {
    const int step = symbols_in_a_layer(search->options, search->model->config->pattern), last = segments->count - 1;
    const char *text = "E";
    for (int s = 0, alike; s <= last; s += alike) {
        const int layers = segment_length(segments, s) / step;
        for (alike = 1; s + alike < last && segment_length(segments, s + alike) == layers * step;) alike++;
        const char *run = layers > 1 ? arena_printf(search->arena, "t*%d", layers) : layers == 1 ? "t" : "";
        text = alike > 1 ? arena_printf(search->arena, "%s(%s|)*%d", text, run, alike)
                         : arena_printf(search->arena, "%s%s%c", text, run, s < last ? '|' : 'L');
    }
    return text;
}

static StringList flags_of(const Search *search, const Proposal *proposal) {
    const RankLayout *layout = &proposal->layout;
    StringList flags = {0};
    add_size(search, &flags, "tensor-model-parallel-size", layout->tensor, 1);
    if (layout->sequence) add_flag(search, &flags, "sequence-parallel", NULL);
    add_size(search, &flags, "context-parallel-size", layout->context, 1);
    add_size(search, &flags, "pipeline-model-parallel-size", layout->pipeline, 1);
    if (layout->pipeline > 1 && !search->keeps_segments) {
        add_flag(search, &flags, "pipeline-model-parallel-layout", segments_text(search, &proposal->segments));
    }
    add_size(search, &flags, "expert-model-parallel-size", layout->expert, 1);
    if (config_has_experts(search->model->config))
        add_size(search, &flags, "expert-tensor-parallel-size", layout->expert_tensor, layout->tensor);
    if (!search->keeps_sharding && layout->ranks > 1) {
        add_flag(search, &flags, layout->sharding == SHARDS_WEIGHTS ? "use-megatron-fsdp" : "use-distributed-optimizer",
                 NULL);
    }
    if (!search->keeps_recompute && proposal->recompute.run > 0)
        add_flag(search, &flags, "recompute-granularity", "full");
    add_size(search, &flags, "global-batch-size", (int)search->work->step_rows, 0);
    return flags;
}

static int fastest_first(const void *left, const void *right) {
    const Estimate *a = &((const Proposal *)left)->estimate, *b = &((const Proposal *)right)->estimate;
    return a->seconds != b->seconds ? (a->seconds > b->seconds) - (a->seconds < b->seconds)
                                    : (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static Proposals confirm_fastest(const Search *search) {
    Proposals fitting = {0};
    if (search->found.count > 0)
        qsort(search->found.items, (size_t)search->found.count, sizeof(Proposal), fastest_first);
    int planned = 0;
    double doubt = MEMORY_DOUBT; /* once the tries are used up, only what has ample room is planned */
    for (int64_t i = 0; i < search->found.count && fitting.count < MOST_PROPOSALS; i++) {
        Proposal proposal = search->found.items[i];
        if (proposal.estimate.bytes > doubt * search->work->cluster->memory_bytes) continue;
        if (++planned % MOST_PLANNED == 0) doubt -= 0.1;
        for (int stage = 0; stage < proposal.layout.pipeline; stage++) {
            const size_t bytes = stage_bytes(search->model, search->options, &proposal, stage).peak;
            if (bytes > proposal.peak_bytes) proposal.peak_bytes = bytes;
        }
        proposal.flags = flags_of(search, &proposal);
        if ((double)proposal.peak_bytes <= search->work->cluster->memory_bytes)
            LIST_PUSH(search->arena, fitting, proposal);
    }
    return fitting;
}

Proposals propose_layouts(Arena *arena, const Model *model, const Options *options, const Workload *work) {
    static const char *const sharding[] = {"use-distributed-optimizer", "use-megatron-fsdp", "use-torch-fsdp2",
                                           "data-parallel-sharding-strategy"};
    static const char *const recomputing[] = {"recompute-granularity", "recompute-activations"};
    Search search = {
        .arena = arena,
        .model = model,
        .options = options,
        .work = work,
        .keeps_sharding = any_given(options, sharding, COUNT(sharding)),
        .keeps_recompute = any_given(options, recomputing, COUNT(recomputing)),
        .keeps_segments = segments_are_given(options),
        .costs = ARENA_ARRAY(arena, Cost, work->pieces),
    };
    RankLayout layout;
    Error unfit;
    if (!layout_resolve(options, 0, config_has_experts(model->config), &layout, &unfit) && layout.instances == 1)
        return search.found;
    layout.ranks = work->cluster->ranks;
    const Sizes tensors = sizes_for(&search, "tensor-model-parallel-size", layout.ranks, work->cluster->ranks_in_node);
    for (int64_t t = 0; t < tensors.count; t++) {
        layout.tensor = tensors.items[t];
        layout.sequence = layout.tensor > 1 && (!options_given(options, "sequence-parallel") ||
                                                options_switch(options, "sequence-parallel"));
        const Sizes contexts = sizes_for(&search, "context-parallel-size", layout.ranks / layout.tensor,
                                         options_int(options, "seq-length") / LEAST_CONTEXT_TOKENS);
        for (int64_t c = 0; c < contexts.count; c++) {
            layout.context = contexts.items[c];
            try_experts(&search, layout);
        }
    }
    return confirm_fastest(&search);
}
