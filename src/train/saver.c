#include "train/saver.h"

#include <math.h>

#include "train/checkpoint.h"
#include "train/run_directory.h"

typedef enum Stage { STAGE_IDLE, STAGE_WRITING, STAGE_PUBLISHING } Stage;

struct Saver {
    Mesh *mesh;
    const char *run_directory;
    Retention retention;
    bool in_background;
    Worker *worker;

    /* The checkpoint in hand. */
    Stage stage;
    Arena *arena;
    SharedDirectory *directory;
    int64_t iteration;
    bool published;
    Error failure;
};

static void forget_checkpoint(void *resource) {
    Saver *saver = resource;
    worker_wait(saver->worker);
    arena_free(saver->arena);
    saver->arena = NULL;
    saver->stage = STAGE_IDLE;
}

/* A CPU trains in the host's memory, so there a large buffer would take a run far beyond its plan. */
static double buffer_gigabytes(ParamStore *params, const Options *options) {
    static const double most = 1e9, beside_a_gpu = 4, share_on_a_cpu = 0.02, least_on_a_cpu = 0.004;
    if (options_has(options, "save-buffer-gb")) return fmin(options_number(options, "save-buffer-gb"), most);
    if (!params->device->is_host) return beside_a_gpu;
    return fmax(least_on_a_cpu, share_on_a_cpu * (double)params_bytes(params, NEED_OPTIMISER) / 1e9);
}

Saver *saver_new(Arena *arena, ParamStore *params, const Options *options, Error *err) {
    Mesh *mesh = params->mesh;
    const double gigabytes = buffer_gigabytes(params, options);
    Saver *saver = ARENA_NEW(arena, Saver);
    *saver = (Saver){mesh, options_text(options, "save"), retention_from_options(options), gigabytes > 0,
                     worker_new(arena, (size_t)(1e9 * gigabytes), err)};
    if (!host_agree(mesh_group(mesh, AXES_ALL), saver->worker != NULL, err)) return NULL;
    arena_defer(arena, forget_checkpoint, saver);
    return saver;
}

static bool abandon(Saver *saver, Error *err) {
    forget_checkpoint(saver);
    const Error cause = *err;
    const char *mend = "\nThe earlier checkpoints are unharmed, and the same command goes on from the newest.";
    error_set(err, cause.kind, "the checkpoint of step %lld failed: %s%s", (long long)saver->iteration, cause.message,
              strchr(cause.message, '\n') ? "" : mend);
    return false;
}

static void publish(const Chore *chore) {
    Saver *saver = chore->context;
    saver->published = shared_directory_seal(saver->directory, &saver->failure) &&
                       run_directory_advance(saver->run_directory, saver->iteration, saver->retention, &saver->failure);
}

static void start_publishing(Saver *saver) {
    saver->stage = STAGE_PUBLISHING;
    if (saver->mesh->rank == 0) worker_queue(saver->worker, (Chore){publish, saver});
}

static bool advance(Saver *saver, bool waits, Error *err) {
    while (saver && saver->stage != STAGE_IDLE) {
        if (waits) worker_wait(saver->worker);
        double busy = !worker_is_idle(saver->worker);
        host_max(mesh_group(saver->mesh, AXES_ALL), &busy, 1);
        if (busy > 0) return true;
        if (saver->stage == STAGE_WRITING) {
            if (!shared_directory_join(saver->directory, err)) return abandon(saver, err);
            start_publishing(saver);
        } else if (on_first_rank(saver->mesh, saver->published, &saver->failure)) {
            forget_checkpoint(saver);
        } else {
            *err = saver->failure;
            return abandon(saver, err);
        }
    }
    return true;
}

bool saver_poll(Saver *saver, Error *err) {
    return advance(saver, false, err);
}

bool saver_finish(Saver *saver, Error *err) {
    return advance(saver, true, err);
}

static bool check_replaceable(Arena *arena, const char *path, Error *err) {
    return !path_exists(path) || checkpoint_is_braids(arena, path) ||
           user_error(err, "%s exists, and braid did not write it.\nMove it, or choose another --save.", path);
}

bool saver_start(Saver *saver, int64_t iteration, DirectoryFill fill, void *context, Error *err) {
    if (!saver_finish(saver, err)) return false;
    saver->arena = arena_new();
    saver->iteration = iteration;
    const char *path = checkpoint_path(saver->arena, saver->run_directory, iteration);
    if (!on_first_rank(saver->mesh, check_replaceable(saver->arena, path, err), err)) return abandon(saver, err);
    saver->directory = shared_directory_start(saver->arena, saver->mesh, path, saver->worker, fill, context, err);
    if (!saver->directory) return abandon(saver, err);
    saver->stage = STAGE_WRITING;
    if (saver->mesh->layout.ranks == 1) start_publishing(saver); /* with nobody to wait for */
    return saver->in_background || saver_finish(saver, err);
}
