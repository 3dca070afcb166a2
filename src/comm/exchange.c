#include "comm/exchange.h"

#include <limits.h>
#include <string.h>

#include "comm/transport.h"
#include "comm/watchdog.h"

static Element element_of(DType dtype) {
    if (dtype == DTYPE_BF16) return ELEMENT_BF16;
    if (dtype == DTYPE_F16) return ELEMENT_F16;
    if (dtype == DTYPE_I32) return ELEMENT_INT32;
    REQUIRE(dtype == DTYPE_F32 || dtype == DTYPE_U8);
    return dtype == DTYPE_F32 ? ELEMENT_FLOAT : ELEMENT_BYTE;
}

static bool uses_mpi(const Group *group, Lane lane) {
    return lane == LANE_HOST || group->mesh->device->is_host;
}

static void await_mpi(void **pending) {
    watch_begin();
    mpi_plugin()->await(pending);
    watch_end();
}

/* Communicators last as long as the process, since ending one may wait for every member. So all meshes share them:
 * otherwise each model that is opened would leave behind NCCL's buffers and threads. */
typedef struct Connection {
    const int *members;
    int size;
    Lane lane;
    bool by_mpi;
    void *communicator;
} Connection;

static Arena *connections_arena;
static LIST(Connection) connections;

static void *known_communicator(const Group *group, Lane lane) {
    for (int64_t i = 0; i < connections.count; i++) {
        const Connection *known = &connections.items[i];
        if (known->size != group->size || known->lane != lane || known->by_mpi != uses_mpi(group, lane)) continue;
        if (memcmp(known->members, group->members, (size_t)group->size * sizeof(int)) == 0) return known->communicator;
    }
    return NULL;
}

static void *new_communicator(Group *group, Lane lane) {
    const bool by_mpi = uses_mpi(group, lane);
    watch_begin();
    void *made = by_mpi ? mpi_plugin()->connect(group->members, group->size) : nccl_connect(group);
    watch_end();

    if (!connections_arena) connections_arena = arena_new();
    const int *members = arena_copy(connections_arena, group->members, (size_t)group->size * sizeof(int));
    LIST_PUSH(connections_arena, connections, (Connection){members, group->size, lane, by_mpi, made});
    return made;
}

static void *communicator_of(Group *group, Lane lane) {
    void **own = &group->communicators[lane];
    if (!*own) *own = known_communicator(group, lane);
    if (!*own) *own = new_communicator(group, lane);
    return *own;
}

/* Starting a sum waits for the one before it. */
static void begin_mpi(Group *group, Lane lane, const Move *move, void **pending) {
    void *communicator = communicator_of(group, lane);
    watch_begin();
    mpi_plugin()->begin(communicator, move, pending);
    watch_end();
}

static void move_on_host(Group *group, Move move) {
    if (group->size == 1) return;
    void *pending = NULL;
    begin_mpi(group, LANE_HOST, &move, &pending);
    await_mpi(&pending);
}

void group_connect(Group *group, Lane lane) {
    if (group->size > 1) communicator_of(group, lane);
}

/* Event 0 marks where the kernels stand when an exchange starts. A lane's number is that of its queue. */
static void queue_on_gpu(Group *group, Lane lane, const Move *moves, int64_t count) {
    Device *device = group->mesh->device;
    void *communicator = communicator_of(group, lane);
    if (lane != LANE_KERNELS) {
        device->signal(device, LANE_KERNELS, 0);
        device->await(device, lane, 0);
    }
    watch_queued();
    nccl_queue(communicator, device, lane, moves, count);
}

static void open_ticket(Mesh *mesh, Ticket *ticket) {
    ticket->mesh = mesh;
    if (mesh->device->is_host) return;
    if (ticket->event == 0) ticket->event = ++mesh->events;
    mesh->device->signal(mesh->device, ticket->lane, ticket->event);
}

void ticket_await(Ticket *ticket) {
    if (!ticket->mesh) return;
    Device *device = ticket->mesh->device;
    if (device->is_host) {
        await_mpi(&ticket->pending);
    } else {
        device->await(device, LANE_KERNELS, ticket->event);
    }
    ticket->mesh = NULL;
}

static void move_on_device(Group *group, const Move *moves, int64_t count, Ticket *ticket) {
    if (group->size == 1) return;
    const Lane lane = ticket ? ticket->lane : LANE_KERNELS;
    if (uses_mpi(group, lane)) {
        void *own = NULL, **pending = ticket ? &ticket->pending : &own;
        for (int64_t i = 0; i < count; i++) begin_mpi(group, lane, &moves[i], pending);
        if (!ticket) await_mpi(pending);
    } else {
        queue_on_gpu(group, lane, moves, count);
    }
    if (ticket) open_ticket(group->mesh, ticket);
}

void all_reduce(Group *group, void *data, int64_t count, DType dtype, Ticket *ticket) {
    move_on_device(group, &(Move){MOVE_SUM, element_of(dtype), data, count}, 1, ticket);
}

void all_reduce_doubles(Group *group, double *data, int64_t count) {
    move_on_device(group, &(Move){MOVE_SUM, ELEMENT_DOUBLE, data, count}, 1, NULL);
}

static void move_evenly(Group *group, MoveKind kind, void *whole, void *own, int64_t count, DType dtype) {
    REQUIRE(count <= INT_MAX);
    Device *device = group->mesh->device;
    if (group->size == 1 && whole != own) {
        const bool gathers = kind == MOVE_GATHER;
        device->copy(device, gathers ? whole : own, gathers ? own : whole, (size_t)count * dtype_size(dtype));
    }
    move_on_device(group, &(Move){kind, element_of(dtype), whole, count, .own = own}, 1, NULL);
}

void all_gather(Group *group, void *whole, const void *own, int64_t count, DType dtype) {
    move_evenly(group, MOVE_GATHER, whole, (void *)own, count, dtype);
}

void reduce_scatter(Group *group, void *own, const void *whole, int64_t count, DType dtype) {
    move_evenly(group, MOVE_SUM_SCATTER, (void *)whole, own, count, dtype);
}

/* NCCL is fastest with one call for equal parts. MPI has no such sum in place, so there each part moves by itself. */
static void move_parts(Group *group, bool gathers, char *data, const int64_t *cuts, DType dtype, Ticket *ticket) {
    const int ranks = group->size;
    if (ranks <= 1) return;
    bool even = !group->mesh->device->is_host;
    for (int r = 0; r <= group->size; r++) even &= cuts[r] == r * cuts[1];
    const Element element = element_of(dtype);
    if (even) {
        char *own = data + (size_t)cuts[group->rank] * dtype_size(dtype);
        move_on_device(group, &(Move){gathers ? MOVE_GATHER : MOVE_SUM_SCATTER, element, data, cuts[1], .own = own}, 1,
                       ticket);
        return;
    }
    Move moves[ranks];
    for (int r = 0; r < ranks; r++) {
        char *part = data + (size_t)cuts[r] * dtype_size(dtype);
        moves[r] = (Move){gathers ? MOVE_BROADCAST : MOVE_SUM_TO, element, part, cuts[r + 1] - cuts[r], r};
    }
    move_on_device(group, moves, ranks, ticket);
}

void gather_parts(Group *group, void *data, const int64_t *cuts, DType dtype, Ticket *ticket) {
    move_parts(group, true, data, cuts, dtype, ticket);
}

void reduce_parts(Group *group, void *data, const int64_t *cuts, DType dtype, Ticket *ticket) {
    move_parts(group, false, data, cuts, dtype, ticket);
}

static void copy_own_messages(const Group *group, const Message *messages, int64_t count) {
    Device *device = group->mesh->device;
    int64_t from = 0;
    for (int64_t to = 0; to < count; to++) {
        if (messages[to].sends || messages[to].peer != group->rank || messages[to].bytes == 0) continue;
        while (!messages[from].sends || messages[from].peer != group->rank || messages[from].bytes == 0) from++;
        device->copy(device, messages[to].data, messages[from++].data, messages[to].bytes);
    }
}

void exchange_messages(Group *group, const Message *messages, int64_t count) {
    copy_own_messages(group, messages, count);
    if (count <= 0 || group->size == 1) return;
    Move moves[count];
    for (int64_t i = 0; i < count; i++) {
        const Message *m = &messages[i];
        moves[i] = (Move){m->sends ? MOVE_SEND : MOVE_RECEIVE, ELEMENT_BYTE, m->data,
                          m->peer == group->rank ? 0 : (int64_t)m->bytes, m->peer};
    }
    if (!messages[0].ticket) {
        move_on_device(group, moves, count, NULL);
    } else if (group->mesh->device->is_host) {
        for (int64_t i = 0; i < count; i++) move_on_device(group, &moves[i], 1, messages[i].ticket);
    } else {
        queue_on_gpu(group, messages[0].ticket->lane, moves, count);
        for (int64_t i = 0; i < count; i++) open_ticket(group->mesh, messages[i].ticket);
    }
}

void host_sum(Group *group, double *values, int64_t count) {
    move_on_host(group, (Move){MOVE_SUM, ELEMENT_DOUBLE, values, count});
}

void host_max(Group *group, double *values, int64_t count) {
    move_on_host(group, (Move){MOVE_MAX, ELEMENT_DOUBLE, values, count});
}

void host_merge(Group *group, void *words, int64_t count) {
    move_on_host(group, (Move){MOVE_SUM, ELEMENT_INT32, words, count});
}

void host_broadcast(Group *group, void *data, size_t bytes, int root) {
    move_on_host(group, (Move){MOVE_BROADCAST, ELEMENT_BYTE, data, (int64_t)bytes, root});
}

void host_gather(Group *group, void *whole, const void *own, size_t bytes) {
    REQUIRE(bytes <= INT_MAX);
    char *place = (char *)whole + (size_t)group->rank * bytes;
    memmove(place, own, bytes);
    move_on_host(group, (Move){MOVE_GATHER, ELEMENT_BYTE, whole, (int64_t)bytes, .own = place});
}

Bytes *host_gather_bytes(Arena *arena, Group *group, Bytes own) {
    Bytes *all = ARENA_ARRAY(arena, Bytes, group->size);
    host_gather(group, all, &own, sizeof own);
    for (int r = 0; r < group->size; r++) {
        char *data = arena_alloc(arena, all[r].size + 1); /* with a NUL, for text */
        if (r == group->rank && own.size > 0) memcpy(data, own.data, own.size);
        host_broadcast(group, data, all[r].size, r);
        all[r].data = data;
    }
    return all;
}

bool host_agree(Group *group, bool ok, Error *err) {
    double from_end = ok ? 0 : group->size - group->rank;
    host_max(group, &from_end, 1);
    if (from_end == 0) return ok;
    host_broadcast(group, err, sizeof *err, group->size - (int)from_end);
    return false;
}
