#include "comm/watchdog.h"

#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

#include "base/log.h"
#include "comm/world.h"

static _Atomic double limit, last_progress;
static atomic_int waits;
static atomic_bool queued;

static void *keep_watch(void *unused) {
    static const struct timespec pause = {.tv_nsec = 250000000};
    while (!((waits > 0 || queued) && seconds_now() - last_progress > limit)) nanosleep(&pause, NULL);
    Error err;
    error_set(&err, ERROR_SYSTEM,
              "another rank has not answered for %s, so the job ends. It has died, stalled or lost its network.\n"
              "The same command resumes from the last checkpoint; --distributed-timeout-minutes allows longer waits.",
              human_seconds(limit).text);
    world_abort(&err);
}

void watchdog_set_limit(double seconds) {
    const bool running = limit > 0;
    limit = seconds;
    if (running) return;
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, keep_watch, NULL) == 0);
    pthread_detach(thread);
}

void watch_begin(void) {
    last_progress = seconds_now();
    waits++;
}

void watch_end(void) {
    last_progress = seconds_now();
    waits--;
}

void watch_queued(void) {
    last_progress = seconds_now();
    queued = true;
}

void watch_drained(void) {
    queued = false;
}
