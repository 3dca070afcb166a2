#include "train/facts.h"

bool facts_write(Arena *arena, const Run *run, const char *directory, Error *err) {
    const Model *model = run->model;
    Json *facts = json_owned(arena, json_object_new_object());
    json_object_object_add(facts, "format_version", json_object_new_int(FACTS_VERSION));
    json_object_object_add(facts, "pattern", json_object_new_string(model->config->whole_pattern));
    json_object_object_add(facts, "parameters", json_object_new_int64(params_count(model->params)));
    json_object_object_add(facts, "active_parameters", json_object_new_int64(params_active_count(model->params)));
    json_object_object_add(facts, "device", json_object_new_string(model->device->description));
    json_object_object_add(facts, "precision", json_object_new_string(dtype_name(model->params->precision)));
    json_object_object_add(facts, "ranks", json_object_new_int(model->mesh->layout.ranks));
    json_object_object_add(facts, "iterations", json_object_new_int64(run->data.length.iterations));
    return json_write_file(path_join(arena, directory, FACTS_FILE), facts, err);
}
