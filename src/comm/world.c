#include "comm/world.h"

#include <dlfcn.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "comm/transport.h"
#include "comm/watchdog.h"

static World self = {.ranks = 1, .ranks_in_node = 1};
static const MpiPlugin *plugin;
static FailureReport report_failure;

const World *world(void) {
    return &self;
}

const MpiPlugin *mpi_plugin(void) {
    return plugin;
}

static long number_in(const char *variable) {
    const char *text = getenv(variable);
    return text ? strtol(text, NULL, 10) : 0;
}

/* How many processes a launcher says that it started; 0 if there is none, and -1 if it does not say. */
static long launched_ranks(void) {
    static const char *const sizes[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        if (number_in(sizes[i]) > 0) return number_in(sizes[i]);
    }
    return getenv("PMIX_RANK") ? -1 : 0;
}

/* It lies beside the file that holds this code, or for an installed command, in ../lib. */
static bool load_plugin(Arena *arena, Error *err) {
    static const char *const places[] = {"libbraid_mpi.so", "../lib/libbraid_mpi.so", "../lib64/libbraid_mpi.so"};
    Dl_info own;
    const bool in_library = dladdr(&self, &own) && strstr(own.dli_fname, ".so");
    const char *directory = path_parent(arena, path_real(arena, in_library ? own.dli_fname : "/proc/self/exe"));
    for (size_t i = 0; i < COUNT(places); i++) {
        const char *path = path_join(arena, directory, places[i]);
        if (!path_exists(path)) continue;
        void *handle = dlopen(path, RTLD_NOW | RTLD_GLOBAL); /* MPI's own plug-ins look for its symbols */
        plugin = handle ? dlsym(handle, MPI_PLUGIN_SYMBOL) : NULL;
        return plugin || system_error(err, "%s.\nSeveral processes need the MPI that braid was built with.", dlerror());
    }
    return user_error(err,
                      "several processes were started, but this braid was built without MPI: %s has no %s.\n"
                      "Install Open MPI (libopenmpi-dev) and build again.",
                      directory, places[0]);
}

static bool refuse_torchrun(Error *err) {
    return user_error(
        err,
        "torchrun started %ld processes, but braid connects its processes through MPI.\n"
        "In place of torchrun and its flags, write: mpirun -np %ld braid ...  (under Slurm: srun --mpi=pmix braid ...)",
        number_in("WORLD_SIZE"), number_in("WORLD_SIZE"));
}

static void world_finish(void) {
    if (!plugin) return;
    watch_begin();
    plugin->finish();
    watch_end();
    plugin = NULL;
}

bool world_start(FailureReport report, Error *err) {
    report_failure = report;
    if (plugin) return true;
    if (getenv("TORCHELASTIC_RUN_ID") && number_in("WORLD_SIZE") > 1) return refuse_torchrun(err);
    const long expected = launched_ranks();
    if (expected == 0 || expected == 1) return true;

    Arena *arena = arena_new();
    const bool loaded = load_plugin(arena, err);
    arena_free(arena);
    if (!loaded) return false;
    /* Megatron's scripts set this to 1, which would put exchanges and kernels into one queue of the hardware. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    const MpiPlace place = plugin->start();
    atexit(world_finish);
    if (expected > 0 && place.ranks != expected) {
        world_finish();
        return user_error(err,
                          "the launcher started %ld processes, but MPI connected %d.\n"
                          "Use the mpirun of the MPI that braid was built with, or srun --mpi=pmix.",
                          expected, place.ranks);
    }
    self = (World){place.rank, place.ranks, place.rank_in_node, place.ranks_in_node};
    return true;
}

void world_fail(const Error *err) {
    static const double agreement_seconds = 5;
    if (plugin && !plugin->all_fail(agreement_seconds)) world_abort(err);
    if (self.rank == 0) report_failure(err);
}

void world_abort(const Error *err) {
    Error own = *err;
    error_prefix(&own, "rank %d", self.rank);
    report_failure(&own);
    alarm(10); /* in case MPI itself is what hangs: the launcher then ends the rest */
    if (plugin) plugin->abort((int)err->kind);
    _exit((int)err->kind);
}

int world_threads(void) {
    cpu_set_t allowed;
    const long online = sysconf(_SC_NPROCESSORS_ONLN);
    const long own = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : online;
    return (int)max_i64(1, min_i64(own, online / self.ranks_in_node));
}
