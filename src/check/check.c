#include "check/check.h"

#include <math.h>
#include <stdlib.h>

#include "base/environment.h"

void report_add(Report *report, Finding finding) {
    if (isnan(finding.error)) finding.error = INFINITY;
    if (finding.where) finding.where = arena_strdup(report->arena, finding.where);
    LIST_PUSH(report->arena, report->findings, finding);
}

static void remove_folder(void *path) {
    Error ignored;
    (void)path_remove(path, &ignored);
}

const char *check_folder(Arena *arena, Error *err) {
    const char *parent = environment_text("TMPDIR");
    if (!parent) parent = "/tmp";
    char *path = path_join(arena, parent, "braid-check-XXXXXX");
    if (!mkdtemp(path)) {
        error_set_errno(err, "make a temporary folder in", parent);
        return NULL;
    }
    arena_defer(arena, remove_folder, path);
    return path;
}
