#include "model/stack.h"

#include "graph/ops/activate.h"
#include "graph/ops/combine.h"
#include "graph/ops/linear.h"

static bool list_has(StringList list, const char *name) {
    for (int64_t i = 0; i < list.count; i++) {
        if (strcmp(list.items[i], name) == 0) return true;
    }
    return false;
}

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
        *recompute = (Recompute){.run = uniform ? count : 1, .layers = uniform ? config->layer_count : count};
    }
    if (selective) recompute->parts = options_list(options, "recompute-modules");
    if (list_has(recompute->parts, "gdn") && list_has(recompute->parts, "gdn_norm_out")) {
        return user_error(err, "--recompute-modules: gdn includes gdn_norm_out.\nName only one of them.");
    }
    return true;
}

static Tensor *embed_batch(Scope *s, const ModelConfig *config, Tensor *words, const Batch *batch) {
    const DType stream_type = config->fp32_residual ? DTYPE_F32 : words->dtype;
    Tensor *places = NULL;
    if (config->learned_positions) {
        Tensor *table = param(s, "position_embeddings.weight", .shape = {config->max_positions, width(words)},
                              .init = INIT_EMBEDDING);
        places = embed(s, table, batch->positions);
    }
    Tensor *x = combine(s, embed(s, words, batch->ids), places, words->dtype);
    return combine(s, dropout(s, x, config->hidden_dropout, batch), NULL, stream_type);
}

/* The residual stream is `sum` + `delta`: each layer's addition is left to the norm that follows it. */
typedef struct Stream {
    Tensor *sum, *delta;
} Stream;

static void add_layer(Scope *s, const ModelConfig *config, const Layer *layer, bool keep_input, Stream *stream,
                      const Batch *batch) {
    const NormWeights norm = norm_weights(s, layer->kind->norm_prefix, config->shared.hidden, config->shared.norm);
    Tensor *x = add_norm(scope_part(s, "layernorm"), &stream->sum, stream->delta, &norm);
    if (keep_input) stream->sum->transient = false;
    stream->delta = dropout(s, layer->kind->forward(s, layer->config, x, batch), config->hidden_dropout, batch);
}

Stack stack_build(Scope *s, const ModelConfig *config, const Recompute *recompute, const Batch *batch) {
    s->graph->recomputed_parts = recompute->parts;
    const int64_t hidden = config->shared.hidden;
    Scope *embedding = scope_child(s, "embedding"), *decoder = scope_child(s, "decoder");
    Tensor *words = param(embedding, "word_embeddings.weight", .shape = {config->vocabulary, hidden},
                          .shard = SHARD_ROWS, .init = INIT_EMBEDDING);

    Stream stream = {.sum = embed_batch(embedding, config, words, batch)};
    for (int i = 0; i < config->layer_count; i++) {
        const bool recomputed = i < recompute->layers;
        Scope *place = scope_transient(scope_child(decoder, arena_printf(s->graph->arena, "layers.%d", i)), recomputed);
        add_layer(place, config, &config->layers[i], !recomputed || i % recompute->run == 0, &stream, batch);
    }
    const NormWeights final_norm = norm_weights(decoder, "final_norm.", hidden, config->shared.norm);

    Stack stack = {.hidden = add_norm(decoder, &stream.sum, stream.delta, &final_norm), .head = words};
    if (!config->tied_head) {
        stack.head = param(s, "output_layer.weight", .shape = {config->vocabulary, hidden}, .shard = SHARD_ROWS);
    }
    return stack;
}

void stack_declare(ParamStore *store, const ModelConfig *config) {
    Arena *arena = arena_new();
    Scope *s = scope_root(graph_new(arena, store, buffers_new(arena, store->device), false));
    const BatchShape one_token = {.tokens = 1, .longest = 1, .max_positions = 1};
    stack_build(s, config, &(Recompute){0}, batch_new(s, &one_token));
    arena_free(arena);
}
