#include "train/starts.h"

#include "base/log.h"
#include "model/lora/lora.h"
#include "model/megatron/arguments.h"
#include "train/run_directory.h"

static bool is_megatrons(Arena *arena, const char *path) {
    return megatron_format(arena, path) != MEGATRON_NONE;
}

static bool skips_optimiser(const Options *options) {
    return options_switch(options, "no-load-optim") || options_switch(options, "skip-train");
}

/* `loads_it` says that --load names the same directory. Only then may Megatron's checkpoint be there. */
static bool find_saved(Arena *arena, Group *all, const char *save, bool loads_it, Starts *starts, Error *err) {
    const char *path;
    if (!run_directory_newest(arena, all, save, &path, &starts->damaged, err)) return false;
    if (path && is_megatrons(arena, path)) {
        return loads_it ||
               user_error(err, "--save: %s is Megatron's.\nTo go on from it, pass --load %s too.", path, save);
    }
    if (path) {
        starts->saved = checkpoint_open(arena, path, err);
        return starts->saved || error_context(err, "--save");
    }
    const char *export = path_join(arena, save, "hf");
    return !path_exists(export) ||
           user_error(err, "--save: %s exists, and is not of this run.\nChoose another --save.", export);
}

/* The checkpoint that --load and --ckpt-step name; NULL if there is none. It is verified if the run `goes_on` from it;
 * weights alone are verified as they are loaded. */
static bool find_load_path(Arena *arena, Group *all, const Options *options, bool goes_on, const char **path,
                           Error *err) {
    const char *load = options_text(options, "load");
    if (options_has(options, "ckpt-step")) {
        *path = checkpoint_path(arena, load, options_int(options, "ckpt-step"));
        if (!path_is_directory(*path)) return user_error(err, "--ckpt-step: there is no %s.", *path);
        return !goes_on || checkpoint_verify(all, *path, err);
    }
    StringList damaged = {0};
    if (goes_on ? !run_directory_newest(arena, all, load, path, &damaged, err)
                : !latest_checkpoint(arena, load, path, err))
        return false;
    const bool is_model = path_exists(path_join(arena, load, "config.json")) || is_adapter_directory(arena, load);
    if (!*path && (is_model || is_megatrons(arena, load))) {
        *path = load;
        return !goes_on || checkpoint_verify(all, load, err);
    }
    return !*path || path_is_directory(*path) ||
           user_error(err, "%s/%s names %s, which does not exist.", load, LATEST_CHECKPOINT_FILE, *path);
}

static bool start_without_load(const Options *options, bool in_save, Starts *starts, Error *err) {
    const char *load = options_text(options, "load"), *pretrained = options_text(options, "pretrained-checkpoint");
    if (pretrained && starts->model) return user_error(err, "--model and --pretrained-checkpoint exclude each other.");
    if (pretrained) starts->model = pretrained;
    if (pretrained || !load || starts->saved) return true;
    if (options_switch(options, "exit-on-missing-checkpoint")) {
        return user_error(err, "--load %s holds no checkpoint, and --exit-on-missing-checkpoint forbids a fresh start.",
                          load);
    }
    if (!in_save) log_warning("--load %s holds no checkpoint, so the run starts afresh.", load);
    return true;
}

static bool start_from_load(Arena *arena, const Options *options, const char *path, Starts *starts, Error *err) {
    starts->model = path;
    if (options_switch(options, "finetune") || text_ends_with(path, "/" RELEASE_FOLDER)) return true;
    starts->fresh_optimiser = !starts->saved && skips_optimiser(options);
    if (is_megatrons(arena, path)) {
        starts->from_megatron = !starts->saved;
        return true;
    }
    starts->loaded = checkpoint_open(arena, path, err);
    return starts->loaded || error_context(err, "--load without --finetune");
}

/* Megatron's scripts name one directory twice. A run that began there from other weights has only its checkpoint left
 * to say what the model is. */
static void start_in_place(const Options *options, Starts *starts) {
    starts->fresh_optimiser = skips_optimiser(options) && !options_switch(options, "finetune");
    if (starts->model || (starts->saved->identity.start == 0 && !options_switch(options, "use-checkpoint-args")))
        return;
    starts->model = starts->saved->path;
    starts->loaded = starts->saved;
}

/* The model's shape always comes from the checkpoint. The flag adds the rest of what Megatron takes. */
static bool use_checkpoint_args(Arena *arena, Options *options, const Starts *starts, Error *err) {
    static const char *const names[] = {"seq-length", "tokenizer-type", "tokenizer-model", "vocab-size"};
    if (!options_switch(options, "use-checkpoint-args") || !starts->model) return true;
    const Checkpoint *own = starts_resumed(starts);
    const MegatronCheckpoint *theirs = NULL;
    const char *path;
    if (!latest_checkpoint(arena, starts->model, &path, err)) return false;
    if (is_megatrons(arena, path ? path : starts->model)) {
        theirs = megatron_open(arena, path ? path : starts->model, err);
        if (!theirs) return false;
    }
    const size_t count = options_switch(options, "no-use-tokenizer-model-from-checkpoint-args") ? 1 : COUNT(names);
    for (size_t i = 0; i < count && (theirs || own); i++) {
        if (options_given(options, names[i])) continue;
        const bool ok = theirs ? option_from_args(arena, options, names[i], theirs->args, err)
                               : options_set_json(options, names[i], json_get(own->identity.data_options, names[i]),
                                                  SOURCE_MODEL, err);
        if (!ok) return error_context(err, "--use-checkpoint-args");
    }
    return true;
}

bool find_starts(Arena *arena, Options *options, Starts *starts, Error *err) {
    const char *save = options_text(options, "save"), *load = options_text(options, "load"), *path = NULL;
    *starts = (Starts){.model = options_text(options, "model")};
    if (!load && options_has(options, "ckpt-step")) return user_error(err, "--ckpt-step needs --load.");
    Mesh *hosts = mesh_of_hosts(arena);
    Group *all = mesh_group(hosts, AXES_ALL);
    if (save && !on_first_rank(hosts, run_directory_lock(arena, save, err), err)) return false;
    const bool in_save = save && load && strcmp(path_real(arena, save), path_real(arena, load)) == 0;
    if (save && !find_saved(arena, all, save, in_save, starts, err)) return false;
    if (in_save && options_has(options, "ckpt-step")) {
        starts->saved = NULL; /* going back is what the flag is for */
    }
    if (in_save && starts->saved) {
        start_in_place(options, starts);
        return use_checkpoint_args(arena, options, starts, err);
    }
    const bool goes_on = !starts->saved && !options_switch(options, "finetune");
    if (load && !find_load_path(arena, all, options, goes_on, &path, err)) return false;
    const bool found =
        path ? start_from_load(arena, options, path, starts, err) : start_without_load(options, in_save, starts, err);
    return found && use_checkpoint_args(arena, options, starts, err);
}
