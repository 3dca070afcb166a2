/* What an operation is made of. A node holds its kernel's own operand struct, and a list of which tensor goes into
 * which field. The planner reads lifetimes from that list, and the executor fills in the addresses. */
#pragma once

#include "graph/graph.h"

/* The operations that fuse.h looks for. Their operands are a Matmul and an Activate. */
typedef enum OpKind { OP_OTHER, OP_PRODUCT, OP_ACTIVATE, OP_ACTIVATE_BACKWARD } OpKind;

typedef struct Op {
    const char *name;
    void (*run)(Launch *launch, const void *operands);

    /* Adds the nodes that turn its outputs' gradients into its inputs'. What they read is what the forward pass keeps.
     * NULL: no gradient flows through it. */
    void (*adjoint)(Scope *s, const Node *forward);

    /* Optional: may make `copy`, which is about to compute the node's outputs again, do less. */
    void (*simplify_copy)(Node *copy);

    /* Optional: makes the node write, or add to, the parameters' gradients in its Matrix fields. See overwrite.h. */
    void (*set_overwrite)(void *operands, bool overwrite);

    bool exchanges; /* with other ranks, so its program is not recorded */

    /* Optional: the node opens a loop, which lasts until one that closes it. This is asked before each round, and the
     * node has no `run`. The nodes of a loop never overwrite gradients. */
    bool (*repeats)(const void *operands);
    bool closes_loop;

    OpKind kind;
} Op;

/* What a node sends, for predicting a layout's speed. */
typedef struct Traffic {
    const Group *group;
    double bytes; /* from this rank */
    bool beside;  /* it overlaps the kernels */
} Traffic;

typedef enum FieldKind { FIELD_MATRIX, FIELD_BORDERS, FIELD_POINTER } FieldKind;

typedef struct Field {
    void *address;
    FieldKind kind;
} Field;

#define FIELD(member)                                                                                                  \
    ((Field){&(member), _Generic(&(member), Matrix *                                                                   \
                                 : FIELD_MATRIX, Borders *                                                             \
                                 : FIELD_BORDERS, default                                                              \
                                 : FIELD_POINTER)})

typedef enum Access {
    ACCESS_READ,
    ACCESS_WRITE,
    ACCESS_UPDATE, /* a side effect on a cache, a statistic or a parameter's gradient; recomputation leaves it out */
} Access;

typedef struct Binding {
    size_t offset; /* of the field in the operands */
    FieldKind kind;
    Access access;
    Tensor *tensor;
} Binding;

struct Node {
    const Op *op;
    Scope *scope;
    void *operands;
    size_t operand_bytes;
    LIST(Binding) bindings;
    const Node *forward; /* the node that this one differentiates or repeats */
    Flops flops;
    Traffic traffic;
    Tensor *scratch;
};

/* Starts a node from its settings, which fill the operand struct. It runs only once node_add has been called. */
#define NODE_NEW(s, op, Operands, ...) node_new(s, op, &(Operands){__VA_ARGS__}, sizeof(Operands))
Node *node_new(Scope *s, const Op *op, const void *operands, size_t bytes);
void node_add(Node *node);

/* The number of the node after that one, or after the loop that it opens. */
int64_t node_loop_end(const Graph *graph, int64_t number);

/* Each returns `tensor`, and does nothing if it is NULL. */
#define reads(node, member, tensor) node_bind(node, FIELD(member), ACCESS_READ, tensor)
#define writes(node, member, tensor) node_bind(node, FIELD(member), ACCESS_WRITE, tensor)
#define updates(node, member, tensor) node_bind(node, FIELD(member), ACCESS_UPDATE, tensor)
Tensor *node_bind(Node *node, Field field, Access access, Tensor *tensor);

/* The tensor in a field of the node's operands, or NULL; and its removal. */
Tensor *node_tensor(const Node *node, const void *field);
void node_unbind(Node *node, const void *field);

/* A node with the settings of `forward` and nothing bound. */
Node *node_like(Scope *s, const Op *op, const Node *forward);

/* Points a binding's field at its tensor, whose base lies at `memory`; NULL makes the operand absent. */
void binding_set(const Node *node, const Binding *binding, char *memory);
