#include "base/worker.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

typedef struct Entry {
    struct Entry *next;
    Chore chore;
    char data[];
} Entry;

struct Worker {
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    Entry *first, *last; /* the first stays in the queue while it runs */
    size_t bytes, most_bytes;
    bool ending;
};

static size_t entry_bytes(const Chore *chore) {
    return sizeof(Entry) + chore->data.size;
}

static void *work(void *context) {
    Worker *worker = context;
    pthread_mutex_lock(&worker->lock);
    while (worker->first || !worker->ending) {
        Entry *entry = worker->first;
        if (!entry) {
            pthread_cond_wait(&worker->changed, &worker->lock);
            continue;
        }
        pthread_mutex_unlock(&worker->lock);
        entry->chore.run(&entry->chore);
        pthread_mutex_lock(&worker->lock);
        worker->first = entry->next;
        worker->bytes -= entry_bytes(&entry->chore);
        free(entry);
        pthread_cond_broadcast(&worker->changed);
    }
    pthread_mutex_unlock(&worker->lock);
    return NULL;
}

static void end_worker(void *resource) {
    Worker *worker = resource;
    pthread_mutex_lock(&worker->lock);
    worker->ending = true;
    pthread_cond_broadcast(&worker->changed);
    pthread_mutex_unlock(&worker->lock);
    pthread_join(worker->thread, NULL);
}

Worker *worker_new(Arena *arena, size_t most_bytes, Error *err) {
    Worker *worker = ARENA_NEW(arena, Worker);
    *worker =
        (Worker){.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER, .most_bytes = most_bytes};
    /* Signals are for the caller's threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int failure = pthread_create(&worker->thread, NULL, work, worker);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failure != 0) {
        error_set(err, ERROR_SYSTEM, "cannot start a thread: %s.", strerror(failure));
        return NULL;
    }
    arena_defer(arena, end_worker, worker);
    return worker;
}

/* Only the queueing thread takes room, so what it finds stays free. */
static void await_room(Worker *worker, size_t bytes) {
    pthread_mutex_lock(&worker->lock);
    while (worker->first && worker->bytes + bytes > worker->most_bytes)
        pthread_cond_wait(&worker->changed, &worker->lock);
    pthread_mutex_unlock(&worker->lock);
}

void worker_queue(Worker *worker, Chore chore) {
    await_room(worker, entry_bytes(&chore));
    Entry *entry = malloc(entry_bytes(&chore));
    if (!entry) { /* the same work needs no memory here */
        worker_wait(worker);
        chore.run(&chore);
        return;
    }
    *entry = (Entry){.chore = chore};
    if (chore.data.size > 0) entry->chore.data.data = memcpy(entry->data, chore.data.data, chore.data.size);
    pthread_mutex_lock(&worker->lock);
    *(worker->first ? &worker->last->next : &worker->first) = entry;
    worker->last = entry;
    worker->bytes += entry_bytes(&chore);
    pthread_cond_broadcast(&worker->changed);
    pthread_mutex_unlock(&worker->lock);
}

bool worker_is_idle(Worker *worker) {
    pthread_mutex_lock(&worker->lock);
    const bool idle = !worker->first;
    pthread_mutex_unlock(&worker->lock);
    return idle;
}

void worker_wait(Worker *worker) {
    await_room(worker, worker->most_bytes + 1);
}
