/* Exchanges within a group, all of whose members make the same calls in the same order. In a group of one they only
 * copy. They cannot fail: a lost rank ends the job. */
#pragma once

#include "base/dtype.h"
#include "base/file.h"
#include "comm/mesh.h"

/* Of the device's memory. Without a ticket these join the queue of kernels. */

/* With one, an exchange starts after the kernels queued so far and goes on beside later ones, until ticket_await.
 * A ticket starts as {lane}, may be used for several exchanges before that, and again after. */
typedef struct Ticket {
    Lane lane;
    Mesh *mesh; /* while it is open */
    int event;
    void *pending;
} Ticket;

void ticket_await(Ticket *ticket);

/* In place. */
void all_reduce(Group *group, void *data, int64_t count, DType dtype, Ticket *ticket);
void all_reduce_doubles(Group *group, double *data, int64_t count);

/* `whole` has `count` elements for each rank, in their order. `own` may be this rank's part of it only in gathering. */
void all_gather(Group *group, void *whole, const void *own, int64_t count, DType dtype);
void reduce_scatter(Group *group, void *own, const void *whole, int64_t count, DType dtype);

/* The same in place, where rank r has elements [cuts[r], cuts[r + 1]). Summing leaves anything in the others' parts. */
void gather_parts(Group *group, void *data, const int64_t *cuts, DType dtype, Ticket *ticket);
void reduce_parts(Group *group, void *data, const int64_t *cuts, DType dtype, Ticket *ticket);

typedef struct Message {
    bool sends; /* else it receives */
    int peer;   /* in the group; it may be this rank */
    void *data;
    size_t bytes;   /* 0: there is no such message */
    Ticket *ticket; /* all of a batch have one, in the same lane, or none has */
} Message;

/* A batch of messages, which go on side by side. Between two ranks they are matched in order. Only the ranks that are
 * named take part, once the group has been connected in that lane by group_connect or any exchange of them all. */
void exchange_messages(Group *group, const Message *messages, int64_t count);
void group_connect(Group *group, Lane lane);

/* Of the host's memory. These return when they are done. */

void host_sum(Group *group, double *values, int64_t count);
void host_max(Group *group, double *values, int64_t count);
void host_merge(Group *group, void *words, int64_t count); /* of 32 bits, each of which is 0 on all ranks but one */
void host_broadcast(Group *group, void *data, size_t bytes, int root);
void host_gather(Group *group, void *whole, const void *own, size_t bytes);

/* Every rank's bytes, which may differ in size, by rank. */
Bytes *host_gather_bytes(Arena *arena, Group *group, Bytes own);

/* Whether all succeeded. If not, every rank gets the error of the first that failed. */
bool host_agree(Group *group, bool ok, Error *err);
