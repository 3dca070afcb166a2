#include "check/check.h"

#include <signal.h>

#include "base/interrupt.h"
#include "cli/commands.h"
#include "cli/output.h"
#include "comm/world.h"
#include "options/table.h"

static const struct {
    const char *name;
    Stage run;
} stages[] = {
    {"scores", check_scores}, {"gradients", check_gradients}, {"training", check_training}, {"export", check_export}};

static volatile sig_atomic_t signalled;

static void note_signal(int number) {
    signalled = number;
}

static bool was_signalled(void *context) {
    return signalled != 0;
}

/* The first signal lets a stage remove its files; a second ends the process at once. */
static void stop_on_signals(void) {
    const struct sigaction action = {.sa_handler = note_signal, .sa_flags = SA_RESTART | SA_RESETHAND};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    interrupt_set_poll(was_signalled, NULL);
}

static void warn_of_layout(Arena *arena, const Options *options) {
    const OptionTable table = option_table(arena);
    StringList names = {0};
    for (const Option *option = table.items; option < table.items + table.count; option++) {
        const bool is_size = option->type == OPTION_INT && text_ends_with(option->name, "-parallel-size");
        if (is_size && options_int(options, option->name) > 1) LIST_PUSH(arena, names, option->name);
    }
    if (names.count > 0)
        log_warning("the checks run in one process, so --%s is not checked.", words_joined(arena, names, " and --"));
}

static void print_report(const char *stage, const Report *report) {
    printf("\n%s: %s\n  weights: %s; tokens: %s\n", stage, report->model, report->weights, report->tokens);
    for (int64_t i = 0; i < report->findings.count; i++) {
        const Finding *f = &report->findings.items[i];
        printf("  %-4s  %-31s  %-40s  %8.2g  %8.2g\n", finding_passes(f) ? "ok" : "FAIL", f->claim, f->measure,
               f->error, f->limit);
        if (!finding_passes(f) && f->where) printf("        at %s\n", f->where);
    }
    fflush(stdout);
}

static Json *report_json(const char *stage, const Report *report, double seconds) {
    Json *json = json_object_new_object(), *checks = json_object_new_array();
    json_set_text(json, "stage", stage);
    json_set_text(json, "model", report->model);
    json_set_text(json, "weights", report->weights);
    json_set_text(json, "tokens", report->tokens);
    json_object_object_add(json, "seconds", json_new_float((float)seconds));
    for (int64_t i = 0; i < report->findings.count; i++) {
        const Finding *f = &report->findings.items[i];
        Json *check = json_object_new_object();
        json_set_text(check, "check", f->claim);
        json_set_text(check, "measure", f->measure);
        json_object_object_add(check, "error", json_new_float((float)f->error));
        json_object_object_add(check, "limit", json_new_float((float)f->limit));
        json_set_bool(check, "passed", finding_passes(f));
        json_set_text(check, "where", f->where);
        json_object_array_add(checks, check);
    }
    json_object_object_add(json, "checks", checks);
    return json;
}

/* A stage that cannot finish is a failure too, and the others still run. */
static Report run_stage(Arena *arena, Subjects *subjects, Stage stage, Error *err) {
    Report report = {arena, "not chosen", "not chosen", "not chosen"};
    Arena *scratch = arena_new();
    log_set_sink(NULL, NULL); /* the runs inside are not the user's */
    if (!stage(scratch, subjects, &report, err)) {
        if (!report.weights) report.weights = "not read";
        report_add(&report, (Finding){"the stage finishes", "errors", 1, 0, err->message});
    }
    arena_free(scratch);
    log_set_sink(print_log_line, NULL);
    return report;
}

bool command_check(Arena *arena, Options *options, Error *err) {
    if (world()->ranks > 1) {
        return user_error(err,
                          "check runs in one process and does not check a layout, but was started on %d ranks.\n"
                          "Run it without the launcher; a model too large for one device is checked in slices.",
                          world()->ranks);
    }
    Subjects *subjects = subjects_open(arena, options, err);
    if (!subjects) return false;
    warn_of_layout(arena, options);
    stop_on_signals();
    const bool as_json = options_switch(options, "json");
    const char *pattern = subjects->model->config->whole_pattern, *precision = dtype_name(subjects->precision);
    if (!as_json) {
        printf("%s, %s parameters, in %s on %s\n%81s  %8s  %8s", pattern,
               human_count(subjects->list.items[0].parameters).text, precision, subjects->device_description, "",
               "error", "limit");
        fflush(stdout);
    }
    Json *reports = json_owned(arena, json_object_new_array());
    int64_t checks = 0, failures = 0;
    for (size_t i = 0; i < COUNT(stages); i++) {
        const double started = seconds_now();
        const Report report = run_stage(arena, subjects, stages[i].run, err);
        if (interrupted(err)) return false;
        json_object_array_add(reports, report_json(stages[i].name, &report, seconds_now() - started));
        if (!as_json) print_report(stages[i].name, &report);
        checks += report.findings.count;
        for (int64_t f = 0; f < report.findings.count; f++) failures += !finding_passes(&report.findings.items[f]);
    }
    if (as_json) {
        Json *json = json_object_new_object();
        json_set_bool(json, "passed", failures == 0);
        json_set_text(json, "pattern", pattern);
        json_set_text(json, "device", subjects->device_description);
        json_set_text(json, "precision", precision);
        json_object_object_add(json, "stages", json_object_get(reports));
        print_json(json);
    } else if (failures == 0) {
        printf("\nAll %lld checks passed.\n", (long long)checks);
    }
    return failures == 0 || system_error(err, "%lld of %lld checks failed.", (long long)failures, (long long)checks);
}
