#include "model/sketch.h"

#include "graph/shards.h"

static void copy_declarations(ParamStore *to, const ParamStore *from) {
    to->adapted = from->adapted;
    for (int64_t i = 0; i < from->list.count; i++) {
        const Param *original = from->list.items[i];
        Param *copy = params_declare(to, original->name, &original->spec);
        *copy = *original;
        copy->bucket = NULL;
        param_find_share(to, copy);
    }
    for (int64_t i = 0; i < to->list.count; i++) {
        Param *copy = to->list.items[i];
        copy->adapters.items =
            arena_copy(to->arena, copy->adapters.items, (size_t)copy->adapters.count * sizeof(Adapter));
        for (Adapter *adapter = copy->adapters.items; adapter < copy->adapters.items + copy->adapters.count;
             adapter++) {
            adapter->a = params_find(to, adapter->a->name);
            adapter->b = params_find(to, adapter->b->name);
        }
    }
}

Model *model_sketch(Arena *arena, const Model *model, const RankLayout *layout, Segments segments, int stage,
                    bool declared) {
    const int between_stages = layout->tensor * layout->context * (layout->pipeline_before_data ? 1 : layout->data);
    Model *sketch = arena_copy(arena, model, sizeof *model);
    sketch->arena = arena;
    sketch->segments = segments;
    sketch->mesh = mesh_new(arena, layout, stage * between_stages, model->device);
    sketch->params = params_new(arena, model->device, model->params->precision);
    sketch->params->mesh = sketch->mesh;
    sketch->buffers = buffers_new(arena, model->device);
    memset(&sketch->passes, 0, sizeof sketch->passes);
    if (!declared) return sketch;
    copy_declarations(sketch->params, model->params);
    placement_assign_params(&segments, model->config, sketch->params);
    return sketch;
}
