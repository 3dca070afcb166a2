/* NCCL, opened at run time. Its types and constants here have been the same since version 2.10. */
#include "base/library.h"
#include "comm/exchange.h"
#include "comm/transport.h"
#include "comm/world.h"

enum { NCCL_SUM = 0, NCCL_MAX = 2, NCCL_ID_BYTES = 128 };

typedef struct NcclId {
    char bytes[NCCL_ID_BYTES];
} NcclId;

static const int nccl_types[ELEMENT_KINDS] = {[ELEMENT_BYTE] = 1,  [ELEMENT_INT32] = 2,  [ELEMENT_F16] = 6,
                                              [ELEMENT_FLOAT] = 7, [ELEMENT_DOUBLE] = 8, [ELEMENT_BF16] = 9};

static struct {
    const char *(*error_text)(int status);
    int (*new_id)(NcclId *id);
    int (*connect)(void **communicator, int count, NcclId id, int rank);
    int (*batch_start)(void);
    int (*batch_end)(void);
    int (*all_reduce)(const void *from, void *to, size_t count, int type, int op, void *communicator, void *stream);
    int (*reduce)(const void *from, void *to, size_t count, int type, int op, int root, void *communicator,
                  void *stream);
    int (*broadcast)(const void *from, void *to, size_t count, int type, int root, void *communicator, void *stream);
    int (*send)(const void *from, size_t count, int type, int peer, void *communicator, void *stream);
    int (*receive)(void *to, size_t count, int type, int peer, void *communicator, void *stream);
    int (*all_gather)(const void *from, void *to, size_t count, int type, void *communicator, void *stream);
    int (*reduce_scatter)(const void *from, void *to, size_t count, int type, int op, void *communicator, void *stream);
} nccl;

bool nccl_open(Error *err) {
    static const char *const files[] = {"libnccl.so.2", "/usr/local/cuda/lib64/libnccl.so.2", NULL};
    const LibrarySymbol symbols[] = {
        {"ncclGetErrorString", &nccl.error_text},
        {"ncclGetUniqueId", &nccl.new_id},
        {"ncclCommInitRank", &nccl.connect},
        {"ncclGroupStart", &nccl.batch_start},
        {"ncclGroupEnd", &nccl.batch_end},
        {"ncclAllReduce", &nccl.all_reduce},
        {"ncclReduce", &nccl.reduce},
        {"ncclBroadcast", &nccl.broadcast},
        {"ncclSend", &nccl.send},
        {"ncclRecv", &nccl.receive},
        {"ncclAllGather", &nccl.all_gather},
        {"ncclReduceScatter", &nccl.reduce_scatter},
    };
    const Library library = {files, "Several GPUs need NCCL: install libnccl2, or add its folder to LD_LIBRARY_PATH."};
    return library_load(&library, symbols, COUNT(symbols), err);
}

static void check(int status, const char *action) {
    if (status == 0) return;
    Error err;
    error_set(&err, ERROR_SYSTEM,
              "NCCL could not %s: %s.\nEach rank needs a GPU of its own. NCCL_DEBUG=WARN makes NCCL say more.", action,
              nccl.error_text(status));
    world_abort(&err);
}

void *nccl_connect(Group *group) {
    NcclId id = {0};
    if (group->rank == 0) check(nccl.new_id(&id), "start");
    host_broadcast(group, &id, sizeof id, 0);
    void *communicator = NULL;
    check(nccl.connect(&communicator, group->size, id, group->rank), "connect the ranks");
    return communicator;
}

static int queue_move(void *group, void *stream, const Move *move) {
    const int type = nccl_types[move->element];
    const size_t count = (size_t)move->count;
    void *data = move->data;
    switch (move->kind) {
    case MOVE_SUM: return nccl.all_reduce(data, data, count, type, NCCL_SUM, group, stream);
    case MOVE_MAX: return nccl.all_reduce(data, data, count, type, NCCL_MAX, group, stream);
    case MOVE_SUM_TO: return nccl.reduce(data, data, count, type, NCCL_SUM, move->peer, group, stream);
    case MOVE_BROADCAST: return nccl.broadcast(data, data, count, type, move->peer, group, stream);
    case MOVE_SEND: return nccl.send(data, count, type, move->peer, group, stream);
    case MOVE_RECEIVE: return nccl.receive(data, count, type, move->peer, group, stream);
    case MOVE_GATHER: return nccl.all_gather(move->own, data, count, type, group, stream);
    default: return nccl.reduce_scatter(data, move->own, count, type, NCCL_SUM, group, stream);
    }
}

void nccl_queue(void *communicator, Device *device, Lane lane, const Move *moves, int64_t count) {
    void *stream = device->stream_of(device, lane);
    check(nccl.batch_start(), "begin an exchange");
    for (int64_t i = 0; i < count; i++) {
        if (moves[i].count > 0) check(queue_move(communicator, stream, &moves[i]), "queue an exchange");
    }
    check(nccl.batch_end(), "queue an exchange");
}
