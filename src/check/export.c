/* An export, read back. A run exports its master weights at any precision, so this is done in fp32. */
#include "model/export.h"

#include "check/probe.h"
#include "check/weights.h"
#include "graph/adapters.h"

static const char claim[] = "export and reload lose nothing";

enum { STAGE_SECONDS = 10 };

static Cost cost_of(const Subjects *subjects, const Subject *subject, int64_t length) {
    const double passes = 3 + NUDGES;
    const double flops = row_flops(subject, length);
    return (Cost){passes * flops / subjects->fp32_flops_per_second + subject->parameters * 4e-8,
                  12 * subject->parameters, 4 * subject->parameters};
}

static void note_loss(Finding *finding, const char *name) {
    if (finding->error++ == 0) finding->where = name;
}

/* Whether the reloaded piece is the model's, merged and rounded to `stored`. What the rounding took is then taken from
 * the model too, so that the two must score alike. */
static bool compare_piece(Model *model, const Model *reloaded, Piece piece, DType stored, bool *same, Error *err) {
    Param *param = params_find(model->params, piece.param->name);
    *same &= param && param->count == piece.param->count;
    if (!*same) return true;
    const float shift = (float)((piece.param->spec.init == INIT_ONES) - (param->spec.init == INIT_ONES));
    Arena *arena = arena_new();
    float *own = ARENA_ARRAY(arena, float, piece.count), *found = ARENA_ARRAY(arena, float, piece.count);
    bool ok = param_read(model->params, param, ARRAY_MASTER, piece.first, piece.count, own, err) &&
              param_read(reloaded->params, piece.param, ARRAY_MASTER, piece.first, piece.count, found, err);
    float *merged = arena_copy(arena, own, (size_t)piece.count * sizeof *own);
    ok = ok && adapters_merge(model->params, param, piece.first, piece.count, merged, err);
    for (int64_t i = 0; i < piece.count && ok; i++) {
        const float exact = merged[i] + shift, rounded = round_to_dtype(exact, stored);
        *same &= found[i] == rounded;
        own[i] += rounded - exact;
    }
    if (ok && stored != DTYPE_F32) param_write(model->params, param, ARRAY_MASTER, piece.first, piece.count, own);
    arena_free(arena);
    return ok;
}

static bool check_weights(Arena *arena, Model *model, const Model *reloaded, Report *report, Error *err) {
    Finding finding = {claim, "tensors that differ in their stored type"};
    const WeightMap map = model_source_map(arena, reloaded);
    for (const MappedTensor *tensor = map.items; tensor < map.items + map.count; tensor++) {
        if (tensor->is_copy) continue;
        const DType stored = stored_known_dtype(tensor_set_find(&reloaded->source.weights, tensor->stored.name)->type);
        bool same = true;
        for (int64_t p = 0; p < tensor->pieces.count; p++) {
            if (!compare_piece(model, reloaded, tensor->pieces.items[p], stored, &same, err)) return false;
        }
        if (!same) note_loss(&finding, tensor->stored.name);
    }
    for (int64_t i = 0; i < model->params->list.count; i++) {
        const Param *param = model->params->list.items[i];
        if (!param->is_adapter && !params_find(reloaded->params, param->name)) note_loss(&finding, param->name);
    }
    report_add(report, finding);
    return true;
}

/* Each keeps its name, shape and type, and one that braid does not train its bytes. Quantised ones go out as bf16. */
static void check_source_tensors(Arena *arena, const Model *model, const TensorSet *exported, Report *report) {
    Finding finding = {claim, "tensors of the source lost or changed"};
    const WeightMap map = model_source_map(arena, model);
    const TensorSet trained = map_tensors(arena, &map), *source = &model->source.weights;
    for (const StoredTensor *tensor = source->items; tensor < source->items + source->count; tensor++) {
        const StoredTensor *found = tensor_set_find(exported, tensor->name);
        bool kept = found && strcmp(stored_shape_text(arena, found), stored_shape_text(arena, tensor)) == 0;
        if (kept && !tensor->scales) {
            const bool carried = !tensor_set_find(&trained, tensor->name);
            kept = strcmp(found->type, tensor->type) == 0 &&
                   (!carried || memcmp(found->data, tensor->data, stored_bytes(tensor)) == 0);
        }
        if (!kept) note_loss(&finding, tensor->name);
    }
    report_add(report, finding);
}

/* By its files alone, as a later command would. */
static Model *reload(Arena *arena, const Subjects *subjects, const Subject *subject, const char *directory,
                     Error *err) {
    Options *options = subject_options(arena, &(Subject){options_new(arena)}, subjects->device_kind, DTYPE_F32);
    set_flag(options, "model", directory);
    if (options_has(subject->options, "threads"))
        set_count(options, "threads", options_int(subject->options, "threads"));
    Model *model = model_load(arena, options, NEED_WEIGHTS, err);
    if (!model) error_prefix(err, "the export cannot be read back");
    return model;
}

static bool check_same_scores(Arena *arena, Model *model, Model *reloaded, const Row *row, const char *what,
                              Report *report, Error *err) {
    Probe probe = probe_new(arena, model, false, row->length, err);
    Probe other = probe_new(arena, reloaded, false, row->length, err);
    probe.choices = other.choices = &(Choices){arena};
    const Scores expected = probe_run(&probe, row);
    Gaps noise = {0}, gaps = {0};
    if (!expected.logprobs || !probe_noise(&probe, row, expected, &noise)) return false;
    const Scores found = probe_run(&other, row);
    if (!found.logprobs) return false;
    gaps_add_scores(arena, &gaps, expected, found);
    report_gaps(report, what, model, gaps, noise, 0);
    return true;
}

bool check_export(Arena *arena, Subjects *subjects, Report *report, Error *err) {
    const Choice choice = subjects_choose(subjects, cost_of, STAGE_SECONDS);
    const Subject *subject = &choice.subject;
    const char *folder = check_folder(arena, err);
    if (!folder) return false;
    Model *model =
        subject_place(arena, subject_options(arena, subject, subjects->device_kind, DTYPE_F32), NEED_WEIGHTS, err);
    if (!model) return false;
    const Row *row = random_row(arena, model, choice.length, 0);
    report->model = subject->title;
    report->tokens = row_text(report->arena, row);
    /* Under adapters, an export takes the frozen weights from their files. */
    const Stirring stirring = model->lora && model->source.origin_names ? STIR_ADAPTERS : STIR_ALL;
    report->weights = weights_prepare(report->arena, subjects, subject, model, stirring, err);
    if (!report->weights || !model_export_run(model, folder, err)) return false;

    Model *reloaded = reload(arena, subjects, subject, path_join(arena, folder, "hf"), err);
    if (!reloaded || !check_weights(arena, model, reloaded, report, err)) return false;
    if (model->source.origin_names && model->source.weights.count > 0)
        check_source_tensors(arena, model, &reloaded->source.weights, report);
    if (!check_same_scores(arena, model, reloaded, row, claim, report, err)) return false;
    if (!model->lora) return true;
    Model *adapted = reload(arena, subjects, subject, path_join(arena, folder, "adapter"), err);
    return adapted && weights_copy(model, adapted, false, err) &&
           check_same_scores(arena, model, adapted, row, "the adapter reloads as it was", report, err);
}
