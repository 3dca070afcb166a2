#include "cli/commands.h"
#include "cli/progress.h"

bool command_train(Arena *arena, Options *options, Error *err) {
    Run *run = run_open(arena, options, err);
    if (!run) return false;
    Progress progress = progress_start(run);
    return run_train(run, progress_show, &progress, err);
}
