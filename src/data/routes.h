/* The routes of a record: for each token, the experts that it takes in each of the decoder's mixtures of experts. */
#pragma once

#include "base/json.h"

typedef struct RouteShape {
    int layers, top_k, experts;
    int hashed_layers; /* the first so many follow a table, which may name an expert twice */
} RouteShape;

/* The entries of one token. */
static inline int64_t route_width(RouteShape shape) {
    return (int64_t)shape.layers * shape.top_k;
}

/* Fills `count` entries with -1: the router chooses. */
void routes_clear(int32_t *routes, int64_t count);

/* Between the value of "routed_experts" and [tokens, layers, k]. Reading checks every entry. */
int32_t *routes_from_json(Arena *arena, Json *list, RouteShape shape, int64_t tokens, Error *err);
Json *routes_to_json(const int32_t *routes, RouteShape shape, int64_t tokens);
