#include "train/non_finite.h"

#include <math.h>

#include "base/log.h"
#include "train/culprit.h"

enum { LISTED_BYTES = 1000 };

bool losses_are_finite(const Totals *totals) {
    for (int depth = 0; depth < MAX_PREDICTIONS; depth++) {
        if (!isfinite(totals->losses[depth].sum)) return false;
    }
    return true;
}

bool non_finite_is_skipped(const Run *run) {
    return run->model->params->precision == DTYPE_F16 ||
           options_switch(run->options, "no-check-for-nan-in-loss-and-grad");
}

/* That is how an fp16 run finds its loss scale. */
static bool is_ordinary_overflow(const Optimiser *optimiser, const StepOutcome *outcome) {
    return losses_are_finite(&outcome->totals) && optimiser->scale_adapts && outcome->loss_scale > optimiser->min_scale;
}

/* As many as a message can hold. All of a longer list go to a file of the run's. */
static const char *list_documents(Arena *arena, const Run *run, StringList places) {
    StringList listed = {places.items};
    for (size_t bytes = 0; listed.count < places.count; listed.count++) {
        bytes += strlen(places.items[listed.count]) + strlen("; ");
        if (bytes > LISTED_BYTES) break;
    }
    const char *text = words_joined(arena, listed, "; "), *save = options_text(run->options, "save");
    if (listed.count == places.count) return text;
    text = arena_printf(arena, "%s; and %lld more", text, (long long)(places.count - listed.count));
    if (!save || run->model->mesh->rank > 0) return text;

    const char *name = arena_printf(arena, "non_finite_step_%07lld.txt", (long long)run->position.iteration);
    Error unwritten;
    Output *file = output_open(arena, path_join(arena, save, name), &unwritten);
    for (int64_t i = 0; file && i < places.count; i++) fprintf(file->stream, "%s\n", places.items[i]);
    return file && output_commit(file, &unwritten) ? arena_printf(arena, "%s, all listed in %s", text, file->path)
                                                   : text;
}

static bool report(Arena *arena, Run *run, const StepOutcome *outcome, Json *line, Error *err) {
    const bool bad_loss = !losses_are_finite(&outcome->totals);
    const StepBatch *batch = &outcome->batch;
    StringList places = {0};
    Culprit culprit;
    if (!batch->name_documents(batch->context, arena, &places, err) ||
        !culprit_find(run->model, &(Repetition){batch->repeat, batch->context, bad_loss, true}, &culprit, err) ||
        !optimiser_clear_gradients(run->optimiser, err)) {
        return false;
    }
    const char *origin = culprit.name[0]
                             ? arena_printf(arena, "The first such value came from %s.", culprit.description)
                             : "Done again, the step was finite, which points to the hardware.";
    const char *facts = arena_printf(arena, "step %lld has a %s that is not finite. %s",
                                     (long long)run->position.iteration, bad_loss ? "loss" : "gradient", origin);
    const char *documents = list_documents(arena, run, places);
    json_set_text(line, "non_finite", culprit.name);

    const bool skips = non_finite_is_skipped(run);
    if (skips && ++run->non_finite_steps <= options_int(run->options, "max-non-finite-steps")) {
        log_warning("%s The step is skipped. Its documents: %s.", facts, documents);
        return true;
    }
    Error unsaved;
    if (!saver_finish(run->saver, &unsaved)) log_warning("%s", unsaved.message);
    const char *mend = skips
                           ? "That is more such steps in a row than --max-non-finite-steps, so the run stops."
                           : "Such steps are not skipped, so the run stops. --no-check-for-nan-in-loss-and-grad skips "
                             "them; a lower --lr or a longer warm-up may prevent them.";
    return system_error(err, "%s\nIts documents: %s.\n%s", facts, documents, mend);
}

bool non_finite_report(Run *run, const StepOutcome *outcome, Json *line, Error *err) {
    if (isfinite(outcome->norm) && losses_are_finite(&outcome->totals)) {
        run->non_finite_steps = 0;
        return true;
    }
    if (is_ordinary_overflow(run->optimiser, outcome)) return true;
    Arena *arena = arena_new();
    const bool ok = report(arena, run, outcome, line, err);
    arena_free(arena);
    return ok;
}
