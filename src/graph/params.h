/* Parameters. Each is declared once, by the layer that reads it; casting, initialising, the optimiser, checkpoints and
 * export all work from that declaration. Every graph of a model shares one store. */
#pragma once

#include "base/arena.h"
#include "comm/mesh.h"
#include "kernels/kernels.h"

typedef struct Bucket Bucket;

typedef struct Extent {
    int64_t first, count;
} Extent;

/* A named run of a fused projection's rows, which is a run of its output's columns. A size of 0 means absent. */
typedef struct Section {
    const char *name;
    int64_t size;
    int64_t heads; /* how many equal parts it has, where files interleave sections by them */
} Section;

typedef struct Sections {
    const Section *items;
    int count;
} Sections;

typedef enum Init {
    INIT_NORMAL,
    INIT_OUTPUT, /* normal, smaller: a projection into the residual stream */
    INIT_EMBEDDING,
    INIT_ZEROS,
    INIT_ONES,
    INIT_UNIFORM, /* in +-bound */
    INIT_CYCLIC,  /* (row + column) mod index_limit */
    INIT_A_LOG,   /* log of uniform in [1, 16] */
    INIT_DT_BIAS, /* its softplus is log-uniform in [0.001, 0.1] */
} Init;

typedef enum ShardAxis { SHARD_NONE, SHARD_ROWS, SHARD_COLUMNS } ShardAxis;

/* How Muon takes a matrix. Each expert of a stack is a matrix of its own. What it leaves goes to AdamW. */
typedef enum MuonUse {
    MUON_WHOLE,
    MUON_BY_SECTION, /* they are separate parameters in the published model */
    MUON_AS_QKV,     /* by section, unless the run says otherwise */
    MUON_NEVER,
} MuonUse;

typedef enum ParamRole {
    ROLE_PLAIN,
    ROLE_VOCABULARY, /* a row for each token: never Muon's, and it may have a learning rate of its own */
    ROLE_QK_NORM,    /* a vector that decays on request */
} ParamRole;

enum { MAX_PARAM_RANK = 3 };

typedef struct ParamSpec {
    int64_t shape[MAX_PARAM_RANK]; /* global; with sections, leave shape[0] out */
    Sections rows;
    const char *interleave; /* Megatron's files alternate the sections, once for each head of this one */
    ShardAxis shard;        /* under tensor parallelism; rows go section by section */
    bool takes_partial;     /* it is not cut, but its input is a partial sum, so only one tensor rank adds its bias */
    Init init;
    float bound;
    MuonUse muon;
    ParamRole role;
    bool fp32;           /* keeps every bit at any precision */
    bool as_array;       /* kernels read it as an fp32 array, as they do every vector, and not in a product */
    bool untrained;      /* saved like the rest, but it has no gradient and is not counted as a parameter */
    int32_t index_limit; /* above 0: an untrained table of int32, each in [0, index_limit) */
    int stacked;         /* above 0: this many experts lie end to end, each with the shape and sections above */
    int stacked_active;  /* how many of them a token meets */
} ParamSpec;

/* The flat arrays that a parameter can have. All but the working copy are fp32. */
typedef enum ParamArray {
    ARRAY_WORKING, /* what the layers read; the master itself if nothing is rounded */
    ARRAY_MASTER,
    ARRAY_GRADIENT,
    ARRAY_FIRST_MOMENT,
    ARRAY_SECOND_MOMENT,
    PARAM_ARRAYS,
} ParamArray;

/* See adapters.h. */
typedef struct Adapter {
    struct Param *a, *b; /* [rank, columns] and [rows, rank], for each expert */
    float scale;
} Adapter;

typedef struct Param {
    const char *name; /* Megatron's */
    ParamSpec spec;
    int rank;
    int64_t count;   /* of elements, in all its experts if it is stacked */
    DType precision; /* of the working copy's values */
    DType dtype;     /* of the working copy's storage */
    bool decays;
    bool by_muon;        /* then it has no second moment */
    bool clipped_apart;  /* its gradient has no part in the norm that clips the others */
    bool carried;        /* no graph reads it */
    bool frozen;         /* it gets no adjoint, gradient or optimiser state */
    bool gradient_stale; /* its gradient counts as zeros, whatever the memory holds: see params_settle_gradients */

    /* This rank's share: see shards.h and buckets.h. */
    ParamSpec share;
    int64_t share_count, first_expert;
    Group *cutters;
    int unit;
    bool elsewhere, at_both_ends; /* only other stages have it; the first and the last both do */
    Bucket *bucket;
    int64_t offset; /* in the bucket */
    void *arrays[PARAM_ARRAYS];
    bool adaptable;  /* an operation that applies adapters reads it */
    bool is_adapter; /* it is the A or the B of one, and no part of the model's own files */
    LIST(Adapter) adapters;
} Param;

typedef enum ParamNeeds { NEED_WEIGHTS, NEED_GRADIENTS, NEED_OPTIMISER } ParamNeeds;

typedef struct ParamStore {
    Arena *arena;
    Device *device;
    Mesh *mesh; /* of one rank, unless it is replaced before the first declaration */
    DType precision;
    DType activations;  /* the precision, or fp32 on a host */
    LIST(Param *) list; /* in the order of declaration */
    Param **slots;      /* the same, hashed by name; at most half are taken */
    int64_t slot_count;
    bool muon, qk_norms_decay; /* the run's choices, made before the first declaration */
    bool adapted;              /* it has adapters, and all else is frozen */
    void *memory;
    ParamNeeds needs; /* that it was allocated for */
    LIST(Bucket *) buckets;
    int64_t arranged;    /* the parameters that the buckets were made for */
    bool last_gradients; /* see buckets_sum_gradients */
} ParamStore;

/* The store's device memory is released with `arena`. */
ParamStore *params_new(Arena *arena, Device *device, DType precision);

/* Returns the parameter of that name, declaring it the first time. */
Param *params_declare(ParamStore *store, const char *name, const ParamSpec *spec);
Param *params_find(const ParamStore *store, const char *name);

/* For a parameter that no graph will read: it is frozen, and keeps every bit until it is saved again. */
void param_carry(Param *param);

/* Elements, but for adapters and untrained ones: all, and those that one token meets. */
int64_t params_count(const ParamStore *store);
int64_t params_active_count(const ParamStore *store);

/* Whether it has that array, on some rank, in memory of its own. */
bool param_has_array(const Param *param, ParamArray array, ParamNeeds needs);

size_t params_bytes(ParamStore *store, ParamNeeds needs);

/* Once, after the last declaration. Every array starts as zeros. */
bool params_allocate(ParamStore *store, ParamNeeds needs, Error *err);

/* Whether an update leaves its gradient stale, for the next step's first product to overwrite. */
bool param_goes_stale(const Param *param);

/* Queue the clearing of stale gradients. All that reads gradients, other than a program or param_read, starts so. */
void param_settle_gradient(const ParamStore *store, Param *param);
void params_settle_gradients(const ParamStore *store);

/* Copy elements [first, first + count) of an array of the rank's share from and to the host. For ARRAY_MASTER they keep
 * the working copy in step, and serve a parameter that has only that copy. Writing passes over what is not held. */
void param_write(ParamStore *store, Param *param, ParamArray array, int64_t first, int64_t count, const float *values);
bool param_read(ParamStore *store, const Param *param, ParamArray array, int64_t first, int64_t count, float *values,
                Error *err);

/* Queue the multiplication of some rows of the whole master, and the refresh of the working copy that must follow. */
void param_scale_rows(ParamStore *store, Param *param, int64_t first, int64_t count, float factor);
void param_refresh(ParamStore *store, Param *param);

/* For the kernels that refresh it from the master that this rank holds. */
WorkingCopy param_working_copy(const Param *param);

/* Queues y = scale * (y + x) on flat arrays of the device. `x` may be NULL. */
void add_floats(Device *device, float *y, const float *x, int64_t count, float scale);
