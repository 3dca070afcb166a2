#include "graph/ops/expert_deal.h"

#include "graph/shards.h"

PairDeal *deal_new(Arena *arena, Mesh *mesh, int64_t tokens, int experts, int top_k) {
    const Group *tensor = mesh_group(mesh, AXIS_TENSOR);
    PairDeal *deal = ARENA_NEW(arena, PairDeal);
    *deal = (PairDeal){.arena = arena,
                       .group = mesh_group(mesh, AXIS_EXPERT_TENSOR | AXIS_EXPERT),
                       .cutters = mesh->layout.expert_tensor,
                       .experts = experts,
                       .top_k = top_k,
                       .tokens = extent_part(tokens, tensor->rank, tensor->size)};
    const int64_t pairs = ceil_div(tokens, tensor->size) * top_k;
    deal->places = pairs * deal->cutters;
    /* A balanced share and a quarter more, or else all the pairs that there are. */
    deal->capacity = min_i64(deal->places + deal->places / 4, pairs * deal->group->size);
    return deal;
}

bool deal_may_overflow(const PairDeal *deal) {
    return deal->capacity < deal->places / deal->cutters * deal->group->size;
}

/* Not before it runs, since a plan needs none of it. */
static void make_room(PairDeal *deal) {
    deal->chosen = ARENA_ARRAY(deal->arena, int32_t, deal->places);
    deal->token_at = ARENA_ARRAY(deal->arena, int32_t, deal->places);
    deal->pair_at = ARENA_ARRAY(deal->arena, int32_t, deal->places);
    deal->expert_at = ARENA_ARRAY(deal->arena, int32_t, deal->places);
    deal->no_experts = ARENA_ARRAY(deal->arena, int32_t, deal->capacity);
    for (int64_t i = 0; i < deal->capacity; i++) deal->no_experts[i] = NO_EXPERT;
}

static int32_t *counts_under(PairDeal *deal, const void *key) {
    for (int64_t i = 0; i < deal->known.count; i++) {
        if (deal->known.items[i].key == key) return deal->known.items[i].counts;
    }
    int32_t *counts = ARENA_ARRAY(deal->arena, int32_t, (int64_t)deal->group->size * deal->group->size);
    LIST_PUSH(deal->arena, deal->known, (DealtCounts){key, counts});
    return counts;
}

/* Goes through the pairs and their receivers, advancing each receiver's `next` place, and perhaps filling it. */
static void walk_pairs(PairDeal *deal, int32_t *next, bool fills) {
    const int each = deal->experts / (deal->group->size / deal->cutters);
    for (int64_t i = 0; i < deal->tokens.count * deal->top_k; i++) {
        const int32_t expert = deal->chosen[i];
        if (expert < 0 || expert >= deal->experts) continue;
        for (int part = 0; part < deal->cutters; part++) {
            const int32_t place = next[expert / each * deal->cutters + part]++;
            if (!fills) continue;
            deal->pair_at[place] = (int32_t)(deal->tokens.first * deal->top_k + i);
            deal->token_at[place] = deal->pair_at[place] / deal->top_k;
            deal->expert_at[place] = expert % each;
        }
    }
}

void deal_pairs(PairDeal *deal, const int32_t *chosen, const void *key) {
    Device *device = deal->group->mesh->device;
    const int ranks = deal->group->size;
    if (!deal->chosen) make_room(deal);
    device->download(device, deal->chosen, chosen + deal->tokens.first * deal->top_k,
                     (size_t)(deal->tokens.count * deal->top_k) * sizeof(int32_t));
    Error stays; /* for the caller's own wait */
    device->wait(device, &stays);

    int32_t own[ranks], next[ranks], total = 0;
    memset(own, 0, sizeof own);
    walk_pairs(deal, own, false);
    for (int r = 0; r < ranks; total += own[r++]) next[r] = total;
    walk_pairs(deal, next, true);
    for (int64_t i = total; i < deal->places; i++) deal->token_at[i] = deal->pair_at[i] = deal->expert_at[i] = -1;
    int32_t *counts = counts_under(deal, key);
    host_gather(deal->group, counts, own, sizeof own);
    deal->counts = counts;
}

void deal_recall(PairDeal *deal, const void *key) {
    deal->counts = counts_under(deal, key);
}

static int64_t received_before(const PairDeal *deal, int sender, int receiver) {
    int64_t count = 0;
    for (int r = 0; r < sender; r++) count += deal->counts[r * deal->group->size + receiver];
    return count;
}

bool deal_next_round(PairDeal *deal) {
    deal->round++;
    for (int receiver = 0; receiver < deal->group->size; receiver++) {
        if (received_before(deal, deal->group->size, receiver) > deal->round * deal->capacity) return true;
    }
    deal->round = 0;
    return false;
}

DealtRows deal_rows(const PairDeal *deal, int64_t round, int sender, int receiver) {
    const int32_t *sent = deal->counts + (ptrdiff_t)sender * deal->group->size;
    const Extent all = {received_before(deal, sender, receiver), sent[receiver]};
    const Extent now = extent_common(all, (Extent){round * deal->capacity, deal->capacity});
    if (now.count == 0) return (DealtRows){0};
    int64_t at_sender = now.first - all.first;
    for (int r = 0; r < receiver; r++) at_sender += sent[r];
    return (DealtRows){now.count, at_sender, now.first - round * deal->capacity};
}
