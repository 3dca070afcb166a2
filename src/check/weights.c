#include "check/weights.h"

#include <stdlib.h>

#include "formats/quantised.h"
#include "model/names.h"

enum { BLOCK_ELEMENTS = 1 << 22, SAMPLE_ELEMENTS = 1 << 14 };

float *weights_read(Arena *arena, const Model *model, const Param *param, ParamArray array, Error *err) {
    float *values = ARENA_ARRAY(arena, float, param->count);
    return param_read(model->params, param, array, 0, param->count, values, err) ? values : NULL;
}

bool weights_copy(const Model *from, Model *to, bool with_adapters, Error *err) {
    bool ok = true;
    for (int64_t i = 0; i < from->params->list.count && ok; i++) {
        const Param *param = from->params->list.items[i];
        if (param->is_adapter && !with_adapters) continue;
        Param *twin = params_find(to->params, param->name);
        REQUIRE(twin && twin->count == param->count);
        Arena *arena = arena_new();
        const float *values = weights_read(arena, from, param, ARRAY_MASTER, err);
        ok = values != NULL;
        if (ok) param_write(to->params, twin, ARRAY_MASTER, 0, param->count, values);
        arena_free(arena);
    }
    return ok;
}

/* The slice's parameter that is the leading rows of the model's `param`, or NULL. */
static Param *counterpart(Arena *arena, const Subject *subject, const Model *slice, const Param *param) {
    static const char layers[] = DECODER_PREFIX;
    const char *name = param->name;
    if (text_starts_with(name, layers)) {
        char *rest;
        const long number = strtol(name + strlen(layers), &rest, 10);
        int kept = 0;
        while (kept < slice->config->layer_count && subject->source_layers[kept] != number) kept++;
        name = arena_printf(arena, "%s%d%s", layers, kept, rest);
    }
    Param *own = params_find(slice->params, name);
    if (!own || own->spec.index_limit != param->spec.index_limit || own->spec.shape[1] != param->spec.shape[1])
        return NULL;
    const int64_t rows = own->spec.shape[0], all_rows = param->spec.shape[0];
    return rows == all_rows || (rows < all_rows && own->spec.rows.count == 0) ? own : NULL;
}

static void load_piece(Model *slice, Param *param, Piece piece, const StoredTensor *stored, int64_t start,
                       float *block) {
    const int64_t count = min_i64(piece.count, param->count - piece.first);
    for (int64_t done = 0; done < count; done += BLOCK_ELEMENTS) {
        const int64_t length = min_i64(BLOCK_ELEMENTS, count - done);
        stored_floats(stored, start + done, length, block);
        param_write(slice->params, param, ARRAY_MASTER, piece.first + done, length, block);
    }
}

/* Reads only the parts of the model's files that the slice has. */
static void load_slice(const Model *whole, const Subject *subject, Model *slice) {
    Arena *arena = arena_new();
    const WeightMap map = model_source_map(arena, whole);
    float *block = ARENA_ARRAY(arena, float, BLOCK_ELEMENTS);
    for (int64_t i = 0; i < map.count; i++) {
        const MappedTensor *tensor = &map.items[i];
        const StoredTensor *stored = tensor_set_find(&whole->source.weights, tensor->stored.name);
        int64_t start = 0;
        for (int64_t p = 0; p < tensor->pieces.count && !tensor->is_copy; p++) {
            const Piece piece = tensor->pieces.items[p];
            Param *param = counterpart(arena, subject, slice, piece.param);
            if (param) load_piece(slice, param, piece, stored, start, block);
            start += piece.count;
        }
    }
    arena_free(arena);
}

typedef struct Stirrer {
    Model *model;
    bool fresh; /* so every tensor is stirred, and not only those that look so */
    int64_t stirred;
    Error *err;
} Stirrer;

static bool is_drawn(const Param *param) {
    const Init init = param->spec.init;
    return init == INIT_NORMAL || init == INIT_OUTPUT || init == INIT_EMBEDDING;
}

static void draw_around(const Stirrer *s, Param *param, int64_t count, float centre, float spread) {
    Arena *arena = arena_new();
    float *values = ARENA_ARRAY(arena, float, count);
    const uint64_t key = random_key(s->model->seed + 1, param->name);
    for (int64_t i = 0; i < count; i++) values[i] = centre + spread * random_normal(key, (uint64_t)i);
    param_write(s->model->params, param, ARRAY_MASTER, 0, count, values);
    arena_free(arena);
}

/* Gives a tensor that spread around its first value, if it has far less. */
static bool stir_if_flat(Stirrer *s, Param *param, float spread) {
    const float centre = param->spec.init == INIT_ONES ? 1 : 0;
    const int64_t count = min_i64(param->count, SAMPLE_ELEMENTS);
    float sample[SAMPLE_ELEMENTS];
    if (!param_read(s->model->params, param, ARRAY_MASTER, 0, count, sample, s->err)) return false;
    double squares = 0;
    for (int64_t i = 0; i < count; i++) squares += (sample[i] - centre) * (sample[i] - centre);
    if (!s->fresh && !(sqrt(squares / (double)count) < spread / 10)) return true;
    s->stirred++;
    if (is_drawn(param)) {
        param_initialise(s->model->params, param, s->model->seed, (InitScales){spread, spread, spread});
    } else {
        draw_around(s, param, param->count, centre, spread);
    }
    return true;
}

static bool stir_weight(Stirrer *s, Param *param) {
    static const float small = 0.2F, long_memory = -5;
    const Init init = param->spec.init;
    const bool is_step = text_ends_with(param->name, "dt_bias");
    if (init == INIT_A_LOG || is_step) { /* half of the heads come to remember across chunks */
        draw_around(s, param, ceil_div(param->count, 2), is_step ? long_memory : 0, small);
        s->stirred++;
        return true;
    }
    if (init == INIT_UNIFORM || init == INIT_CYCLIC) return true;
    if (!is_drawn(param) || param->rank == 1) return stir_if_flat(s, param, small);
    const double layers = init == INIT_OUTPUT ? s->model->config->layer_count : 1;
    return stir_if_flat(s, param, (float)(1 / sqrt(layers * (double)param->spec.shape[1])));
}

/* An adapter comes to add a fifth or so to its weight's output. */
static bool stir_adapters(Stirrer *s, const Param *weight) {
    for (int64_t i = 0; i < weight->adapters.count; i++) {
        const Adapter *adapter = &weight->adapters.items[i];
        const float rank = (float)adapter->a->spec.shape[0];
        if (!stir_if_flat(s, adapter->b, 0.3F / (adapter->scale * sqrtf(rank)))) return false;
    }
    return true;
}

const char *weights_prepare(Arena *arena, const Subjects *subjects, const Subject *subject, Model *model,
                            Stirring stirring, Error *err) {
    const bool loaded = subjects->model->source.weights.count > 0 && !subject->narrowed;
    if (!model_load_weights(model, err)) return NULL;
    if (loaded && subject->description) load_slice(subjects->model, subject, model);

    Stirrer s = {model, !loaded, .err = err};
    const bool stirs_base = stirring == STIR_ALL || (stirring == STIR_FRESH && !loaded);
    for (int64_t i = 0; i < model->params->list.count; i++) {
        Param *param = model->params->list.items[i];
        if (param->is_adapter) continue;
        if ((stirs_base && !stir_weight(&s, param)) || !stir_adapters(&s, param)) return NULL;
    }
    if (!loaded) return "drawn at random";
    if (s.stirred == 0) return "the model's own";
    return arena_printf(arena, "the model's own, but for %lld of %lld tensors that could hide a fault",
                        (long long)s.stirred, (long long)model->params->list.count);
}

typedef struct Nudge {
    Device *device;
    char *table, *saved; /* on the device; and on the host, a row for each id */
    const int32_t *ids;
    int64_t count;
    size_t row_bytes;
} Nudge;

static void upload_rows(const Nudge *n, const char *rows) {
    for (int64_t t = 0; t < n->count; t++) {
        n->device->upload(n->device, n->table + (size_t)n->ids[t] * n->row_bytes, rows + (size_t)t * n->row_bytes,
                          n->row_bytes);
    }
}

static void undo_nudge(void *nudge) {
    const Nudge *n = nudge;
    upload_rows(n, n->saved);
}

bool weights_nudge(Arena *arena, Model *model, const Row *row, uint64_t trial, Error *err) {
    static const float units[] = {[DTYPE_F32] = 0x1p-22F, [DTYPE_BF16] = 0x1p-9F, [DTYPE_F16] = 0x1p-12F};
    const Param *words = params_find(model->params, WORD_EMBEDDING);
    const int64_t hidden = words->spec.shape[1], elements = row->real_tokens * hidden;
    const size_t element = dtype_size(words->dtype);
    Nudge *n = ARENA_NEW(arena, Nudge);
    *n = (Nudge){
        .device = model->device,
        .table = words->arrays[ARRAY_WORKING],
        .saved = arena_alloc(arena, (size_t)elements * element),
        .ids = row->input_ids,
        .count = row->real_tokens,
        .row_bytes = (size_t)hidden * element,
    };
    for (int64_t t = 0; t < n->count; t++) {
        n->device->download(n->device, n->saved + (size_t)t * n->row_bytes, n->table + (size_t)n->ids[t] * n->row_bytes,
                            n->row_bytes);
    }
    if (!n->device->wait(n->device, err)) return false;

    float *values = ARENA_ARRAY(arena, float, elements);
    floats_from(values, n->saved, words->dtype, elements);
    const uint64_t key = random_key(trial, "nudge");
    for (int64_t i = 0; i < elements; i++)
        values[i] += values[i] * units[model->params->activations] * random_normal(key, (uint64_t)i);
    char *moved = arena_alloc(arena, (size_t)elements * element);
    floats_to(moved, words->dtype, values, elements);
    upload_rows(n, moved);
    arena_defer(arena, undo_nudge, n);
    return true;
}
