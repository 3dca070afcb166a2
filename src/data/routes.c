#include "data/routes.h"

void routes_clear(int32_t *routes, int64_t count) {
    for (int64_t i = 0; i < count; i++) routes[i] = -1;
}

/* -1 if it is not a list. */
static int64_t list_length(const Json *list) {
    return json_object_is_type(list, json_type_array) ? (int64_t)json_object_array_length(list) : -1;
}

/* The message of an error follows the words "routed_experts[t][m]". */
static bool read_choice(Json *list, RouteShape shape, bool may_repeat, int32_t *experts, Error *err) {
    if (list_length(list) != shape.top_k) {
        return user_error(err, "is %.60s, but must list the %d experts that a token takes.", json_line(list),
                          shape.top_k);
    }
    for (int j = 0; j < shape.top_k; j++) {
        double value;
        const bool in_range =
            json_as_number(json_object_array_get_idx(list, (size_t)j), &value) && value >= -1 && value < shape.experts;
        if (in_range) experts[j] = (int32_t)value;
        if (!in_range || experts[j] != value || (experts[j] < 0) != (experts[0] < 0)) {
            return user_error(err, "is %.60s, but the experts are 0 to %d.\nA list of only -1 lets the router choose.",
                              json_line(list), shape.experts - 1);
        }
        for (int i = 0; i < j && experts[j] >= 0 && !may_repeat; i++) {
            if (experts[i] == experts[j]) return user_error(err, "names expert %d twice.", experts[j]);
        }
    }
    return true;
}

static bool check_layout(Json *list, RouteShape shape, int64_t tokens, Error *err) {
    if (shape.layers == 0) {
        return user_error(err, "this record has \"routed_experts\", but there is no E layer in a decoder to replay "
                               "them.\nRemove the key.");
    }
    const int64_t given = list_length(list);
    if (given < 0) return user_error(err, "\"routed_experts\" must be a list: [token][layer][k].");
    if (given != tokens && given != tokens - 1) {
        return user_error(err,
                          "\"routed_experts\" has %lld entries, but \"input_ids\" has %lld.\n"
                          "Give one for each token, or for each but the last.",
                          (long long)given, (long long)tokens);
    }
    for (int64_t t = 0; t < given; t++) {
        Json *token = json_object_array_get_idx(list, (size_t)t);
        if (list_length(token) == shape.layers) continue;
        return user_error(err,
                          "routed_experts[%lld] is %.60s, but must have a list for each of the decoder's %d E layers.\n"
                          "Those of multi-token prediction have none.",
                          (long long)t, json_line(token), shape.layers);
    }
    return true;
}

int32_t *routes_from_json(Arena *arena, Json *list, RouteShape shape, int64_t tokens, Error *err) {
    if (!check_layout(list, shape, tokens, err)) return NULL;
    int32_t *routes = ARENA_ARRAY(arena, int32_t, tokens * route_width(shape));
    routes_clear(routes, tokens * route_width(shape));
    for (int64_t t = 0; t < list_length(list); t++) {
        const Json *token = json_object_array_get_idx(list, (size_t)t);
        for (int m = 0; m < shape.layers; m++) {
            int32_t *experts = routes + (t * shape.layers + m) * shape.top_k;
            if (read_choice(json_object_array_get_idx(token, (size_t)m), shape, m < shape.hashed_layers, experts, err))
                continue;
            error_set(err, ERROR_USER, "routed_experts[%lld][%d] %s", (long long)t, m,
                      arena_strdup(arena, err->message));
            return NULL;
        }
    }
    return routes;
}

Json *routes_to_json(const int32_t *routes, RouteShape shape, int64_t tokens) {
    Json *list = json_object_new_array();
    for (int64_t t = 0; t < tokens; t++) {
        Json *token = json_object_new_array_ext(shape.layers + 1);
        for (int m = 0; m < shape.layers; m++) {
            Json *experts = json_object_new_array_ext(shape.top_k);
            for (int j = 0; j < shape.top_k; j++) json_object_array_add(experts, json_object_new_int(*routes++));
            json_object_array_add(token, experts);
        }
        json_object_array_add(list, token);
    }
    return list;
}
