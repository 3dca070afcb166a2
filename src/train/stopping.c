#include "train/stopping.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

/* mpirun passes SIGUSR1 on and lets the job be. The others it follows with SIGKILL. */
static const int caught[] = {SIGTERM, SIGINT, SIGUSR1};

static pthread_mutex_t catchers_lock = PTHREAD_MUTEX_INITIALIZER;
static int catchers;
static struct sigaction earlier[COUNT(caught)];
static void (*_Atomic notify_client)(void);
static _Atomic double signalled_at; /* 0: not yet */

static void pass_on(const struct sigaction *handler, int number, siginfo_t *information, void *context) {
    static const double echo_seconds = 1; /* `timeout` and some launchers send one signal by two ways */
    if (handler->sa_handler == SIG_IGN) return;
    if (handler->sa_handler == SIG_DFL) {
        if (number != SIGINT || seconds_now() - signalled_at < echo_seconds) return;
        sigaction(number, handler, NULL);
        raise(number);
    } else if (handler->sa_flags & SA_SIGINFO) {
        handler->sa_sigaction(number, information, context);
    } else {
        handler->sa_handler(number);
    }
}

static void note_signal(int number, siginfo_t *information, void *context) {
    const int interrupted_errno = errno;
    if (signalled_at == 0) {
        signalled_at = seconds_now();
        void (*notify)(void) = notify_client;
        if (notify) notify();
    }
    for (size_t i = 0; i < COUNT(caught); i++) {
        if (caught[i] == number) pass_on(&earlier[i], number, information, context);
    }
    errno = interrupted_errno;
}

static void restore_handlers(void *unused) {
    pthread_mutex_lock(&catchers_lock);
    if (--catchers == 0) {
        for (size_t i = 0; i < COUNT(caught); i++) sigaction(caught[i], &earlier[i], NULL);
        signalled_at = 0;
        notify_client = NULL;
    }
    pthread_mutex_unlock(&catchers_lock);
}

void stopping_catch_signals(Arena *arena, void (*notify)(void)) {
    const struct sigaction own = {.sa_sigaction = note_signal, .sa_flags = SA_SIGINFO | SA_RESTART};
    pthread_mutex_lock(&catchers_lock);
    if (notify) notify_client = notify;
    for (size_t i = 0; i < COUNT(caught) && catchers == 0; i++) sigaction(caught[i], &own, &earlier[i]);
    catchers++;
    pthread_mutex_unlock(&catchers_lock);
    arena_defer(arena, restore_handlers, NULL);
}

Stopping stopping_start(Arena *arena, const Options *options) {
    if (options_switch(options, "exit-signal-handler")) stopping_catch_signals(arena, NULL);
    const double minutes = options_number(options, "exit-duration-in-mins");
    return (Stopping){options_int(options, "exit-interval"), minutes > 0 ? seconds_now() + 60 * minutes : 0};
}

bool stopping_is_due(const Stopping *stopping, int64_t iteration) {
    return signalled_at > 0 || (stopping->interval > 0 && iteration % stopping->interval == 0) ||
           (stopping->deadline > 0 && seconds_now() >= stopping->deadline);
}
