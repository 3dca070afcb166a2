#include "cli/commands.h"
#include "cli/progress.h"
#include "rl/trainer.h"

bool command_rl(Arena *arena, Options *options, Error *err) {
    options_derive_int(options, "log-interval", 1);
    Trainer *trainer = trainer_open(arena, options, err);
    if (!trainer) return false;
    Progress progress = progress_start(trainer->run);
    return trainer_run(trainer, progress_show, &progress, err);
}
