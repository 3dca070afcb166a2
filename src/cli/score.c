#include "train/score.h"

#include <math.h>

#include "cli/commands.h"
#include "cli/output.h"
#include "model/export.h"
#include "train/metrics.h"

static void print_document(const ScoredRecord *record, void *context) {
    const Model *model = context;
    Json *line = json_object_new_object();
    json_object_object_add(line, "logprobs", json_of_floats(record->logprobs, record->tokens - 1));
    if (record->routes) {
        json_object_object_add(line, "routed_experts",
                               routes_to_json(record->routes, model->config->routes, record->tokens));
    }
    print_json(line);
}

bool command_score(Arena *arena, Options *options, Error *err) {
    const char *grads = options_text(options, "grads");
    if (grads && !path_is_directory(path_parent(arena, grads))) {
        return user_error(err, "--grads: the directory %s does not exist.", path_parent(arena, grads));
    }
    Model *model = model_load(arena, options, grads ? NEED_GRADIENTS : NEED_WEIGHTS, err);
    if (!model || !model_resolve_seq_length(model, options, err)) return false;
    RecordReader *reader = records_open(arena, options, model_vocabulary(model), false, err);
    ScoreSummary summary;
    if (!reader || !score_records(model, options, reader, grads != NULL, print_document, model, &summary, err))
        return false;
    if (grads && !model_save_gradients(model, grads, err)) return false;

    Json *line = json_object_new_object();
    json_set_number(line, "loss", loss_mean(summary.losses[0]));
    json_set_number(line, "perplexity", exp(loss_mean(summary.losses[0])));
    json_set_int(line, "tokens", summary.losses[0].tokens);
    add_mtp_losses(line, summary.losses, model->config->mtp.depths);
    if (grads) json_set_number(line, "grad_norm", summary.grad_norm);
    print_json(line);
    return true;
}
