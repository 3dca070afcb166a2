#include "train/review.h"

#include "graph/statistics.h"

bool review_layers(Model *model, const Options *options, int64_t real_tokens, bool updated, Json *metrics, Error *err) {
    statistics_share(model->buffers, model->mesh);
    Arena *arena = arena_new();
    Json *by_layer = json_owned(arena, json_object_new_object());
    Review review = {arena,
                     .options = options,
                     .params = model->params,
                     .buffers = model->buffers,
                     .updated = updated,
                     .real_tokens = real_tokens,
                     .metrics = metrics};
    bool ok = true;
    for (int i = 0; i < model->config->used_layer_count && ok; i++) {
        const Layer *layer = &model->config->layers[i];
        if (!layer->kind->review) continue;
        review.place = layer->place;
        if (model->layer_statistics) {
            review.layer_metrics = json_object_new_object();
            json_object_object_add(by_layer, layer->place.name, review.layer_metrics);
        }
        ok = layer->kind->review(layer->config, &review, err);
    }
    if (model->layer_statistics) json_object_object_add(metrics, "layers", json_object_get(by_layer));
    arena_free(arena);
    return ok;
}
