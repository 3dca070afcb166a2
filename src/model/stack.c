#include "model/stack.h"

#include "graph/ops/activate.h"
#include "graph/ops/combine.h"
#include "graph/ops/linear.h"

bool recompute_resolve(const Options *options, const ModelConfig *config, Recompute *recompute, Error *err) {
    *recompute = (Recompute){0};
    const bool full = options_is(options, "recompute-granularity", "full");
    const bool selective =
        options_is(options, "recompute-granularity", "selective") || options_switch(options, "recompute-activations");
    if (full && selective) return user_error(err, "--recompute-activations means selective, not full, recomputation.");
    if (!selective && options_given(options, "recompute-modules")) {
        return user_error(err, "--recompute-modules needs --recompute-granularity selective.");
    }
    if (!full && (options_given(options, "recompute-method") || options_given(options, "recompute-num-layers"))) {
        return user_error(err, "--recompute-method and --recompute-num-layers need --recompute-granularity full.");
    }
    if (full) {
        const int count = (int)options_int(options, "recompute-num-layers");
        const bool uniform = options_is(options, "recompute-method", "uniform");
        *recompute = (Recompute){.run = uniform ? count : 1, .layers = uniform ? config->stored_layer_count : count};
    }
    if (selective) recompute->parts = options_list(options, "recompute-modules");
    if (string_list_has(recompute->parts, "gdn") && string_list_has(recompute->parts, "gdn_norm_out")) {
        return user_error(err, "--recompute-modules: gdn includes gdn_norm_out.\nName only one of them.");
    }
    return true;
}

static Tensor *embed_batch(Scope *s, const ModelConfig *config, Tensor *words, const Batch *batch) {
    Tensor *places = NULL;
    if (config->learned_positions) {
        Tensor *table = param(s, "position_embeddings.weight", .shape = {config->max_positions, width(words)},
                              .init = INIT_EMBEDDING);
        places = as_partial(s, embed(s, table, batch->positions));
    }
    Tensor *x = combine(s, embed(s, words, batch->ids), places, words->dtype);
    return sum_partial(s, dropout(s, x, config->hidden_dropout, batch));
}

static void add_layer(Scope *s, const ModelConfig *config, const Layer *layer, bool keep_input, Residual *residual,
                      const Batch *batch) {
    const NormWeights norm = norm_weights(s, layer->kind->norm_prefix, config->shared.hidden, config->shared.norm);
    Tensor *x = config->residual.form->read(s, residual, &norm);
    if (keep_input) residual->streams->transient = false;
    const int64_t first_node = s->graph->nodes.count;
    Tensor *delta = layer->kind->forward(s, layer->config, gather_tokens(s, x), batch);
    config->residual.form->add(s, residual, sum_partial(s, dropout(s, delta, config->hidden_dropout, batch)));
    if (layer->kind->flops) graph_count_as(s->graph, first_node, layer->kind->flops(layer->config));
}

/* Layers [first, end) on a residual that has been started. */
static void run_layers(Scope *s, const ModelConfig *config, const Recompute *recompute, int first, int end,
                       Residual *residual) {
    for (int i = first; i < end; i++) {
        const Layer *layer = &config->layers[i];
        const int number = layer->place.mtp_depth > 0 ? i : i - first; /* Megatron counts within each segment */
        const bool recomputed = recompute->run > 0 && number < recompute->layers;
        Scope *place = scope_transient(scope_child(scope_root(s->graph), layer->place.name), recomputed);
        add_layer(place, config, layer, !recomputed || (i - first) % recompute->run == 0, residual, residual->batch);
    }
}

/* With the norm that `s` and `norm_prefix` name. */
static Tensor *finish_layers(Scope *s, const ModelConfig *config, Residual *residual, const char *norm_prefix) {
    const NormWeights norm = norm_weights(s, norm_prefix, config->shared.hidden, config->shared.norm);
    return gather_tokens(s, config->residual.form->finish(s, residual, &norm));
}

static Tensor *enter_segment(Scope *s, const ModelConfig *config, const Batch *batch, Border *border) {
    const int64_t rows = s->graph->divides_tokens ? tensor_share(s, batch->shape.tokens) : batch->shape.tokens;
    const int64_t cols = config->shared.hidden * max_i64(1, config->residual.streams.streams);
    return border_enter(s, border, rows, cols, config->residual.fp32 ? DTYPE_F32 : s->graph->params->activations);
}

Stack stack_build(Scope *s, const ModelConfig *config, const Recompute *recompute, const Batch *batch,
                  Segment segment) {
    s->graph->recomputed_parts = recompute->parts;
    s->graph->divides_tokens = s->graph->params->mesh->layout.sequence && batch->shape.caching == CACHE_NONE;
    const int64_t hidden = config->shared.hidden;
    Scope *embedding = scope_child(s, "embedding"), *decoder = scope_child(s, "decoder");
    Stack stack;
    stack.words = stack.head = param(embedding, "word_embeddings.weight", .shape = {config->vocabulary, hidden},
                                     .shard = SHARD_ROWS, .init = INIT_EMBEDDING, .role = ROLE_VOCABULARY);
    Residual residual = {&config->residual, batch};
    if (segment.embeds) {
        config->residual.form->start(decoder, &residual, embed_batch(embedding, config, stack.words, batch));
    } else {
        residual.streams = enter_segment(decoder, config, batch, segment.border);
    }
    run_layers(decoder, config, recompute, segment.first, segment.end, &residual);
    if (!segment.finishes) {
        border_leave(decoder, segment.border, config->residual.form->settle(decoder, &residual));
        return (Stack){0};
    }
    stack.hidden = finish_layers(decoder, config, &residual, "final_norm.");
    stack.onward = residual.onward;
    if (!config->tied_head) {
        stack.head =
            param(s, OUTPUT_LAYER, .shape = {config->vocabulary, hidden}, .shard = SHARD_ROWS, .role = ROLE_VOCABULARY);
    }
    return stack;
}

/* The block's layers run on a projection of enorm(embedding of ids) and hnorm(what the stack before passed onward). */
static Stack mtp_block(Scope *s, const ModelConfig *config, const Recompute *recompute, const Batch *batch, int block,
                       Stack stack, Tensor *ids) {
    const int64_t hidden = config->shared.hidden, first_node = s->graph->nodes.count;
    s = scope_child(s, arena_printf(s->graph->arena, MTP_PREFIX "%d", block));
    const NormWeights enorm = norm_weights(s, "enorm.", hidden, config->shared.norm);
    const NormWeights hnorm = norm_weights(s, "hnorm.", hidden, config->shared.norm);
    Tensor *ahead = sum_partial(s, dropout(s, embed(s, stack.words, ids), config->hidden_dropout, batch));
    Residual residual = {&config->residual, batch};
    config->residual.form->start_depth(s, &residual, add_norm(s, &ahead, NULL, &enorm), stack.onward, &hnorm);
    /* Megatron counts one projection and the depth's three norms. */
    graph_count_as(s->graph, first_node, (Flops){.per_token = (double)(4 * hidden * hidden + 6 * hidden)});

    const int length = config->mtp.block_length, first = config->layer_count + block * length;
    run_layers(s, config, recompute, first, first + length, &residual);
    stack.hidden = finish_layers(s, config, &residual, "final_layernorm.");
    stack.onward = residual.onward;
    return stack;
}

Stack stack_build_depth(Scope *s, const ModelConfig *config, const Recompute *recompute, const Batch *batch, int depth,
                        Stack previous, Tensor *ids) {
    if (depth == 1 && config->mtp.detached) {
        previous.onward = detached(s, previous.onward);
        previous.head = detached(s, previous.head);
        previous.words = detached(s, previous.words);
    }
    if (!config->mtp.repeated) return mtp_block(s, config, recompute, batch, depth - 1, previous, ids);
    Scope again = *s;
    again.repetition = depth - 1;
    return mtp_block(&again, config, recompute, batch, 0, previous, ids);
}

void stack_declare(ParamStore *store, const ModelConfig *config) {
    Arena *arena = arena_new();
    Scope *s = scope_root(graph_new(arena, store, buffers_new(arena, store->device), false));
    const Batch *batch =
        batch_new(s, &(BatchShape){.tokens = store->mesh->layout.tensor, .longest = 1, .max_positions = 1});
    const Recompute none = {0};
    const Stack stack = stack_build(s, config, &none, batch, (Segment){0, config->layer_count, true, true});
    for (int block = 0; block < config->mtp.stored_blocks; block++) {
        const int64_t first = store->list.count;
        mtp_block(s, config, &none, batch, block, stack, batch->ids);
        for (int64_t i = first; i < store->list.count; i++) {
            store->list.items[i]->clipped_apart = config->mtp.detached;
            if (block >= config->mtp.used_blocks) param_carry(store->list.items[i]);
        }
    }
    arena_free(arena);
}
