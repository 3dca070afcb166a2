#include <string.h>

#include "base/log.h"
#include "cli/commands.h"
#include "report/page.h"
#include "report/run_files.h"
#include "train/metrics.h"

/* A metrics.jsonl goes by its directory's name. */
static const char *short_name(Arena *arena, const char *path) {
    const char *whole = path_real(arena, path);
    if (text_ends_with(whole, "/" METRICS_FILE)) whole = path_parent(arena, whole);
    const char *slash = strrchr(whole, '/');
    return slash && slash[1] ? slash + 1 : whole;
}

/* The paths as they were given, if their last parts do not tell them apart. */
static StringList default_labels(Arena *arena, StringList paths) {
    StringList labels = {0};
    for (int64_t i = 0; i < paths.count; i++) {
        const char *name = short_name(arena, paths.items[i]);
        if (string_list_has(labels, name)) return paths;
        LIST_PUSH(arena, labels, name);
    }
    return labels;
}

static bool check_flags(const Options *options, Error *err) {
    const StringList paths = options_list(options, "runs"), labels = options_list(options, "labels");
    const char *output = options_text(options, "output");
    if (paths.count == 0 || !output)
        return user_error(err, "report needs runs and --output.\nWrite: braid report DIR... --output FILE.html");
    if (path_is_directory(output) || text_ends_with(output, ".jsonl") || text_ends_with(output, ".json"))
        return user_error(err, "--output %s is a directory or a run's file.\nName the page, as in report.html.",
                          output);
    return labels.count == 0 || labels.count == paths.count ||
           user_error(err, "there are %lld runs, but --labels has %lld names.\nGive one for each, after the runs.",
                      (long long)paths.count, (long long)labels.count);
}

bool command_report(Arena *arena, Options *options, Error *err) {
    if (!check_flags(options, err)) return false;
    const StringList paths = options_list(options, "runs");
    const StringList labels =
        options_has(options, "labels") ? options_list(options, "labels") : default_labels(arena, paths);
    Json *runs = json_owned(arena, json_object_new_array());
    for (int64_t i = 0; i < paths.count; i++) {
        Json *run = json_object_new_object();
        json_object_array_add(runs, run);
        json_set_text(run, "name", labels.items[i]);
        if (!run_files_read(paths.items[i], run, err)) return false;
    }
    const char *output = options_text(options, "output");
    if (!page_write(arena, output, options_text(options, "title"), runs, err)) return false;
    log_info("Wrote %s.", output);
    return true;
}
