/* What a layer costs a rank, read off the graph of a pipeline segment that holds only that layer. */
#pragma once

#include "train/step.h"

/* The hardware that predictions assume. Rates are per second and per rank. */
typedef struct Cluster {
    int ranks, ranks_in_node;
    double memory_bytes, flops, memory_rate;
    double link_rate, network_rate; /* of sending, within a node and between nodes */
} Cluster;

Cluster cluster_resolve(const Options *options, const Device *device, int ranks);

/* The rate at which each of `size` ranks, `stride` apart, sends in a ring. That uses all its node's network cards. */
double ring_rate(const Cluster *cluster, int64_t size, int64_t stride);

/* For one micro-batch. */
typedef struct Cost {
    double seconds;       /* of both passes, with the exchanges that they wait for */
    double kept_bytes;    /* from the forward pass to the backward */
    double passing_bytes; /* the most that it needs beside those */
    double border_bytes;
} Cost;

/* What stands for a layer's number: the embedding, and all that follows the last layer. */
enum { COST_OF_START = -1, COST_OF_FINISH = -2 };

/* Only the layout's tensor, context and expert sizes matter. */
Cost layer_cost(const Model *model, const Cluster *cluster, RankLayout layout, const Recompute *recompute, int layer,
                int64_t micro_rows, int64_t seq_length);
