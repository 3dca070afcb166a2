#include "graph/ops/join_heads.h"

#include "graph/adjoint.h"

static void join_heads_run(Launch *launch, const void *operands) {
    launch->device->kernels->join_heads(launch, operands);
}

static void join_heads_backward_run(Launch *launch, const void *operands) {
    launch->device->kernels->join_heads_backward(launch, operands);
}

static const Op op_join_heads_backward = {.name = "join_heads_backward", .run = join_heads_backward_run};

static void join_heads_adjoint(Scope *s, const Node *forward) {
    Node *node = node_like(s, &op_join_heads_backward, forward);
    JoinHeads *j = node->operands;
    reads_gradient(node, j->dy, j->y);
    gives_gradient(node, j->d_own, j->own);
    gives_gradient(node, j->d_shared, j->shared);
    node_add(node);
}

static const Op op_join_heads = {.name = "join_heads", .run = join_heads_run, .adjoint = join_heads_adjoint};

Tensor *join_heads(Scope *s, Tensor *own, Tensor *shared, int64_t heads) {
    REQUIRE(width(own) % heads == 0 && own->dtype == shared->dtype);
    Node *node = NODE_NEW(s, &op_join_heads, JoinHeads, .heads = (int)heads, .own_dim = (int)(width(own) / heads),
                          .shared_dim = (int)width(shared));
    JoinHeads *j = node->operands;
    reads(node, j->own, own);
    reads(node, j->shared, shared);
    Tensor *y = writes(node, j->y, new_tensor(s, own->rows, width(own) + heads * width(shared), own->dtype));
    node_add(node);
    return y;
}
