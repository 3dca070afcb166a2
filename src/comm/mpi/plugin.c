/* The plug-in that holds every call of MPI. MPI's own handler ends the job if one of them fails. */
#include <limits.h>
#include <math.h>
#include <mpi.h>
#include <sched.h>
#include <stdlib.h>
#include <time.h>

#include "comm/transport.h"

/* MPI's counts are ints. A sum takes twice its size in memory that no plan knows of, so sums go in small pieces, of
 * which only the latest is under way. */
enum { MOST_AT_ONCE = 1 << 30, MOST_SUMMED_AT_ONCE = 1 << 19 };

typedef struct Pending {
    MPI_Request request;
    struct Pending *next;
} Pending;

static Pending *latest_sum;
static bool started_here;
static MPI_Comm everyone, failures; /* copies, so that the caller's own messages never meet braid's */

static void *allocate(size_t bytes) {
    void *memory = malloc(bytes);
    if (!memory) MPI_Abort(MPI_COMM_WORLD, ERROR_SYSTEM);
    return memory;
}

static MpiPlace start(void) {
    int running, level;
    MPI_Initialized(&running);
    started_here = !running;
    if (started_here) MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &level);
    MPI_Comm_dup(MPI_COMM_WORLD, &everyone);
    MPI_Comm_dup(MPI_COMM_WORLD, &failures);

    MpiPlace place;
    MPI_Comm node;
    MPI_Comm_rank(everyone, &place.rank);
    MPI_Comm_size(everyone, &place.ranks);
    MPI_Comm_split_type(everyone, MPI_COMM_TYPE_SHARED, place.rank, MPI_INFO_NULL, &node);
    MPI_Comm_rank(node, &place.rank_in_node);
    MPI_Comm_size(node, &place.ranks_in_node);
    MPI_Comm_free(&node);
    return place;
}

static void finish(void) {
    if (started_here) MPI_Finalize();
}

static void abort_job(int status) {
    MPI_Abort(MPI_COMM_WORLD, status);
}

/* MPI's own wait spins, which starves the ranks that it waits for wherever they share cores. */
static bool poll_request(MPI_Request *request, double limit) {
    static const double patience = 1e-3;
    static const struct timespec nap = {.tv_nsec = 100000};
    const double started = MPI_Wtime();
    for (;;) {
        int done;
        MPI_Test(request, &done, MPI_STATUS_IGNORE);
        const double waited = MPI_Wtime() - started;
        if (done || waited > limit) return done;
        if (waited > patience) nanosleep(&nap, NULL);
        sched_yield();
    }
}

static bool all_fail(double seconds) {
    MPI_Request request;
    MPI_Ibarrier(failures, &request);
    return poll_request(&request, seconds); /* NOLINT(clang-analyzer-optin.mpi.MPI-Checker): it tests the request */
}

static void *connect_ranks(const int *members, int count) {
    MPI_Group all, some;
    MPI_Comm *communicator = allocate(sizeof(MPI_Comm));
    MPI_Comm_group(everyone, &all);
    MPI_Group_incl(all, count, members, &some);
    MPI_Comm_create_group(everyone, some, 0, communicator);
    MPI_Group_free(&some);
    MPI_Group_free(&all);
    return communicator;
}

static void begin_piece(MPI_Comm group, const Move *move, char *data, int count, MPI_Request *request) {
    MPI_Datatype types[ELEMENT_KINDS] = {MPI_BYTE, MPI_INT32_T, MPI_FLOAT, MPI_DOUBLE, MPI_UINT16_T, MPI_UINT16_T};
    MPI_Datatype type = types[move->element];
    int rank;
    MPI_Comm_rank(group, &rank);
    const void *own =
        move->own == data + (size_t)rank * (size_t)count * element_size(move->element) ? MPI_IN_PLACE : move->own;
    switch (move->kind) {
    case MOVE_SUM: MPI_Iallreduce(MPI_IN_PLACE, data, count, type, MPI_SUM, group, request); break;
    case MOVE_MAX: MPI_Iallreduce(MPI_IN_PLACE, data, count, type, MPI_MAX, group, request); break;
    case MOVE_SUM_TO:
        MPI_Ireduce(rank == move->peer ? MPI_IN_PLACE : data, data, count, type, MPI_SUM, move->peer, group, request);
        break;
    case MOVE_BROADCAST: MPI_Ibcast(data, count, type, move->peer, group, request); break;
    case MOVE_SEND: MPI_Isend(data, count, type, move->peer, 0, group, request); break;
    case MOVE_RECEIVE: MPI_Irecv(data, count, type, move->peer, 0, group, request); break;
    case MOVE_GATHER: MPI_Iallgather(own, count, type, data, count, type, group, request); break;
    case MOVE_SUM_SCATTER: MPI_Ireduce_scatter_block(data, move->own, count, type, MPI_SUM, group, request); break;
    }
}

static void begin(void *communicator, const Move *move, void **pending) {
    const bool sums = move->kind == MOVE_SUM || move->kind == MOVE_SUM_TO;
    int64_t most = sums ? MOST_SUMMED_AT_ONCE : MOST_AT_ONCE;
    if (move->kind == MOVE_GATHER || move->kind == MOVE_SUM_SCATTER) most = INT_MAX;
    for (int64_t done = 0; done < move->count; done += most) {
        Pending *piece = allocate(sizeof *piece);
        piece->next = *pending;
        *pending = piece;
        if (sums && latest_sum) poll_request(&latest_sum->request, HUGE_VAL);
        if (sums) latest_sum = piece;
        begin_piece(*(MPI_Comm *)communicator, move, (char *)move->data + (size_t)done * element_size(move->element),
                    (int)min_i64(most, move->count - done), &piece->request);
    }
}

static void await(void **pending) {
    while (*pending) {
        Pending *piece = *pending;
        poll_request(&piece->request, HUGE_VAL);
        *pending = piece->next;
        if (piece == latest_sum) latest_sum = NULL;
        free(piece);
    }
}

__attribute__((visibility("default"))) const MpiPlugin braid_mpi_plugin_1 = {
    .start = start,
    .finish = finish,
    .abort = abort_job,
    .all_fail = all_fail,
    .connect = connect_ranks,
    .begin = begin,
    .await = await,
};
