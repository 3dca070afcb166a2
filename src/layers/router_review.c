/* What a router does at the end of a training step. */
#include "layers/router.h"

static const char *const loss_names[ROUTER_LOSSES] = {
    [TERM_BALANCE] = "load_balancing_loss",
    [TERM_ROW_BALANCE] = "seq_load_balancing_loss",
    [TERM_GLOBAL_BALANCE] = "global_load_balancing_loss",
    [TERM_Z_LOSS] = "z_loss",
};

/* A new number: `sum`, which may be NULL, plus `value`. */
static Json *plus(const Json *sum, double value) {
    return json_new_double(json_object_get_double(sum) + value);
}

/* There is a slot for each layer of the decoder, and then one for each MTP depth, whatever that depth holds. */
static void add_to_slot(const Review *review, const char *loss, double value) {
    const LayerPlace *place = &review->place;
    const char *key = arena_printf(review->arena, "%s_per_layer", loss);
    Json *slots = json_get(review->metrics, key);
    if (!slots) {
        slots = json_object_new_array();
        for (int i = 0; i < place->count + place->mtp_depths; i++) json_object_array_add(slots, json_new_double(0));
        json_object_object_add(review->metrics, key, slots);
    }
    const size_t slot = (size_t)(place->mtp_depth > 0 ? place->count + place->mtp_depth - 1 : place->index);
    json_object_array_put_idx(slots, slot, plus(json_object_array_get_idx(slots, slot), value));
}

/* The runs of a repeated layer pool their tokens, which divides each run's term by their number. */
static double mean_term(const float *terms, RouterTerm term) {
    return terms[TERM_TOKENS] > 0 ? (double)terms[term] / terms[TERM_TOKENS] : 0;
}

static void report_losses(const RouterConfig *c, const Review *review, const float *terms) {
    const float *joint = review_statistic(review, "mlp." JOINT_ROUTER_SCOPE "." ROUTER_TERMS_STATISTIC);
    for (RouterTerm term = 0; term < ROUTER_LOSSES; term++) {
        if (c->coefficients[term] == 0) continue;
        const char *name = loss_names[term];
        const double value = mean_term(joint && term == TERM_GLOBAL_BALANCE ? joint : terms, term);
        json_object_object_add(review->metrics, name,
                               plus(json_get(review->metrics, name), value / review->place.runs_of_kind));
        if (c->logs_per_layer) add_to_slot(review, name, value);
    }
}

static void report_statistics(const RouterConfig *c, const Review *review, const float *terms, const int32_t *load) {
    Json *counts = json_object_new_array();
    for (int e = 0; e < c->experts; e++) json_object_array_add(counts, json_object_new_int(load[e]));
    json_object_object_add(review->layer_metrics, "expert_load", counts);
    json_set_number(review->layer_metrics, "router_entropy", mean_term(terms, TERM_ENTROPY));
}

/* bias += rate * sign(mean load - load) */
static bool update_bias(const RouterConfig *c, const Review *review, const int32_t *load, Error *err) {
    Param *param = review_param(review, "mlp.router.expert_bias");
    if (param->elsewhere) return true;
    float *bias = ARENA_ARRAY(review->arena, float, c->experts);
    if (!param_read(review->params, param, ARRAY_MASTER, 0, c->experts, bias, err)) return false;
    int64_t total = 0;
    for (int e = 0; e < c->experts; e++) total += load[e];
    for (int e = 0; e < c->experts; e++) {
        const int64_t shortfall = total - (int64_t)load[e] * c->experts;
        if (shortfall != 0) bias[e] += shortfall > 0 ? c->bias_rate : -c->bias_rate;
    }
    param_write(review->params, param, ARRAY_MASTER, 0, c->experts, bias);
    return true;
}

bool router_review(const RouterConfig *c, const Review *review, Error *err) {
    const float *terms = review_statistic(review, "mlp." ROUTER_TERMS_STATISTIC);
    const int32_t *load = review_statistic(review, "mlp." EXPERT_LOAD_STATISTIC);
    if (terms) report_losses(c, review, terms);
    if (terms && review->layer_metrics) report_statistics(c, review, terms, load);
    const bool moves = c->expert_bias && c->bias_rate > 0 && review->updated && load && !review->params->adapted;
    return !moves || update_bias(c, review, load, err);
}
