/* With BRAID_TEST_STAGED=1, braid_resident moves a GPU's data through the host and MPI, in NCCL's place. NCCL's kernels
 * spin while they wait, which starves the ranks that share their GPU, and a sanitiser sees what these copies touch. */
#include <stdlib.h>
#include <string.h>

#include "base/dtype.h"
#include "comm/transport.h"
#include "comm/watchdog.h"

bool real_open(Error *err) __asm__("__real_nccl_open");
void *real_connect(Group *group) __asm__("__real_nccl_connect");
void real_queue(void *communicator, Device *, Lane, const Move *moves, int64_t count) __asm__("__real_nccl_queue");
bool staged_open(Error *err) __asm__("__wrap_nccl_open");
void *staged_connect(Group *group) __asm__("__wrap_nccl_connect");
void staged_queue(void *communicator, Device *, Lane, const Move *moves, int64_t count) __asm__("__wrap_nccl_queue");

typedef struct Peers {
    void *communicator;
    int size, rank;
} Peers;

/* Of the GPU's memory, with its copy on the host. */
typedef struct Range {
    char *data;
    int64_t count;
    char *copy;
} Range;

typedef struct Transfer {
    Arena *arena; /* NULL once it has ended */
    Lane lane;
    Move move; /* of the copies */
    Range read, written;
    Element element; /* on the GPU; 16-bit numbers are copied as floats, which MPI can sum */
    void *pending;
} Transfer;

/* An event stands for the transfers of its lane before a place in the list. */
typedef struct Event {
    Lane lane;
    int64_t end;
} Event;

static Arena *lasting;
static LIST(Transfer) transfers;
static LIST(Event) events;
static int64_t first_open;

static bool is_staged(void) {
    const char *setting = getenv("BRAID_TEST_STAGED");
    return setting && strcmp(setting, "1") == 0;
}

bool staged_open(Error *err) {
    return is_staged() || real_open(err);
}

void *staged_connect(Group *group) {
    if (!is_staged()) return real_connect(group);
    if (!lasting) lasting = arena_new();
    Peers *peers = ARENA_NEW(lasting, Peers);
    *peers = (Peers){mpi_plugin()->connect(group->members, group->size), group->size, group->rank};
    return peers;
}

static bool is_half(Element element) {
    return element == ELEMENT_BF16 || element == ELEMENT_F16;
}

static DType half_dtype(Element element) {
    return element == ELEMENT_BF16 ? DTYPE_BF16 : DTYPE_F16;
}

static size_t gpu_bytes(const Transfer *transfer, Range range) {
    return (size_t)range.count * element_size(transfer->element);
}

static Transfer plan_transfer(const Peers *peers, Lane lane, Move move) {
    const bool root = move.peer == peers->rank;
    const bool widens = is_half(move.element) && move.kind != MOVE_GATHER && move.kind != MOVE_BROADCAST;
    Transfer transfer = {.arena = arena_new(), .lane = lane, .move = move, .element = move.element};
    if (widens) transfer.move.element = ELEMENT_FLOAT;
    const size_t size = element_size(transfer.move.element);
    const bool in_parts = move.kind == MOVE_GATHER || move.kind == MOVE_SUM_SCATTER;
    Range whole = {move.data, move.count * (in_parts ? peers->size : 1)}, own = {move.own, in_parts ? move.count : 0};
    transfer.move.data = whole.copy = arena_alloc(transfer.arena, (size_t)whole.count * size);
    transfer.move.own = own.copy = arena_alloc(transfer.arena, (size_t)own.count * size);

    const bool only_writes = move.kind == MOVE_RECEIVE || (move.kind == MOVE_BROADCAST && !root);
    const bool only_reads = move.kind == MOVE_SEND || move.kind == (root ? MOVE_BROADCAST : MOVE_SUM_TO);
    if (!only_writes) transfer.read = move.kind == MOVE_GATHER ? own : whole;
    if (!only_reads) transfer.written = move.kind == MOVE_SUM_SCATTER ? own : whole;
    return transfer;
}

static void begin_transfer(const Peers *peers, Device *device, Transfer *transfer) {
    const Range read = transfer->read;
    if (read.count > 0) {
        const bool widens = transfer->move.element != transfer->element;
        char *arrived = widens ? arena_alloc(transfer->arena, gpu_bytes(transfer, read)) : read.copy;
        device->download(device, arrived, read.data, gpu_bytes(transfer, read));
        Error stays; /* for the command's own wait */
        (void)!device->wait(device, &stays);
        if (widens) floats_from((float *)read.copy, arrived, half_dtype(transfer->element), read.count);
    }
    watch_begin();
    mpi_plugin()->begin(peers->communicator, &transfer->move, &transfer->pending);
    watch_end();
}

static void end_transfer(Device *device, Transfer *transfer) {
    watch_begin();
    mpi_plugin()->await(&transfer->pending);
    watch_end();
    const Range written = transfer->written;
    char *leaving = written.copy;
    if (transfer->move.element != transfer->element) {
        leaving = arena_alloc(transfer->arena, gpu_bytes(transfer, written));
        floats_to(leaving, half_dtype(transfer->element), (const float *)written.copy, written.count);
    }
    device->upload(device, written.data, leaving, gpu_bytes(transfer, written));
    arena_free(transfer->arena);
    transfer->arena = NULL;
}

static void end_transfers(Device *device, Event event) {
    for (int64_t i = first_open; i < event.end; i++) {
        Transfer *transfer = &transfers.items[i];
        if (transfer->arena && transfer->lane == event.lane) end_transfer(device, transfer);
    }
    while (first_open < transfers.count && !transfers.items[first_open].arena) first_open++;
}

/* A lane keeps its order. Waiting for all of it could block ranks that send to each other, so a transfer waits only for
 * those that write what it reads. */
static void await_writers(Device *device, const Transfer *reader) {
    const char *start = reader->read.data;
    for (int64_t i = transfers.count - 1; reader->read.count > 0 && i >= first_open; i--) {
        const Transfer *earlier = &transfers.items[i];
        if (!earlier->arena || earlier->lane != reader->lane || earlier->written.count == 0) continue;
        if (start < earlier->written.data + gpu_bytes(earlier, earlier->written) &&
            earlier->written.data < start + gpu_bytes(reader, reader->read)) {
            end_transfers(device, (Event){reader->lane, i + 1});
        }
    }
}

static void signal_event(Device *device, int queue, int event) {
    while (events.count <= event) LIST_PUSH(lasting, events, (Event){0});
    events.items[event] = (Event){(Lane)queue, transfers.count};
}

static void await_event(Device *device, int queue, int event) {
    if (queue == LANE_KERNELS) end_transfers(device, events.items[event]);
}

void staged_queue(void *communicator, Device *device, Lane lane, const Move *moves, int64_t count) {
    if (!is_staged()) {
        real_queue(communicator, device, lane, moves, count);
        return;
    }
    device->signal = signal_event;
    device->await = await_event;
    for (int64_t i = 0; i < count; i++) {
        if (moves[i].count == 0) continue;
        Transfer transfer = plan_transfer(communicator, lane, moves[i]);
        await_writers(device, &transfer);
        begin_transfer(communicator, device, &transfer);
        LIST_PUSH(lasting, transfers, transfer);
    }
    if (lane == LANE_KERNELS) end_transfers(device, (Event){lane, transfers.count});
}
