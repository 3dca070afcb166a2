/* Where a rank's parameters lie. Those of one unit (a layer, say) that are treated alike lie end to end in a bucket,
 * which is exchanged as one. The ranks that have the same elements divide the bucket among them: each counts its own
 * part in the gradient's norm and saves it, and under sharding holds only that part of some arrays. */
#pragma once

#include "comm/exchange.h"
#include "graph/params.h"

struct Bucket {
    LIST(Param *) params; /* the first speaks for all in all but its shape */
    int64_t count;        /* of elements, with the gaps that align each parameter */
    Group *copies;        /* all the ranks with these elements; their gradients are summed */
    Group *sharers;       /* those of them that divide one instance */
    Group *instances;     /* those with this rank's part */
    Sharding sharding;
    int64_t *cuts; /* [sharers + 1] */
    void *arrays[PARAM_ARRAYS];
    Ticket weights, gradients;
    bool summing; /* the sum of its gradients has been started */
};

/* Sorts the parameters into buckets, if any were declared since it was last called. */
void buckets_arrange(ParamStore *store);

Extent bucket_own(const Bucket *bucket);
Extent bucket_held(const Bucket *bucket, ParamArray array);
float *bucket_own_gradients(const Bucket *bucket); /* NULL if there are none */

/* What is held, in the elements of a parameter's share. Each of its `arrays` points at the first that is held. */
Extent param_held(const Param *param, ParamArray array);

/* Of all the ranks with these elements, exactly one has each in its extent. */
Extent param_unique(const Param *param);

/* The address of an element of the share, which must be held; NULL if there is no such array. */
void *param_element(const Param *param, ParamArray array, int64_t index);

/* Each program that runs while `store->last_gradients` is set starts the sums of the buckets that it is done with. This
 * starts the others and waits for all. Every rank then has the sums for the weights that it updates. */
void buckets_sum_gradients(ParamStore *store);
void bucket_start_sum(ParamStore *store, Bucket *bucket);

/* After its master has changed and its own part of the working copy been refreshed: fetches the other parts, if it
 * holds them, until `weights` is awaited. */
void bucket_start_refresh(Bucket *bucket);
