#include "train/facts.h"

bool facts_write(Arena *arena, const Run *run, const char *directory, Error *err) {
    const Model *model = run->model;
    Json *facts = json_owned(arena, json_object_new_object());
    json_set_int(facts, "format_version", FACTS_VERSION);
    json_set_text(facts, "pattern", model->config->whole_pattern);
    json_set_int(facts, "parameters", params_count(model->params));
    json_set_int(facts, "active_parameters", params_active_count(model->params));
    json_set_text(facts, "device", model->device->description);
    json_set_text(facts, "precision", dtype_name(model->params->precision));
    json_set_int(facts, "ranks", model->mesh->layout.ranks);
    json_set_int(facts, "iterations", run->data.length.iterations);
    return json_write_file(path_join(arena, directory, FACTS_FILE), facts, err);
}
