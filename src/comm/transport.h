/* What moves data between processes: MPI for the host's memory, and NCCL for a GPU's. Nothing outside comm/ sees it.
 * A failure of either ends the job, since the other ranks could not go on. */
#pragma once

#include "base/error.h"
#include "comm/mesh.h"

typedef enum Element {
    ELEMENT_BYTE,
    ELEMENT_INT32,
    ELEMENT_FLOAT,
    ELEMENT_DOUBLE,
    ELEMENT_BF16, /* the 16-bit types are summed on a GPU only */
    ELEMENT_F16,
    ELEMENT_KINDS,
} Element;

static inline size_t element_size(Element element) {
    static const size_t sizes[ELEMENT_KINDS] = {1, 4, 4, 8, 2, 2};
    return sizes[element];
}

typedef enum MoveKind {
    MOVE_SUM,         /* in place, to all */
    MOVE_MAX,         /* likewise */
    MOVE_SUM_TO,      /* in place, to `peer` alone */
    MOVE_BROADCAST,   /* from `peer` */
    MOVE_SEND,        /* to `peer` */
    MOVE_RECEIVE,     /* from `peer` */
    MOVE_GATHER,      /* `data` has `count` for each rank, and gets every rank's `own` */
    MOVE_SUM_SCATTER, /* `own` gets the sum of this rank's `count` of every rank's `data` */
} MoveKind;

typedef struct Move {
    MoveKind kind;
    Element element;
    void *data;
    int64_t count;
    int peer;  /* a rank of the group */
    void *own; /* MOVE_GATHER takes it from its place in `data` too, and on a GPU so does MOVE_SUM_SCATTER */
} Move;

typedef struct MpiPlace {
    int rank, ranks, rank_in_node, ranks_in_node;
} MpiPlace;

/* The plug-in's one symbol. It alone links to MPI, so braid starts where there is none. */
#define MPI_PLUGIN_SYMBOL "braid_mpi_plugin_1"

typedef struct MpiPlugin {
    MpiPlace (*start)(void); /* takes over an MPI that the caller has started */
    void (*finish)(void);
    void (*abort)(int status);

    /* Whether every rank calls this within the time. Once only. */
    bool (*all_fail)(double seconds);

    /* A communicator of these ranks, all of which call this. It lasts until `finish`. */
    void *(*connect)(const int *members, int count);

    /* `*pending` starts as NULL, collects moves, and is NULL again when `await` has seen them all end. */
    void (*begin)(void *communicator, const Move *move, void **pending);
    void (*await)(void **pending);
} MpiPlugin;

/* NULL in a process that no launcher started. */
const MpiPlugin *mpi_plugin(void);

bool nccl_open(Error *err);

/* A communicator of the group's members, all of which call this. */
void *nccl_connect(Group *group);

/* Puts the moves in the device's queue of that lane as one batch, which goes on side by side. */
void nccl_queue(void *communicator, Device *device, Lane lane, const Move *moves, int64_t count);
