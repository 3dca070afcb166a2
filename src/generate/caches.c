#include "generate/caches.h"

CacheShape caches_prepare(Model *model, CacheShape needed) {
    for (int64_t i = 0; i < model->passes.count; i++) {
        const Pass *pass = model->passes.items[i];
        const BatchShape *held = &pass->spec.shape;
        if (held->caching == CACHE_NONE || !pass->program->memory) continue;
        if (held->slots >= needed.slots && held->max_positions >= needed.positions)
            return (CacheShape){held->slots, held->max_positions};
        program_unload(pass->program);
    }
    buffers_release_caches(model->buffers);
    return (CacheShape){needed.slots, pass_capacity(needed.positions)};
}

/* 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on. */
static int64_t decoding_capacity(int64_t tokens) {
    int64_t step = 1;
    while (step * 4 < tokens) step *= 2;
    return round_up(tokens, step);
}

Pass *caches_pass(Model *model, CacheShape shape, Caching caching, int64_t tokens) {
    const bool decoding = caching == CACHE_DECODE;
    const int64_t capacity = decoding ? min_i64(decoding_capacity(tokens), shape.slots) : pass_capacity(tokens);
    const BatchShape batch = {
        .tokens = capacity,
        .longest = decoding ? 1 : capacity,
        .max_positions = shape.positions,
        .caching = caching,
        .slots = shape.slots,
    };
    return model_pass(model, &(PassSpec){PASS_SAMPLE, batch});
}

size_t caches_bytes(Model *model, CacheShape shape) {
    shape.positions = pass_capacity(shape.positions);
    return caches_pass(model, shape, CACHE_DECODE, shape.slots)->program->buffer_bytes;
}
