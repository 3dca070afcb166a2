/* The executor: a finished graph, planned and bound to memory. Running it allocates nothing and waits for nothing,
 * and on a GPU it is replayed as one recording. */
#pragma once

#include "graph/graph.h"

/* The memory of activations. The programs of a model take turns in one, so a run may overwrite another's tensors. */
typedef struct Workspace {
    Device *device;
    char *memory;
    size_t bytes;
} Workspace;

typedef enum Direction { FORWARD, BACKWARD, DIRECTIONS } Direction;

/* A pass has one recording in which every gradient is added to, and one for the start of a step. */
typedef struct Replay {
    Recording *recording;
    uint64_t overwriting; /* see choose_overwriting_nodes */
} Replay;

typedef struct Program {
    Graph *graph;
    size_t workspace_bytes, buffer_bytes;
    size_t slot_bytes, slot_offset; /* if its graph has slots. The workspace has room for one, at its end. */
    char *memory;                   /* what its nodes are bound to */
    Replay replays[DIRECTIONS][2];
    double *node_seconds; /* while set, runs go node by node, wait for the device, and add each node's time here */
} Program;

/* The workspace's device memory is released with `arena`. */
Workspace *workspace_new(Arena *arena, Device *device);

/* Grows the workspace to `bytes` if it is smaller, which unloads its programs. */
bool workspace_reserve(Workspace *workspace, size_t bytes, Error *err);

/* Differentiates and plans `graph`, without touching the device. The result lives as long as the graph. */
Program *program_compile(Graph *graph);

/* Gets a program ready to run: allocates its buffers, and grows the workspace if need be, which unloads the others.
 * It costs nothing if the program is loaded already. */
bool program_load(Program *program, Workspace *workspace, Error *err);

/* Makes the next program_load start afresh, as it must after the release of a buffer. */
void program_unload(Program *program);

/* Makes a loaded program keep its micro-batch in the slot at that offset, which lies past what it uses otherwise. */
void program_use_slot(Program *program, size_t offset);

/* Queues a pass. The device's `wait` reports any failure. */
void program_run(Program *program, Direction direction);

/* While it is set, the programs that this thread runs are not recorded, and call `inspect` before each node. */
typedef void (*Inspector)(void *context, const Program *program, int64_t node_number);
void program_set_inspector(Inspector inspect, void *context);

/* The address of a pinned tensor; and queued copies of its first `bytes`. */
void *program_address(const Program *program, const Tensor *x);
void program_upload(const Program *program, const Tensor *x, const void *host, size_t bytes);
void program_download(const Program *program, void *host, const Tensor *x, size_t bytes);
