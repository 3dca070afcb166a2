#include "comm/mesh.h"

#include <string.h>

#include "comm/transport.h"
#include "comm/watchdog.h"
#include "comm/world.h"

Mesh *mesh_new(Arena *arena, const RankLayout *layout, int rank, Device *device) {
    Mesh *mesh = ARENA_NEW(arena, Mesh);
    *mesh = (Mesh){.arena = arena, .layout = *layout, .rank = rank, .device = device};
    return mesh;
}

Mesh *mesh_alone(Arena *arena, Device *device) {
    static const RankLayout one = {.ranks = 1,
                                   .tensor = 1,
                                   .context = 1,
                                   .data = 1,
                                   .pipeline = 1,
                                   .expert_tensor = 1,
                                   .expert = 1,
                                   .expert_data = 1,
                                   .instances = 1};
    return mesh_new(arena, &one, 0, device);
}

Mesh *mesh_of_hosts(Arena *arena) {
    Mesh *mesh = mesh_alone(arena, NULL);
    mesh->layout.ranks = mesh->layout.data = mesh->layout.expert_data = world()->ranks;
    mesh->rank = world()->rank;
    return mesh;
}

static bool (*unwatched_wait)(Device *, Error *);

static bool watched_wait(Device *device, Error *err) {
    const bool ok = unwatched_wait(device, err);
    watch_drained();
    return ok;
}

bool mesh_connect(Mesh *mesh, double limit_seconds, Error *err) {
    REQUIRE(mesh->layout.ranks == world()->ranks && mesh->rank == world()->rank);
    if (mesh->layout.ranks == 1) return true;
    mesh->connected = true;
    watchdog_set_limit(limit_seconds);
    if (mesh->device->is_host) return true;
    unwatched_wait = mesh->device->wait;
    mesh->device->wait = watched_wait;
    return nccl_open(err);
}

enum { AXIS_COUNT = 7 };

/* A rank's index on each axis, in the order of their bits. */
static void find_place(const RankLayout *l, int rank, int place[AXIS_COUNT]) {
    const int row = l->tensor * l->context, outer = rank / row;
    const int stage = l->pipeline_before_data ? outer % l->pipeline : outer / l->data;
    const int data = l->pipeline_before_data ? outer / l->pipeline : outer % l->data;
    const int in_stage = rank % row + row * data;
    const int indices[AXIS_COUNT] = {rank % l->tensor,
                                     rank % row / l->tensor,
                                     data,
                                     in_stage % l->expert_tensor,
                                     in_stage / l->expert_tensor % l->expert,
                                     in_stage / (l->expert_tensor * l->expert),
                                     stage};
    memcpy(place, indices, sizeof indices);
}

static bool differ_only_on(const RankLayout *layout, Axes axes, const int *own, const int *other) {
    enum { OF_EXPERTS = 3, STAGE = 6 };
    const int first = axes & (AXIS_EXPERT_TENSOR | AXIS_EXPERT | AXIS_EXPERT_DATA) ? OF_EXPERTS : 0;
    for (int axis = first; axis < first + OF_EXPERTS; axis++) {
        if (own[axis] != other[axis] && !(axes & 1 << axis)) return false;
    }
    const bool both_ends = own[STAGE] + other[STAGE] == layout->pipeline - 1 && own[STAGE] * other[STAGE] == 0;
    return own[STAGE] == other[STAGE] || axes & AXIS_PIPELINE || (axes & AXIS_ENDS && both_ends);
}

/* Groups with the same members are one, so that they share their connections. */
static Group *group_of(Mesh *mesh, const int *members, int size) {
    for (int64_t i = 0; i < mesh->groups.count; i++) {
        Group *known = mesh->groups.items[i];
        if (known->size == size && memcmp(known->members, members, (size_t)size * sizeof(int)) == 0) return known;
    }
    Group *group = ARENA_NEW(mesh->arena, Group);
    *group = (Group){.mesh = mesh, .size = size, .members = members};
    while (members[group->rank] != mesh->rank) group->rank++;
    LIST_PUSH(mesh->arena, mesh->groups, group);
    return group;
}

Group *mesh_group(Mesh *mesh, Axes axes) {
    if (mesh->by_axes[axes]) return mesh->by_axes[axes];
    int own[AXIS_COUNT], other[AXIS_COUNT], size = 0;
    int *members = ARENA_ARRAY(mesh->arena, int, mesh->layout.ranks);
    find_place(&mesh->layout, mesh->rank, own);
    for (int rank = 0; rank < mesh->layout.ranks; rank++) {
        find_place(&mesh->layout, rank, other);
        if (differ_only_on(&mesh->layout, axes, own, other)) members[size++] = rank;
    }
    return mesh->by_axes[axes] = group_of(mesh, members, size);
}

Group *group_run(Group *group, int count) {
    REQUIRE(group->size % count == 0);
    const int size = group->size / count;
    return group_of(group->mesh, group->members + (group->rank - group->rank % size), size);
}

Group *group_across_runs(Group *group, int count) {
    const int size = group->size / count;
    int *members = ARENA_ARRAY(group->mesh->arena, int, count);
    for (int i = 0; i < count; i++) members[i] = group->members[i * size + group->rank % size];
    return group_of(group->mesh, members, count);
}
