/* The calls that need no braid_model. */
#include "train/run.h"

#include "api/api.h"
#include "base/environment.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "comm/world.h"

bool api_result(bool ok, const Error *err, braid_error *error) {
    if (ok || !error) return ok;
    error->status = (int)err->kind;
    snprintf(error->message, sizeof error->message, "%s", err->message);
    return false;
}

static void log_failure(const Error *err) {
    log_warning("%s", err->message);
}

bool api_start(Options *options, Command command, const char *const *flags, int count, Error *err) {
    if (!world_start(log_failure, err) || !options_parse(options, command, count, flags, err)) return false;
    if (world()->ranks > 1 && !environment_text("OMP_NUM_THREADS"))
        options_derive_int(options, "threads", world_threads());
    return true;
}

braid_place braid_rank(void) {
    return (braid_place){world()->rank, world()->ranks};
}

const char *braid_version(void) {
    return BRAID_VERSION;
}

static void (*caller_log)(bool is_warning, const char *line, void *context);

static void forward_line(LogLevel level, const char *line, void *context) {
    caller_log(level == LOG_WARNING, line, context);
}

void braid_set_log(void (*log)(bool is_warning, const char *line, void *context), void *context) {
    caller_log = log;
    log_set_sink(log ? forward_line : NULL, context);
}

void braid_set_interrupt(bool (*asked)(void *context), void *context) {
    interrupt_set_poll(asked, context);
}

typedef struct CallerObserver {
    bool (*call)(const char *metrics, void *context);
    void *context;
} CallerObserver;

static bool forward_step(Json *metrics, void *context) {
    const CallerObserver *observer = context;
    return !observer->call || observer->call(json_line(metrics), observer->context);
}

bool braid_train(const char *const *flags, int count, bool (*observer)(const char *metrics, void *context),
                 void *context, braid_error *error) {
    Error err;
    Arena *arena = arena_new();
    Options *options = options_new(arena);
    Run *run = api_start(options, COMMAND_TRAIN, flags, count, &err) ? run_open(arena, options, &err) : NULL;
    const bool ok = run && run_train(run, forward_step, &(CallerObserver){observer, context}, &err);
    arena_free(arena);
    return api_result(ok, &err, error);
}
