#include "report/run_files.h"

#include "options/table.h"
#include "report/columns.h"
#include "report/lines.h"
#include "report/samples.h"
#include "rl/examples.h"
#include "train/facts.h"

/* Runs of earlier releases lack some files. A missing one reads as an empty object. */
static Json *read_if_present(Arena *arena, const char *path, Error *err) {
    return path_exists(path) ? json_read_object(arena, path, err) : json_owned(arena, json_object_new_object());
}

/* As texts, so that no number that JavaScript cannot parse reaches the page. */
static Json *texts_of(Json *object) {
    Json *texts = json_object_new_object();
    json_object_object_foreach(object, key, value) {
        if (value) json_set_text(texts, key, json_object_get_string(value));
    }
    return texts;
}

/* They say nothing about the run, and some hold the keys to other services, which a shared page must not. */
static void drop_ignored_options(Arena *arena, Json *options) {
    const OptionTable table = option_table(arena);
    for (const Option *option = table.items; option < table.items + table.count; option++) {
        if (option->traits & TRAIT_IGNORED) json_object_object_del(options, option->name);
    }
}

static const char *find_metrics(Arena *arena, const char *directory, const Json *options, Error *err) {
    const char *usual = path_join(arena, directory, METRICS_FILE), *named = json_get_string(options, "metrics-file");
    if (named && path_exists(named)) return named;
    if (path_exists(usual)) return usual;
    if (named) {
        error_set(err, ERROR_USER, "%s wrote its metrics to %s, which is not there.\nName that file, or copy it to %s.",
                  directory, named, usual);
    } else {
        error_set(err, ERROR_USER, "%s has no metrics.jsonl.\nName each run's own --save directory, as in %s.",
                  directory, path_join(arena, directory, "*"));
    }
    return NULL;
}

static bool read_directory(Arena *arena, const char *directory, Json *run, Error *err) {
    const char *facts_path = path_join(arena, directory, FACTS_FILE);
    Json *options = read_if_present(arena, path_join(arena, directory, RUN_OPTIONS_FILE), err);
    Json *facts = options ? read_if_present(arena, facts_path, err) : NULL;
    if (!facts) return false;
    if (json_object_object_length(facts) > 0 && !check_format_version(facts, FACTS_VERSION, err))
        return error_context(err, "%s", facts_path);
    const char *metrics = find_metrics(arena, directory, options, err);
    if (!metrics || !columns_read(metrics, run, err)) return false;

    drop_ignored_options(arena, options);
    Json *samples = json_object_new_array();
    json_object_object_add(run, "options", texts_of(options));
    json_object_object_add(run, "facts", texts_of(facts));
    json_object_object_add(run, "samples", samples);
    const char *examples = path_join(arena, directory, EXAMPLES_FILE);
    return !path_exists(examples) || samples_read(arena, examples, samples, err);
}

bool run_files_read(const char *path, Json *run, Error *err) {
    if (!path_is_directory(path)) return columns_read(path, run, err);
    Arena *arena = arena_new();
    const bool ok = read_directory(arena, path, run, err);
    arena_free(arena);
    return ok;
}
