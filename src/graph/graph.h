/* A static graph of coarse operations on [rows, columns] tensors. Layers add the forward nodes through ops/; the
 * backward pass (adjoint.h), the memory plan (plan.h) and the FLOP count follow from them. */
#pragma once

#include "base/file.h"
#include "graph/buffers.h"
#include "graph/params.h"

typedef struct Node Node;
typedef struct Tensor Tensor;
typedef struct Gradient Gradient;

typedef enum Storage {
    STORAGE_PLANNED, /* in the workspace, from its first use to its last */
    STORAGE_PINNED,  /* in the workspace, for the whole program: the host writes or reads it */
    STORAGE_PARAM,
    STORAGE_BUFFER,
    STORAGE_INSIDE, /* another tensor, `offset` bytes from its start */
} Storage;

struct Tensor {
    int64_t rows, cols;
    DType dtype;
    Sections sections; /* names for runs of its columns, if it came from a fused projection */
    Tensor *base;      /* the tensor of which these are some columns; a whole tensor is its own base */
    int64_t first_col;
    bool detached; /* no gradient flows through this view */

    /* The rest is set on a base only. */
    int64_t stride;
    Storage storage;
    Param *param;
    ParamArray array;
    Buffer *buffer;
    Tensor *container;
    Node *producer;
    bool needs_gradient;
    bool transient;     /* the backward pass computes it again rather than keep it */
    Tensor *recomputed; /* that second copy */
    bool fleeting;      /* transient, and so cheap that a copy made on the way to other tensors is not kept either */
    bool rederivable;   /* its producer's adjoint can write it again on the way: see recompute.h */
    bool is_kept;       /* a backward node reads it */
    LIST(Node *) postponed; /* backward nodes that wait for it to be written again */
    Gradient *gradient;
    int64_t first_use, last_use; /* node numbers */
    size_t offset;               /* in the workspace */
    bool in_slot;                /* or in the slot of its micro-batch: see program.h */
};

/* Megatron's count for a forward pass: per_token * (tokens) + per_pair * (sum of squared document lengths). */
typedef struct Flops {
    double per_token, per_pair;
} Flops;

typedef struct Graph {
    Arena *arena;
    ParamStore *params;
    BufferStore *buffers;
    bool differentiable;         /* a backward pass will follow */
    bool rows_apart;             /* see Device */
    bool without_adapters;       /* the weights act as if they had none */
    bool divides_tokens;         /* between layers, among the tensor ranks */
    bool has_slots;              /* several micro-batches are between its passes at once */
    bool exchanges;              /* it waits for other ranks */
    StringList recomputed_parts; /* see scope_part */
    LIST(Node *) nodes;          /* in the order in which they run */
    int64_t forward_nodes;
    Flops convention;       /* what Megatron counts beyond the nodes' own FLOPs, or short of them */
    LIST(Tensor *) tensors; /* the bases */
} Graph;

/* A place in the model, which names parameters and buffers. */
typedef struct Scope {
    Graph *graph;
    const char *prefix;       /* empty, or ends with a dot */
    bool transient, fleeting; /* of the tensors made in it */
    int repetition;           /* tells apart the uses of one set of parameters, for dropout */
} Scope;

Graph *graph_new(Arena *arena, ParamStore *params, BufferStore *buffers, bool differentiable);
Flops graph_flops(const Graph *graph);

/* Makes the forward nodes from `first` on count as `flops` together. */
void graph_count_as(Graph *graph, int64_t first, Flops flops);

Scope *scope_root(Graph *graph);
Scope *scope_child(const Scope *s, const char *name);
Scope *scope_transient(const Scope *s, bool transient); /* transient if `s` is, or if asked */
Scope *scope_part(const Scope *s, const char *part);    /* transient if the graph recomputes parts of that name */
Scope *scope_fleeting(const Scope *s);
const char *scope_name(const Scope *s, const char *name);

/* An activation, whose rows may be padded; and a tensor without padding, for kernels that take a plain array. */
Tensor *new_tensor(Scope *s, int64_t rows, int64_t cols, DType dtype);
Tensor *new_array(Scope *s, int64_t rows, int64_t cols, DType dtype);
Tensor *new_like(Scope *s, const Tensor *model);

/* Lets the host write or read an array: see program.h. Returns it. */
Tensor *pinned(Tensor *array);

/* This rank's share of the working copy of a parameter, as [all axes but the last, the last]. The arguments fill a
 * ParamSpec. */
#define param(s, name, ...) param_tensor(s, name, &(ParamSpec){__VA_ARGS__})
Tensor *param_tensor(Scope *s, const char *name, const ParamSpec *spec);

Tensor *buffer_tensor(Scope *s, const char *name, int64_t rows, int64_t cols, DType dtype);

/* A tensor like `model`, which starts at element `first` of the array `container`. */
Tensor *tensor_inside(Scope *s, Tensor *container, int64_t first, const Tensor *model);

/* Views, which cost nothing in either pass. A section of size 0 is NULL. */
Tensor *columns(Scope *s, Tensor *x, int64_t first, int64_t count);
Tensor *sections(Scope *s, Tensor *x, int first, int last);
Tensor *section(Scope *s, Tensor *x, int index);
Tensor *detached(Scope *s, Tensor *x);

size_t tensor_bytes(const Tensor *base);

static inline int64_t width(const Tensor *x) {
    return x->cols;
}

static inline bool needs_gradient(const Tensor *x) {
    return x && !x->detached && x->base->needs_gradient;
}
