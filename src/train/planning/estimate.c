#include "train/planning/estimate.h"

#include <math.h>

Workload workload_of(Arena *arena, const Model *model, const Cluster *cluster, int64_t step_rows, int64_t micro_rows) {
    const int layers = model->config->layer_count;
    Workload work = {cluster, layers + 2, arena_alloc(arena, (size_t)(layers + 2) * sizeof *work.state), step_rows,
                     micro_rows};
    for (int64_t i = 0; i < model->params->list.count; i++) {
        const Param *param = model->params->list.items[i];
        const int piece = text_starts_with(param->name, "embedding.") ? 0 : 1 + (int)min_i64(param->unit, layers);
        Division division = param->spec.shard == SHARD_NONE ? DIVIDED_NOT : DIVIDED_BY_TENSOR;
        if (param->spec.stacked > 0) division = DIVIDED_AS_EXPERTS;
        StateBytes *state = &work.state[piece][division];
        const double count = (double)param->count;
        state->working += count * (double)dtype_size(param->dtype);
        for (ParamArray array = ARRAY_MASTER; array < PARAM_ARRAYS; array++) {
            if (!param_has_array(param, array, NEED_OPTIMISER)) continue;
            *(array == ARRAY_GRADIENT ? &state->gradients : &state->optimiser) += count * sizeof(float);
        }
    }
    return work;
}

/* Sums over a stage's pieces. */
typedef struct Load {
    double seconds, kept, passing;
    double held, gathered; /* bytes of parameters: always, and of the largest piece while it is whole */
    double sync_seconds;   /* of exchanging parameters and gradients, once a step or for each micro-batch */
    double update_seconds;
} Load;

static void add_state(const Workload *work, const RankLayout *l, int piece, Load *load) {
    const int row = l->tensor * l->context, experts = l->expert_tensor * l->expert;
    const int cutters[DIVISIONS] = {1, l->tensor, experts};
    double whole = 0;
    for (Division division = 0; division < DIVISIONS; division++) {
        const StateBytes *state = &work->state[piece][division];
        const int copies = row * l->data / cutters[division], sharers = copies / l->instances;
        const double working = state->working / cutters[division], gradients = state->gradients / cutters[division];
        const double optimiser = state->optimiser / cutters[division] / (l->sharding >= SHARDS_OPTIMISER ? sharers : 1);
        load->held += optimiser + gradients / (l->sharding >= SHARDS_GRADIENTS ? sharers : 1) +
                      working / (l->sharding == SHARDS_WEIGHTS ? sharers : 1);
        load->update_seconds += 2.5 * optimiser / work->cluster->memory_rate; /* read and written, with the rest */
        if (copies == 1) continue;
        whole += (l->sharding >= SHARDS_GRADIENTS ? gradients : 0) + (l->sharding == SHARDS_WEIGHTS ? working : 0);
        const double second =
            l->sharding == SHARDS_NOTHING ? gradients : working * (l->sharding == SHARDS_WEIGHTS ? 2 : 1);
        load->sync_seconds +=
            (gradients + second) * (1 - 1.0 / copies) / ring_rate(work->cluster, copies, cutters[division]);
    }
    load->gathered = fmax(load->gathered, whole);
}

static Load stage_load(const Workload *work, const RankLayout *layout, const Segments *segments, const Cost *costs,
                       int stage) {
    Load load = {0};
    for (int s = stage; s < segments->count; s += layout->pipeline) {
        const int end = segments->starts[s + 1] + 1 + (s == segments->count - 1);
        for (int piece = s == 0 ? 0 : segments->starts[s] + 1; piece < end; piece++) {
            load.seconds += costs[piece].seconds;
            load.kept += costs[piece].kept_bytes;
            load.passing = fmax(load.passing, costs[piece].passing_bytes);
            add_state(work, layout, piece, &load);
        }
    }
    return load;
}

Estimate estimate_layout(const Workload *work, const RankLayout *layout, const Segments *segments, const Cost *costs) {
    const int stages = layout->pipeline, chunks = segments->count / stages;
    const double rounds = (double)ceil_div(work->step_rows, work->micro_rows * layout->data);
    const bool near = layout->ranks <= work->cluster->ranks_in_node;
    const double border = stages == 1 ? 0 : costs[0].border_bytes;
    const double crossing = 2 * chunks * border / (near ? work->cluster->link_rate : work->cluster->network_rate);
    Estimate estimate = {0};
    double slowest = 0, all = 0, afterwards = 0;
    for (int stage = 0; stage < stages; stage++) {
        const Load load = stage_load(work, layout, segments, costs, stage);
        const bool every_round = layout->sharding >= SHARDS_GRADIENTS;
        const double round = fmax(load.seconds, every_round ? load.sync_seconds : 0) + crossing;
        /* The last backward pass hides the gradients' sum, but not the weights' return, a third of the bytes. */
        const double exposed = every_round ? 0 : fmax(load.sync_seconds / 3, load.sync_seconds - 2 * load.seconds / 3);
        slowest = fmax(slowest, round);
        all += round;
        afterwards = fmax(afterwards, exposed + load.update_seconds);

        const double ahead =
            chunks == 1 ? stages - stage : (double)(2 * (stages - stage - 1) + chunks * stages) / chunks;
        const double bytes =
            load.held + 2 * load.gathered + load.passing + fmin(ahead, rounds) * (load.kept + 4 * chunks * border);
        estimate.bytes = fmax(estimate.bytes, bytes);
    }
    const double filling = (all - slowest) / chunks;
    estimate.seconds = fmax(rounds * slowest + filling, all) + afterwards;
    return estimate;
}

void balance_segments(const Workload *work, const Cost *costs, int step, Segments *segments) {
    const int layers = work->pieces - 2;
    double left = 0;
    for (int piece = 0; piece < work->pieces; piece++) left += costs[piece].seconds;
    int next = 0;
    for (int s = 0; s < segments->count - 1; s++) {
        const double even = left / (segments->count - s);
        double taken = s == 0 ? costs[0].seconds : 0;
        segments->starts[s] = next;
        for (; next < layers; next += step) {
            double more = 0;
            for (int layer = next; layer < next + step; layer++) more += costs[1 + layer].seconds;
            if (taken + more / 2 > even) break;
            taken += more;
        }
        left -= taken;
    }
    segments->starts[segments->count - 1] = next;
    segments->starts[segments->count] = layers;
}
