#include "layers/router.h"

#include <math.h>
#include <stdlib.h>

#include "graph/ops/linear.h"

static void resolve_scores(Settings *settings, Route *rule) {
    const Options *options = settings->options;
    rule->score = setting_is(settings, "moe-router-score-function", "sigmoid") ? SCORE_SIGMOID : SCORE_SOFTMAX;
    if (setting_is(settings, "moe-router-score-function", "sqrtsoftplus")) rule->score = SCORE_SQRT_SOFTPLUS;
    rule->scale = (float)setting_number(settings, "moe-router-topk-scaling-factor", 0);

    const bool softmax = rule->score == SCORE_SOFTMAX;
    const bool pre_softmax = softmax && options_switch(options, "moe-router-pre-softmax");
    rule->normalise = softmax ? !pre_softmax : rule->top_k > 1;
    if (options_source(options, "moe-router-norm-topk-prob") > SOURCE_DEFAULT) {
        rule->normalise = options_switch(options, "moe-router-norm-topk-prob");
        settings_check(settings, !pre_softmax || !rule->normalise,
                       "--moe-router-pre-softmax contradicts the model's --moe-router-norm-topk-prob.\nKeep one.");
    } else {
        settings_check(settings, !softmax || pre_softmax || rule->top_k > 1,
                       "with --moe-router-topk 1, a softmax over the chosen experts is always 1, so the router "
                       "would not learn.\nPass --moe-router-pre-softmax.");
    }
    settle_switch(settings, "moe-router-norm-topk-prob", rule->normalise);
    settle_switch(settings, "moe-router-pre-softmax", softmax && !rule->normalise);
}

static void resolve_groups(Settings *settings, int experts, Route *rule) {
    settings_check(settings,
                   options_has(settings->options, "moe-router-num-groups") ||
                       !options_has(settings->options, "moe-router-group-topk"),
                   "--moe-router-group-topk needs --moe-router-num-groups.");
    const int groups = (int)setting_int(settings, "moe-router-num-groups", 1);
    const int kept = (int)setting_int(settings, "moe-router-group-topk", groups), size = experts / groups;
    settings_check_divides(settings, "moe-router-num-groups", groups, "num-experts", experts);
    settings_check(settings, kept <= groups, "--moe-router-group-topk is %d, but --moe-router-num-groups is only %d.",
                   kept, groups);
    if (kept >= groups) return;

    settings_check(settings, rule->top_k <= kept * size,
                   "--moe-router-topk is %d, but --moe-router-group-topk %d leaves only %d experts to choose from.",
                   rule->top_k, kept, kept * size);
    rule->groups = groups;
    rule->groups_kept = kept;
    rule->group_experts = (int)setting_int(settings, "moe-router-group-score-topk", rule->top_k / kept);
    settings_check(settings, rule->group_experts > 0,
                   "--moe-router-group-topk %d is more than --moe-router-topk %d, so no expert would score a group.\n"
                   "Lower it, or pass --moe-router-group-score-topk.",
                   kept, rule->top_k);
    settings_check(settings, rule->group_experts <= size,
                   "--moe-router-group-score-topk is %d, but a group has only %d experts.", rule->group_experts, size);
}

/* These belong to a run, not to the model, so they are not noted in its description. */
static void resolve_training(Settings *settings, LayerPlace place, RouterConfig *c) {
    static const char *const types[] = {
        [TERM_BALANCE] = "aux_loss", [TERM_ROW_BALANCE] = "seq_aux_loss", [TERM_GLOBAL_BALANCE] = "global_aux_loss"};
    const Options *options = settings->options;
    const StringList wanted = options_list(options, "moe-router-load-balancing-type");
    const StringList weights = options_list(options, "moe-aux-loss-coeff");
    settings_check(settings, wanted.count == weights.count,
                   "--moe-router-load-balancing-type has %lld values, but --moe-aux-loss-coeff has %lld.\n"
                   "Give a coefficient for each type.",
                   (long long)wanted.count, (long long)weights.count);
    for (int64_t i = 0; i < min_i64(wanted.count, weights.count); i++) {
        char *end;
        const float weight = strtof(weights.items[i], &end);
        settings_check(settings, end != weights.items[i] && *end == '\0' && isfinite(weight) && weight >= 0,
                       "--moe-aux-loss-coeff takes numbers of at least 0, not '%s'.", weights.items[i]);
        for (size_t term = 0; term < COUNT(types); term++) {
            if (strcmp(wanted.items[i], types[term]) == 0) c->coefficients[term] += weight / (float)place.runs;
        }
    }
    c->coefficients[TERM_Z_LOSS] = (float)(options_number(options, "moe-z-loss-coeff") / place.runs);
    c->bias_rate = (float)options_number(options, "moe-router-bias-update-rate");
    c->logs_per_layer = options_switch(options, "moe-per-layer-logging");
}

RouterConfig router_resolve(Settings *settings, const SharedConfig *shared, LayerPlace place) {
    RouterConfig c = {.linear_bias = shared->mlp_bias, .route_index = place.rank_in_kind};
    c.experts = (int)setting_required(settings, "num-experts", "a mixture of experts");
    c.rule.top_k = (int)setting_int(settings, "moe-router-topk", 0);
    settings_check(settings, c.rule.top_k <= c.experts, "--moe-router-topk is %d, but --num-experts is only %d.",
                   c.rule.top_k, c.experts);
    resolve_scores(settings, &c.rule);
    resolve_groups(settings, c.experts, &c.rule);
    resolve_training(settings, place, &c);
    c.expert_bias = setting_switch(settings, "moe-router-enable-expert-bias");
    settings_check(settings, !c.expert_bias || c.rule.score != SCORE_SOFTMAX,
                   "--moe-router-enable-expert-bias cannot go with softmax scores.\n"
                   "Pass --moe-router-score-function sigmoid or sqrtsoftplus.");

    if (place.index < setting_int(settings, "moe-n-hash-layers", 0) && place.mtp_depth == 0) {
        c.table_rows = shared->vocabulary;
        c.expert_bias = false;
        c.rule.groups = 0;
        c.rule.normalise = c.rule.score != SCORE_SOFTMAX && (c.rule.normalise || c.rule.top_k == 1);
    }
    return c;
}

Routing router_forward(Scope *s, const RouterConfig *c, Tensor *x, const Batch *batch) {
    const int k = c->rule.top_k;
    Tensor *weight = param(s, "router.weight", .shape = {c->experts, width(x)});
    Tensor *bias = c->linear_bias ? param(s, "router.bias", .shape = {c->experts}) : NULL;
    RouterInputs inputs = {.logits = linear_logits(s, x, weight, bias), .coefficients = c->coefficients};
    if (c->expert_bias) {
        /* Its steps are far smaller than the gaps between bf16 values. */
        inputs.bias =
            param(s, "router.expert_bias", .shape = {c->experts}, .init = INIT_ZEROS, .fp32 = true, .untrained = true);
    }
    if (c->table_rows > 0) {
        inputs.table = param(s, "router.tid2eid", .shape = {c->table_rows, k}, .init = INIT_CYCLIC, .untrained = true,
                             .index_limit = c->experts);
    }
    const bool indexed = c->route_index >= 0;
    if (indexed && batch->replayed) inputs.replayed = columns(s, batch->replayed, (int64_t)c->route_index * k, k);
    const Routing routing = route(s, &c->rule, &inputs, batch);
    if (indexed && batch->chosen) batch->chosen[c->route_index] = pinned(routing.chosen);
    return routing;
}
