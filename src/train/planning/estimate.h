/* A layout's step time and memory, from its layers' costs. It is quick enough to try tens of thousands. */
#pragma once

#include "train/planning/costs.h"

/* The whole model's parameters in one place, by who divides them. */
typedef enum Division { DIVIDED_NOT, DIVIDED_BY_TENSOR, DIVIDED_AS_EXPERTS, DIVISIONS } Division;

typedef struct StateBytes {
    double working, gradients, optimiser;
} StateBytes;

/* A pipeline's pieces are the start, each layer, and the finish. */
typedef struct Workload {
    const Cluster *cluster;
    int pieces;
    StateBytes (*state)[DIVISIONS]; /* by piece */
    int64_t step_rows, micro_rows;
} Workload;

Workload workload_of(Arena *arena, const Model *model, const Cluster *cluster, int64_t step_rows, int64_t micro_rows);

typedef struct Estimate {
    double seconds;
    double bytes;
} Estimate;

/* `costs` is by piece. */
Estimate estimate_layout(const Workload *work, const RankLayout *layout, const Segments *segments, const Cost *costs);

/* Fills the starts of `segments` so that the stages take about equally long. Each is a multiple of `step`. */
void balance_segments(const Workload *work, const Cost *costs, int step, Segments *segments);
