#include "graph/buckets.h"

#include "graph/shards.h"

enum { PART_ALIGNMENT = 8 }; /* elements: 16 bytes of any array */

static Axes copy_axes(const Param *param) {
    const bool cut = param->spec.shard != SHARD_NONE;
    if (param->spec.stacked > 0) return AXIS_EXPERT_DATA | (cut ? AXIS_NONE : AXIS_EXPERT_TENSOR);
    return (cut ? AXES_TOKENS : AXES_STAGE) | (param->at_both_ends ? AXIS_ENDS : AXIS_NONE);
}

/* Layers change untrained parameters themselves, on every rank. Stages cannot wait for each other in mid-step. */
static Sharding sharding_of(Mesh *mesh, const Param *param) {
    if (param->spec.untrained || mesh_group(mesh, copy_axes(param))->size == mesh->layout.instances)
        return SHARDS_NOTHING;
    const Sharding asked = mesh->layout.sharding;
    return param->at_both_ends && asked > SHARDS_OPTIMISER ? SHARDS_OPTIMISER : asked;
}

/* Muon needs whole matrices, so those are dealt out to the ranks, from a bucket for each parameter. */
static bool is_dealt(Mesh *mesh, const Param *param) {
    return param->by_muon && !param->frozen && sharding_of(mesh, param) > SHARDS_NOTHING;
}

static bool belong_together(Mesh *mesh, const Param *a, const Param *b) {
    return a->unit == b->unit && a->dtype == b->dtype && a->precision == b->precision && a->frozen == b->frozen &&
           a->by_muon == b->by_muon && a->clipped_apart == b->clipped_apart && a->carried == b->carried &&
           mesh_group(mesh, copy_axes(a)) == mesh_group(mesh, copy_axes(b)) &&
           sharding_of(mesh, a) == sharding_of(mesh, b) && !is_dealt(mesh, a);
}

static Bucket *bucket_for(ParamStore *store, const Param *param) {
    Mesh *mesh = store->mesh;
    for (int64_t i = store->buckets.count - 1; i >= 0; i--) {
        if (belong_together(mesh, store->buckets.items[i]->params.items[0], param)) return store->buckets.items[i];
    }
    Bucket *bucket = ARENA_NEW(store->arena, Bucket);
    *bucket = (Bucket){.copies = mesh_group(mesh, copy_axes(param)),
                       .sharding = sharding_of(mesh, param),
                       .weights = {LANE_PARAMS},
                       .gradients = {LANE_PARAMS}};
    const int instances = bucket->sharding > SHARDS_NOTHING ? mesh->layout.instances : 1;
    bucket->sharers = group_run(bucket->copies, instances);
    bucket->instances = group_across_runs(bucket->copies, instances);
    LIST_PUSH(store->arena, store->buckets, bucket);
    return bucket;
}

static int64_t alignment(const Bucket *bucket) {
    return DEVICE_ALIGNMENT / (int64_t)dtype_size(bucket->params.items[0]->dtype);
}

static void cut_evenly(Bucket *bucket) {
    const int64_t part = round_up(ceil_div(bucket->count, bucket->sharers->size), alignment(bucket));
    bucket->count = part * bucket->sharers->size;
    for (int r = 0; r <= bucket->sharers->size; r++) bucket->cuts[r] = r * part;
}

/* Each matrix goes to the rank that has been dealt least so far. */
static void deal_matrices(Bucket *bucket, int64_t *dealt) {
    const Param *param = bucket->params.items[0];
    const Group *sharers = bucket->sharers;
    int64_t matrices = max_i64(1, param->share.stacked);
    if (param->share_count / matrices % PART_ALIGNMENT != 0) matrices = 1;
    for (int64_t i = 0; i < matrices; i++) {
        int least = 0;
        for (int r = 1; r < sharers->size; r++) least = dealt[r] < dealt[least] ? r : least;
        dealt[least] += param->share_count / matrices;
        bucket->cuts[least + 1] += param->share_count / matrices;
    }
    for (int r = 0; r < sharers->size; r++) bucket->cuts[r + 1] += bucket->cuts[r];
    bucket->count = param->share_count;
}

static void cut_buckets(ParamStore *store) {
    Arena *arena = arena_new();
    const Mesh *mesh = store->mesh;
    int64_t **dealt = ARENA_ARRAY(arena, int64_t *, mesh->groups.count); /* to each rank of each group */
    for (int64_t i = 0; i < store->buckets.count; i++) {
        Bucket *bucket = store->buckets.items[i];
        bucket->cuts = ARENA_ARRAY(store->arena, int64_t, bucket->sharers->size + 1);
        if (!is_dealt(store->mesh, bucket->params.items[0])) {
            cut_evenly(bucket);
            continue;
        }
        int64_t group = 0;
        while (mesh->groups.items[group] != bucket->sharers) group++;
        if (!dealt[group]) dealt[group] = ARENA_ARRAY(arena, int64_t, bucket->sharers->size);
        deal_matrices(bucket, dealt[group]);
    }
    arena_free(arena);
}

void buckets_arrange(ParamStore *store) {
    if (store->arranged == store->list.count) return;
    store->arranged = store->list.count;
    store->buckets.count = 0;
    for (int64_t i = 0; i < store->list.count; i++) {
        Param *param = store->list.items[i];
        if (param->elsewhere) continue;
        Bucket *bucket = param->bucket = bucket_for(store, param);
        LIST_PUSH(store->arena, bucket->params, param);
        param->offset = bucket->count;
        bucket->count += round_up(param->share_count, alignment(bucket));
    }
    cut_buckets(store);
}

Extent bucket_own(const Bucket *bucket) {
    const int64_t *cuts = bucket->cuts + bucket->sharers->rank;
    return (Extent){cuts[0], cuts[1] - cuts[0]};
}

Extent bucket_held(const Bucket *bucket, ParamArray array) {
    Sharding needed = SHARDS_OPTIMISER;
    if (array == ARRAY_GRADIENT) needed = SHARDS_GRADIENTS;
    if (array == ARRAY_WORKING) needed = SHARDS_WEIGHTS;
    return bucket->sharding >= needed ? bucket_own(bucket) : (Extent){0, bucket->count};
}

static Extent within_param(const Param *param, Extent of_bucket) {
    of_bucket.first -= param->offset;
    return extent_common(of_bucket, (Extent){0, param->share_count});
}

Extent param_held(const Param *param, ParamArray array) {
    return param->bucket ? within_param(param, bucket_held(param->bucket, array)) : (Extent){0};
}

Extent param_unique(const Param *param) {
    const Bucket *bucket = param->bucket;
    return bucket && bucket->instances->rank == 0 ? within_param(param, bucket_own(bucket)) : (Extent){0};
}

void bucket_start_sum(ParamStore *store, Bucket *bucket) {
    if (bucket->summing || bucket->params.items[0]->frozen || bucket->sharding >= SHARDS_GRADIENTS) return;
    bucket->summing = true;
    for (int64_t i = 0; i < bucket->params.count; i++) param_settle_gradient(store, bucket->params.items[i]);
    void *gradients = bucket->arrays[ARRAY_GRADIENT];
    if (bucket->sharding == SHARDS_NOTHING) {
        all_reduce(bucket->copies, gradients, bucket->count, DTYPE_F32, &bucket->gradients);
    } else {
        reduce_parts(bucket->sharers, gradients, bucket->cuts, DTYPE_F32, &bucket->gradients);
    }
}

float *bucket_own_gradients(const Bucket *bucket) {
    float *held = bucket->arrays[ARRAY_GRADIENT];
    return held ? held + (bucket_own(bucket).first - bucket_held(bucket, ARRAY_GRADIENT).first) : NULL;
}

void buckets_sum_gradients(ParamStore *store) {
    for (int64_t i = 0; i < store->buckets.count; i++) bucket_start_sum(store, store->buckets.items[i]);
    for (int64_t i = 0; i < store->buckets.count; i++) {
        Bucket *bucket = store->buckets.items[i];
        ticket_await(&bucket->gradients);
        bucket->summing = false;
        float *own = bucket_own_gradients(bucket);
        if (own) all_reduce(bucket->instances, own, bucket_own(bucket).count, DTYPE_F32, NULL);
    }
    store->last_gradients = false;
}

void bucket_start_refresh(Bucket *bucket) {
    if (bucket->sharding == SHARDS_NOTHING || bucket->sharding == SHARDS_WEIGHTS) return;
    gather_parts(bucket->sharers, bucket->arrays[ARRAY_WORKING], bucket->cuts, bucket->params.items[0]->dtype,
                 &bucket->weights);
}
