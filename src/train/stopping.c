#include "train/stopping.h"

#include <signal.h>

static volatile sig_atomic_t terminated;

static void note_signal(int number) {
    terminated = number;
}

static void restore_handler(void *earlier) {
    sigaction(SIGTERM, earlier, NULL);
    terminated = 0;
}

Stopping stopping_start(Arena *arena, const Options *options) {
    if (options_switch(options, "exit-signal-handler")) {
        struct sigaction *earlier = ARENA_NEW(arena, struct sigaction);
        sigaction(SIGTERM, &(struct sigaction){.sa_handler = note_signal, .sa_flags = SA_RESTART}, earlier);
        arena_defer(arena, restore_handler, earlier);
    }
    const double minutes = options_number(options, "exit-duration-in-mins");
    return (Stopping){options_int(options, "exit-interval"), minutes > 0 ? seconds_now() + 60 * minutes : 0};
}

bool stopping_is_due(const Stopping *stopping, int64_t iteration) {
    return terminated || (stopping->interval > 0 && iteration % stopping->interval == 0) ||
           (stopping->deadline > 0 && seconds_now() >= stopping->deadline);
}
