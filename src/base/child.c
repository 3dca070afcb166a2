#include "base/child.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { BLOCK_BYTES = 1 << 16, LONGEST_LINE = 1 << 30, CHECK_MILLISECONDS = 200 };
static const double seconds_to_finish = 1;

/* Bytes on their way, of which [start, end) remain. */
typedef struct Queue {
    char *data;
    size_t start, end, capacity;
} Queue;

struct Child {
    const char *name;
    pid_t id;          /* also that of its process group */
    int input, output; /* our ends of its pipes; -1 once closed */
    Queue sending, received;
};

static char *queue_reserve(Queue *queue, size_t size) {
    if (queue->start > 0 && queue->end + size > queue->capacity) {
        memmove(queue->data, queue->data + queue->start, queue->end - queue->start);
        queue->end -= queue->start;
        queue->start = 0;
    }
    if (queue->end + size > queue->capacity) {
        queue->capacity = 2 * (queue->end + size);
        char *larger = realloc(queue->data, queue->capacity);
        REQUIRE(larger);
        queue->data = larger;
    }
    return queue->data + queue->end;
}

static void close_end(int *descriptor) {
    if (*descriptor >= 0) close(*descriptor);
    *descriptor = -1;
}

/* An ended child is left unreaped, so that its group's id stays ours until the group has been killed. */
static bool ends_within(const Child *child, double seconds, siginfo_t *how) {
    const double deadline = seconds_now() + seconds;
    for (;;) {
        *how = (siginfo_t){0};
        if (waitid(P_PID, (id_t)child->id, how, WEXITED | WNOHANG | WNOWAIT) != 0 || how->si_pid != 0) return true;
        if (seconds_now() >= deadline) return false;
        poll(NULL, 0, 1);
    }
}

static void child_stop(void *resource) {
    Child *child = resource;
    close_end(&child->input);
    close_end(&child->output);
    siginfo_t how;
    if (!ends_within(child, seconds_to_finish, &how) || how.si_pid != 0) kill(-child->id, SIGKILL);
    while (waitpid(child->id, NULL, 0) < 0 && errno == EINTR) continue;
    free(child->sending.data);
    free(child->received.data);
}

static char *const *environment_with(Arena *arena, const char *const *settings) {
    StringList all = {0};
    for (const char *const *setting = settings; setting && *setting; setting++) LIST_PUSH(arena, all, *setting);
    const int64_t own = all.count;
    for (char **inherited = environ; *inherited; inherited++) {
        bool replaced = false;
        for (int64_t i = 0; i < own; i++) {
            replaced |= strncmp(*inherited, all.items[i], strcspn(all.items[i], "=") + 1) == 0;
        }
        if (!replaced) LIST_PUSH(arena, all, *inherited);
    }
    LIST_PUSH(arena, all, NULL);
    return (char *const *)all.items;
}

/* In a group of its own, the child does not hear the Ctrl-C that asks a run to save and stop. Returns an errno. */
static int spawn(Child *child, const char *const *arguments, char *const *environment, int input, int output) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    sigset_t none, broken_pipe;
    sigemptyset(&none);
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &broken_pipe);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
    const int failure =
        posix_spawnp(&child->id, arguments[0], &actions, &attributes, (char *const *)arguments, environment);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return failure;
}

Child *child_start(Arena *arena, const char *name, const char *const *arguments, const char *const *settings,
                   Error *err) {
    Child *child = ARENA_NEW(arena, Child);
    int input[2] = {-1, -1}, output[2] = {-1, -1};
    const bool piped = pipe2(input, O_CLOEXEC) == 0 && pipe2(output, O_CLOEXEC) == 0;
    const int failure = piped ? spawn(child, arguments, environment_with(arena, settings), input[0], output[1]) : errno;
    close_end(&input[0]);
    close_end(&output[1]);
    if (failure != 0) {
        close_end(&input[1]);
        close_end(&output[0]);
        errno = failure;
        error_set_errno(err, "run", arguments[0]);
        return NULL;
    }
    child->name = arena_strdup(arena, name);
    child->input = input[1];
    child->output = output[0];
    fcntl(child->input, F_SETFL, O_NONBLOCK);
    arena_defer(arena, child_stop, child);
    return child;
}

void child_send(Child *child, Bytes line) {
    char *end = mempcpy(queue_reserve(&child->sending, line.size + 1), line.data, line.size);
    *end = '\n';
    child->sending.end += line.size + 1;
}

/* A child that has stopped reading must not end this process by SIGPIPE, whatever its host does with that signal. */
static void write_some(Child *child) {
    sigset_t broken_pipe, before;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);
    Queue *queue = &child->sending;
    const ssize_t size = write(child->input, queue->data + queue->start, queue->end - queue->start);
    if (size >= 0) queue->start += (size_t)size;
    if (size < 0 && errno != EAGAIN && errno != EINTR) close_end(&child->input);
    sigtimedwait(&broken_pipe, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* A last line need not end in "\n". */
static void read_some(Child *child) {
    Queue *queue = &child->received;
    char *room = queue_reserve(queue, BLOCK_BYTES);
    const ssize_t size = read(child->output, room, BLOCK_BYTES);
    if (size > 0) queue->end += (size_t)size;
    if (size > 0 || (size < 0 && errno == EINTR)) return;
    if (queue->end > queue->start) queue->data[queue->end++] = '\n';
    close_end(&child->output);
}

static bool report_end(const Child *child, Error *err) {
    siginfo_t how;
    if (!ends_within(child, seconds_to_finish, &how) || how.si_pid == 0) {
        return user_error(err, "%s closed its output before it had answered.", child->name);
    }
    if (how.si_code == CLD_EXITED) {
        return user_error(err, "%s exited with status %d before it had answered.", child->name, how.si_status);
    }
    return user_error(err, "%s was ended by signal %d (%s) before it had answered.", child->name, how.si_status,
                      strsignal(how.si_status));
}

/* False if neither pipe was ready in time. */
static bool exchange(Child *child, double seconds) {
    struct pollfd ends[] = {{child->output, POLLIN},
                            {child->sending.end > child->sending.start ? child->input : -1, POLLOUT}};
    if (poll(ends, COUNT(ends), (int)ceil(fmin(1000 * fmax(seconds, 0), CHECK_MILLISECONDS))) <= 0) return false;
    if (ends[1].revents) write_some(child);
    if (ends[0].revents) read_some(child);
    return true;
}

bool child_receive(Child *child, double seconds, Bytes *line, Error *err) {
    const double deadline = seconds_now() + seconds;
    Queue *queue = &child->received;
    bool late = false;
    for (size_t searched = 0;;) {
        const size_t unread = queue->end - queue->start;
        char *end = unread > searched ? memchr(queue->data + queue->start + searched, '\n', unread - searched) : NULL;
        if (end) {
            *end = '\0';
            *line = (Bytes){queue->data + queue->start, (size_t)(end - queue->data) - queue->start};
            queue->start += line->size + 1;
            return true;
        }
        searched = unread;
        if (child->output < 0) return report_end(child, err);
        if (unread > LONGEST_LINE) return user_error(err, "%s wrote a line of over 1 GB.", child->name);
        if (late) return user_error(err, "%s gave no answer in %g seconds.", child->name, seconds);

        /* What the child started may hold its output open after it has gone. */
        siginfo_t how;
        const bool ended = ends_within(child, 0, &how);
        if (!exchange(child, deadline - seconds_now()) && ended) return report_end(child, err);
        late = seconds_now() >= deadline;
    }
}
