#include "train/checkpoint.h"

#include <stdlib.h>

#include "base/log.h"
#include "model/checksums.h"
#include "model/export.h"
#include "model/lora/lora.h"
#include "model/shared_output.h"

enum { TRAINER_FORMAT_VERSION = 2, FIRST_WITH_CHECKSUMS = 2 };

static const char trainer_file[] = "trainer.json";

static const struct {
    const char *file;
    ParamArray array;
} moments[] = {{"first_moment.safetensors", ARRAY_FIRST_MOMENT}, {"second_moment.safetensors", ARRAY_SECOND_MOMENT}};

static const struct {
    const char *key;
    size_t offset;
} counters[] = {
    {"iteration", offsetof(RunPosition, iteration)},
    {"consumed_train_samples", offsetof(RunPosition, rows)},
    {"scheduled_samples", offsetof(RunPosition, scheduled_rows)},
    {"consumed_valid_samples", offsetof(RunPosition, validation_rows)},
    {"tokens_seen", offsetof(RunPosition, tokens)},
    {"updates", offsetof(RunPosition, optimiser.updates)},
    {"good_steps", offsetof(RunPosition, optimiser.good_steps)},
    {"overflows", offsetof(RunPosition, optimiser.overflows)},
};

static Json *hexadecimal(Arena *arena, uint64_t value) {
    return json_object_new_string(arena_printf(arena, "%016llx", (unsigned long long)value));
}

static Json *trainer_json(Arena *arena, const RunIdentity *identity, const RunPosition *position) {
    Json *json = json_owned(arena, json_object_new_object());
    json_set_int(json, "format_version", TRAINER_FORMAT_VERSION);
    for (size_t i = 0; i < COUNT(counters); i++) {
        const int64_t value = *(const int64_t *)((const char *)position + counters[i].offset);
        json_set_int(json, counters[i].key, value);
    }
    json_set_number(json, "loss_scale", position->optimiser.loss_scale);
    json_set_bool(json, "fp16", identity->scales_loss);
    json_set_int(json, "train_iters", identity->iterations);
    json_object_object_add(json, "start_fingerprint", hexadecimal(arena, identity->start));
    json_object_object_add(json, "data_fingerprint", hexadecimal(arena, identity->data));
    json_object_object_add(json, "run_options", json_object_get(identity->run_options));
    json_object_object_add(json, "data_options", json_object_get(identity->data_options));
    return json;
}

bool checkpoint_is_braids(Arena *arena, const char *path) {
    return path_exists(path_join(arena, path, trainer_file)) || path_exists(path_join(arena, path, CHECKSUMS_FILE));
}

static bool check_needs_no_checksums(Arena *arena, const char *path, Error *err) {
    const char *trainer = path_join(arena, path, trainer_file);
    if (!path_exists(trainer)) {
        StringList names;
        return directory_list(arena, path, &names, err) && (names.count > 0 || user_error(err, "it is empty."));
    }
    const Json *json = json_read_object(arena, trainer, err);
    int64_t version = 0;
    json_as_int(json_get(json, "format_version"), &version);
    const bool has_lost_them = version >= FIRST_WITH_CHECKSUMS && version <= TRAINER_FORMAT_VERSION;
    return json && (!has_lost_them || user_error(err, "it has no %s.", CHECKSUMS_FILE));
}

bool checkpoint_verify(Group *all, const char *path, Error *err) {
    Arena *arena = arena_new();
    const bool ok = path_exists(path_join(arena, path, CHECKSUMS_FILE)) ? checksums_verify(all, path, err)
                                                                        : check_needs_no_checksums(arena, path, err);
    arena_free(arena);
    return ok || (err->kind == ERROR_USER && error_context(err, "%s is damaged", path));
}

typedef struct Contents {
    Arena *arena;
    Model *model, *reference;
    Json *trainer;
    bool with_moments;
} Contents;

static bool save_reference(const Contents *c, const char *directory, Error *err) {
    const char *inside = path_join(c->arena, directory, CHECKPOINT_REFERENCE);
    return on_first_rank(c->model->mesh, directory_create(inside, err), err) && model_save(c->reference, inside, err);
}

static bool fill_checkpoint(void *context, const char *directory, Error *err) {
    const Contents *c = context;
    if (!model_save(c->model, directory, err) || (c->reference && !save_reference(c, directory, err))) return false;
    const WeightMap map = map_trained(c->arena, c->model->params);
    for (size_t i = 0; i < COUNT(moments) && c->with_moments; i++) {
        const char *file = path_join(c->arena, directory, moments[i].file);
        if (!map_save(c->model->params, &map, moments[i].array, NULL, file, err)) return false;
    }
    return on_first_rank(c->model->mesh, json_write_file(path_join(c->arena, directory, trainer_file), c->trainer, err),
                         err);
}

bool checkpoint_save(Saver *saver, Model *model, Model *reference, const RunIdentity *identity,
                     const RunPosition *position, Error *err) {
    Arena *arena = arena_new();
    Contents contents = {arena, model, reference, trainer_json(arena, identity, position), identity->saves_moments};
    const bool ok = saver_start(saver, position->iteration, fill_checkpoint, &contents, err);
    arena_free(arena);
    return ok;
}

static bool read_trainer(const Json *json, Checkpoint *checkpoint, Error *err) {
    int64_t version = 0;
    if (!json_as_int(json_get(json, "format_version"), &version) || version < 1 || version > TRAINER_FORMAT_VERSION) {
        return user_error(err, "this braid reads format_version %d and older.", TRAINER_FORMAT_VERSION);
    }
    for (size_t i = 0; i < COUNT(counters); i++) {
        int64_t *value = (int64_t *)((char *)&checkpoint->position + counters[i].offset);
        if (!json_as_int(json_get(json, counters[i].key), value) || *value < 0) {
            return user_error(err, "%s must be a count.", counters[i].key);
        }
    }
    RunIdentity *identity = &checkpoint->identity;
    const char *start = json_get_string(json, "start_fingerprint"), *data = json_get_string(json, "data_fingerprint");
    identity->run_options = json_get(json, "run_options");
    identity->data_options = json_get(json, "data_options");
    if (!start || !data || !json_object_is_type(identity->run_options, json_type_object) ||
        !json_object_is_type(identity->data_options, json_type_object) ||
        !json_as_int(json_get(json, "train_iters"), &identity->iterations) ||
        !json_as_number(json_get(json, "loss_scale"), &checkpoint->position.optimiser.loss_scale)) {
        return user_error(err, "it lacks a fingerprint, the options, train_iters or loss_scale.");
    }
    if (!(checkpoint->position.optimiser.loss_scale > 0)) return user_error(err, "loss_scale must be above 0.");
    identity->scales_loss = json_object_get_boolean(json_get(json, "fp16"));
    identity->start = strtoull(start, NULL, 16);
    identity->data = strtoull(data, NULL, 16);
    return true;
}

Checkpoint *checkpoint_open(Arena *arena, const char *path, Error *err) {
    const char *file = path_join(arena, path, trainer_file);
    if (!path_exists(file)) {
        error_set(err, ERROR_USER, "%s has no %s, so it is no checkpoint that braid can resume.", path, trainer_file);
        return NULL;
    }
    Checkpoint *checkpoint = ARENA_NEW(arena, Checkpoint);
    checkpoint->path = path;
    const Json *json = json_read_object(arena, file, err);
    if (!json) return NULL;
    if (!read_trainer(json, checkpoint, err)) {
        error_prefix(err, "%s", file);
        return NULL;
    }
    checkpoint->is_adapter = is_adapter_directory(arena, path);
    const char *model = checkpoint->is_adapter ? path_join(arena, path, LORA_BASE_FILE) : path;
    return model_source_open(arena, model, HUB_WITH_WEIGHTS, &checkpoint->model, err) ? checkpoint : NULL;
}

static const char *value_text(const Json *options, const char *name) {
    Json *value = json_get(options, name);
    return value ? json_line(value) : "not set";
}

static bool check_same(const char *path, Json *then, Json *now, const char *mend, Error *err) {
    static const char *const batch[] = {"global-batch-size", NULL}; /* beside a schedule it changes nothing */
    const char *name = description_difference(then, now, json_get(now, "step-batch-size-schedule") ? batch : NULL);
    if (!name) return true;
    return user_error(err, "%s is from another run: --%s was %s there, and is %s here.\n%s", path, name,
                      value_text(then, name), value_text(now, name), mend);
}

static const char *name_of_data(Arena *arena, const Options *options) {
    static const char *const lists[] = {"data-path", "train-data-path"};
    static const char *const files[] = {"data-args-path", "prompt-data"};
    for (size_t i = 0; i < COUNT(lists); i++) {
        if (!options_has(options, lists[i])) continue;
        return arena_printf(arena, "--%s %.500s", lists[i], words_joined(arena, options_list(options, lists[i]), " "));
    }
    for (size_t i = 0; i < COUNT(files); i++) {
        if (options_has(options, files[i]))
            return arena_printf(arena, "--%s %s", files[i], options_text(options, files[i]));
    }
    return "this run's";
}

static bool check_data(Arena *arena, const Checkpoint *checkpoint, const RunIdentity *identity, const Options *options,
                       Error *err) {
    static const char mend[] = "To go on with it all the same, pass --allow-data-change.";
    if (!check_same(checkpoint->path, checkpoint->identity.data_options, identity->data_options, mend, err))
        return false;
    return checkpoint->identity.data == identity->data ||
           user_error(err,
                      "%s was trained on other data than %s: the files, their weights or the tokenizer differ.\n%s",
                      checkpoint->path, name_of_data(arena, options), mend);
}

static bool check_optimiser(const Checkpoint *checkpoint, const Model *model, const RunIdentity *identity,
                            const Options *options, Error *err) {
    const char *path = checkpoint->path;
    if (!path_exists(path_join(model->arena, path, moments[0].file))) {
        return user_error(
            err, "%s has no %s.\nTo go on without the optimiser's state, pass it as --load with --no-load-optim.", path,
            moments[0].file);
    }
    Json *then = checkpoint->identity.run_options;
    const char *optimiser = json_get_string(then, "optimizer"); /* absent at its default, adam */
    if ((optimiser != NULL) != model->params->muon) {
        return user_error(err,
                          "%s holds the state of --optimizer %s, from which %s cannot go on.\n"
                          "To take only its weights, pass it as --load with --finetune, and choose another --save.",
                          path, optimiser ? optimiser : "adam", options_text(options, "optimizer"));
    }
    return options_switch(options, "override-opt-param-scheduler") ||
           check_same(path, then, identity->run_options,
                      "To go on with it all the same, pass --override-opt-param-scheduler.", err);
}

bool checkpoint_check(const Checkpoint *checkpoint, const Model *model, const RunIdentity *identity,
                      const Options *options, bool with_optimiser, Error *err) {
    static const char elsewhere[] = "To start a new run, choose another --save.";
    const RunIdentity *then = &checkpoint->identity;
    const char *path = checkpoint->path;
    const ModelConfig *stored = model_config_resolve(model->arena, checkpoint->model.options, 0, err);
    if (!stored || !check_same(path, stored->description, model->config->description, elsewhere, err)) return false;
    if (then->start != identity->start) {
        return user_error(err, "%s is from another run, which started from other weights.\n%s", path, elsewhere);
    }
    if (checkpoint->is_adapter != model->params->adapted) {
        return user_error(err,
                          "%s is from a run %s --lora-rank, from which this one cannot go on.\n"
                          "To start from its weights, pass it as --model, and choose another --save.",
                          path, checkpoint->is_adapter ? "with" : "without");
    }
    if (with_optimiser && !check_optimiser(checkpoint, model, identity, options, err)) return false;
    if (!options_switch(options, "allow-data-change") && !check_data(model->arena, checkpoint, identity, options, err))
        return false;
    if (then->iterations != identity->iterations) {
        log_warning(
            "the run was to have %lld steps and now has %lld, which can change the schedule and the order of rows.",
            (long long)then->iterations, (long long)identity->iterations);
    }
    return true;
}

bool checkpoint_restore_weights(const Checkpoint *checkpoint, Model *model, Error *err) {
    if (checkpoint->is_adapter) return model_load_weights(model, err) && lora_restore(model, checkpoint->path, err);
    Arena *arena = arena_new();
    const WeightMap map = map_megatron(arena, model->params);
    const bool ok = map_load(model->params, &map, ARRAY_MASTER, &checkpoint->model.weights, checkpoint->path, err);
    arena_free(arena);
    return ok;
}

bool checkpoint_restore(const Checkpoint *checkpoint, Model *model, Error *err) {
    Arena *arena = arena_new();
    const WeightMap map = map_trained(arena, model->params);
    bool ok = checkpoint_restore_weights(checkpoint, model, err);
    for (size_t i = 0; i < COUNT(moments) && ok; i++) {
        const char *file = path_join(arena, checkpoint->path, moments[i].file);
        TensorSet set = {0};
        ok = safetensors_read(arena, file, &set, err) &&
             map_load(model->params, &map, moments[i].array, &set, file, err);
    }
    arena_free(arena);
    return ok;
}
