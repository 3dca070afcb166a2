#include "train/metrics.h"

#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* The length of the leading whole lines that are steps up to `iteration`. */
static size_t kept_length(Bytes text, int64_t iteration, double *seconds) {
    size_t kept = 0;
    for (const char *end; (end = memchr(text.data + kept, '\n', text.size - kept));) {
        Error cut_short;
        Json *line = json_parse(text.data + kept, (size_t)(end - text.data) - kept, NULL, &cut_short);
        int64_t step = 0;
        const bool earlier = json_as_int(json_get(line, "iteration"), &step) && step <= iteration;
        if (earlier) json_as_number(json_get(line, "elapsed_seconds"), seconds);
        json_object_put(line);
        if (!earlier) break;
        kept = (size_t)(end - text.data) + 1;
    }
    return kept;
}

/* /dev/stdout may lead to a job's log, whose lines are not the run's to drop. */
static bool is_standard_stream(const char *path) {
    struct stat named, own;
    if (stat(path, &named) != 0) return false;
    for (int descriptor = STDOUT_FILENO; descriptor <= STDERR_FILENO; descriptor++) {
        if (fstat(descriptor, &own) == 0 && own.st_dev == named.st_dev && own.st_ino == named.st_ino) return true;
    }
    return false;
}

static bool drop_later_steps(MetricsFile *file, int64_t iteration, Error *err) {
    if (is_standard_stream(file->path)) return true;
    Arena *arena = arena_new();
    Bytes text;
    Error unmapped; /* a new file or a pipe has no lines to drop */
    bool ok = true;
    if (file_map(arena, file->path, &text, &unmapped)) {
        const size_t kept = kept_length(text, iteration, &file->earlier_seconds);
        ok = truncate(file->path, (off_t)kept) == 0 || errno_error(err, "write", file->path);
    }
    arena_free(arena);
    return ok;
}

MetricsFile *metrics_open(Arena *arena, const char *path, int64_t iteration, Error *err) {
    MetricsFile *file = ARENA_NEW(arena, MetricsFile);
    file->path = path;
    if (!directory_create(path_parent(arena, path), err) || !drop_later_steps(file, iteration, err)) return NULL;
    file->stream = file_owned(arena, fopen(path, "ae"));
    if (!file->stream) {
        error_set_errno(err, "write", path);
        return NULL;
    }
    return file;
}

bool metrics_append(MetricsFile *file, Json *line, Error *err) {
    fprintf(file->stream, "%s\n", json_line(line));
    return fflush(file->stream) == 0 || errno_error(err, "write", file->path);
}

bool metrics_sync(MetricsFile *file, Error *err) {
    return stream_sync(file->stream, file->path, err);
}

void add_mtp_losses(Json *line, const Loss *losses, int depths) {
    if (depths == 0) return;
    Json *means = json_object_new_array();
    for (int depth = 1; depth <= depths; depth++)
        json_object_array_add(means, json_new_double(loss_mean(losses[depth])));
    json_object_object_add(line, "mtp_loss", means);
}
