/* A rank's place in a layout, and the groups of ranks that it exchanges data with. */
#pragma once

#include "comm/layout.h"
#include "kernels/device.h"

/* A group is the ranks that differ on some axes only. Those of experts do not mix with the first three. */
typedef enum Axes {
    AXIS_NONE = 0,
    AXIS_TENSOR = 1 << 0,
    AXIS_CONTEXT = 1 << 1,
    AXIS_DATA = 1 << 2,
    AXIS_EXPERT_TENSOR = 1 << 3,
    AXIS_EXPERT = 1 << 4,
    AXIS_EXPERT_DATA = 1 << 5,
    AXIS_PIPELINE = 1 << 6,
    AXIS_ENDS = 1 << 7,                     /* the first stage and the last */
    AXES_TOKENS = AXIS_CONTEXT | AXIS_DATA, /* ranks with different tokens inside a layer */
    AXES_STAGE = AXIS_TENSOR | AXES_TOKENS,
    AXES_ALL = AXES_STAGE | AXIS_PIPELINE,
} Axes;

/* Exchanges in different lanes go on side by side. The first is in order with the kernels. */
typedef enum Lane { LANE_KERNELS, LANE_PARAMS, LANE_PIPELINE, LANE_HOST, LANES_IN_ALL } Lane;

typedef struct Mesh Mesh;

/* Its members are in the order of their ranks. They are connected at the first exchange, which all must join. */
typedef struct Group {
    Mesh *mesh;
    int size, rank;
    const int *members;
    void *communicators[LANES_IN_ALL];
} Group;

struct Mesh {
    Arena *arena;
    RankLayout layout;
    int rank;
    Device *device;
    bool connected; /* to other ranks: it is neither alone nor only for planning */
    Group *by_axes[2 * AXIS_ENDS];
    LIST(Group *) groups;
    int events; /* of the device, that tickets have taken */
};

/* A mesh that only plans may be any rank's. Its groups then exchange nothing. */
Mesh *mesh_new(Arena *arena, const RankLayout *layout, int rank, Device *device);
Mesh *mesh_alone(Arena *arena, Device *device);

/* All the world's ranks and no device, for exchanges of the host's memory before a layout is known. */
Mesh *mesh_of_hosts(Arena *arena);

/* Makes a mesh of the world's ranks ready for exchanges. A rank that then waits longer than the limit ends the job. */
bool mesh_connect(Mesh *mesh, double limit_seconds, Error *err);

Group *mesh_group(Mesh *mesh, Axes axes);

/* With a group cut into `count` equal runs: this rank's run, and the ranks at its place in every run. */
Group *group_run(Group *group, int count);
Group *group_across_runs(Group *group, int count);
