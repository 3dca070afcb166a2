#include "check/subject.h"

#include <math.h>

#include "base/log.h"
#include "check/slice.h"
#include "kernels/host.h"
#include "kernels/open.h"
#include "options/table.h"
#include "train/starts.h"

/* The longest document of a row: over two chunks of a scan and a tile of attention at the least. */
enum { SHORTEST_LENGTH = 137, LONGEST_LENGTH = 1100, FEWEST_POSITIONS = 8 };

void set_flag(Options *options, const char *name, const char *value) {
    Error err;
    if (!options_set(options, name, value, SOURCE_FLAG, &err)) requirement_failed(err.message, __FILE__, __LINE__);
}

void set_count(Options *options, const char *name, int64_t value) {
    char text[32];
    snprintf(text, sizeof text, "%lld", (long long)value);
    set_flag(options, name, text);
}

/* Only options that are named here reach a check, so none can make it write to the user's files. */
static bool serves_every_subject(const Option *option) {
    static const char *const topics[] = {"Optimiser", "Muon", "QK clip", "Memory", "Balancing experts"};
    for (size_t i = 0; i < COUNT(topics); i++) {
        if (strcmp(option->heading, topics[i]) == 0) return true;
    }
    return words_include("threads seed log-layer-statistics log-max-attention-logit", option->name);
}

static bool serves_the_whole(const Option *option) {
    return serves_every_subject(option) || option->traits & TRAIT_MODEL || strcmp(option->heading, "LoRA") == 0 ||
           strcmp(option->heading, "Tokenizer") == 0;
}

static void copy_options(Arena *arena, Options *to, const Options *from, bool (*wanted)(const Option *)) {
    const OptionTable table = option_table(arena);
    for (int64_t i = 0; i < table.count; i++) {
        const char *name = table.items[i].name;
        if (table.items[i].group || !wanted(&table.items[i]) || options_source(from, name) <= SOURCE_DEFAULT) continue;
        Error err;
        const Json *value = json_owned(arena, options_value_json(from, name));
        REQUIRE(options_set_json(to, name, value, options_source(from, name), &err));
    }
}

Options *subject_options(Arena *arena, const Subject *subject, const char *device_kind, DType precision) {
    Options *options = options_copy(arena, subject->options);
    set_flag(options, "device", device_kind);
    set_flag(options, precision == DTYPE_F32 ? "fp32" : (precision == DTYPE_F16 ? "fp16" : "bf16"), "true");
    return options;
}

static Model *open_and_place(Arena *arena, const Options *options, bool measure_only, Error *err) {
    Model *model = model_open(arena, options, options_text(options, "model"), HUB_WITH_WEIGHTS, err);
    return model && model_place(model, options, measure_only, err) ? model : NULL;
}

Model *subject_place(Arena *arena, const Options *options, ParamNeeds needs, Error *err) {
    Model *model = open_and_place(arena, options, false, err);
    return model && params_allocate(model->params, needs, err) ? model : NULL;
}

static Model *measure(Arena *arena, Subject *subject, Error *err) {
    Model *model = open_and_place(arena, subject_options(arena, subject, "cpu", DTYPE_F32), true, err);
    if (!model) return NULL;
    const BatchShape shape = {.tokens = CHUNK_TOKENS, .longest = CHUNK_TOKENS, .max_positions = CHUNK_TOKENS};
    subject->flops = model_flops(model, &(PassSpec){PASS_SCORE, shape, MTP_SCORED});
    subject->parameters = (double)params_count(model->params);
    subject->hidden = (double)model->config->shared.hidden;
    subject->layers = model->config->layer_count;
    subject->reaches_far = description_reaches_far(model->config->description);
    return model;
}

/* PEFT's names need not mean anything in a slice, so all of its linear maps get adapters. */
static void adapt_slice(Arena *arena, const Model *model, Options *options) {
    for (int64_t i = 0; i < model->params->list.count; i++) {
        const Param *weight = model->params->list.items[i];
        if (weight->adapters.count == 0) continue;
        const Adapter *adapter = &weight->adapters.items[0];
        const int64_t rank = adapter->a->spec.shape[0];
        set_count(options, "lora-rank", rank);
        set_flag(options, "lora-alpha", arena_printf(arena, "%g", adapter->scale * (double)rank));
        return;
    }
}

/* False if the slice's description is not of a valid model. */
static bool add_slice(Subjects *subjects, Subject slice) {
    Arena *arena = subjects->arena;
    const Model *model = subjects->model;
    Options *options = slice.options = options_new(arena);
    if (model->source.options) copy_options(arena, options, model->source.options, serves_every_subject);
    copy_options(arena, options, subjects->list.items[0].options, serves_every_subject);
    if (options_int(options, "recompute-num-layers") > 1) set_count(options, "recompute-num-layers", 1);
    adapt_slice(arena, model, options);
    Error invalid;
    json_object_object_foreach(slice.description, name, value) {
        REQUIRE(options_set_json(options, name, value, SOURCE_MODEL, &invalid));
    }
    Arena *scratch = arena_new();
    const Model *measured = measure(scratch, &slice, &invalid);
    if (measured) {
        slice.title = arena_printf(
            arena, "a slice of %s parameters: %s", human_count(slice.parameters).text,
            slice_title(arena, measured->config->whole_pattern, slice.description, model->config->description));
        LIST_PUSH(arena, subjects->list, slice);
    }
    arena_free(scratch);
    return measured != NULL;
}

static bool add_cut(Subjects *subjects, int cut) {
    Subject slice = subjects->list.items[subjects->list.count - 1];
    slice.description = slice_cut(subjects->arena, slice.description, cut);
    slice.narrowed |= cut >= ROW_CUTS;
    return slice.description && add_slice(subjects, slice);
}

/* False if there is none. Widths are cut only once no row is left to drop. */
static bool add_smaller(Subjects *subjects) {
    if (subjects->list.count == 1) {
        Subject slice = {0};
        slice.description = slice_layers(subjects->arena, subjects->model->config, &slice.source_layers);
        return add_slice(subjects, slice);
    }
    for (int cut = 0; cut < ROW_CUTS; cut++) {
        if (add_cut(subjects, cut)) return true;
    }
    for (int tries = ROW_CUTS; tries < CUTS; tries++) {
        if (add_cut(subjects, ROW_CUTS + subjects->next_cut++ % (CUTS - ROW_CUTS))) return true;
    }
    return false;
}

static bool affords(const Subjects *subjects, Cost cost, double seconds) {
    const bool shared = strcmp(subjects->device_kind, "cpu") == 0;
    return cost.seconds <= seconds && cost.device_bytes <= subjects->device_bytes / 2 &&
           cost.host_bytes + (shared ? cost.device_bytes : 0) <= subjects->host_bytes / 2;
}

Choice subjects_choose(Subjects *subjects, CostOf cost, double seconds) {
    const ModelConfig *config = subjects->model->config;
    const int64_t positions = config->learned_positions ? config->max_positions : INT64_MAX;
    int64_t length = min_i64(SHORTEST_LENGTH, positions), index = 0;
    while (!affords(subjects, cost(subjects, &subjects->list.items[index], length), seconds) &&
           (index + 1 < subjects->list.count || add_smaller(subjects))) {
        index++;
    }
    const Subject *subject = &subjects->list.items[index];
    const int64_t longest = min_i64(LONGEST_LENGTH, min_i64(subjects->seq_length, positions));
    const int64_t step = 2L * CHUNK_TOKENS;
    while (length + step <= longest && affords(subjects, cost(subjects, subject, length + step), seconds))
        length += step;
    return (Choice){*subject, length};
}

/* The speeds are guessed, not timed, so that the same command always makes the same choices. */
static bool describe_device(Subjects *subjects, const Options *options, Error *err) {
    const DeviceRequest request = {.threads = (int)options_int(options, "threads")};
    Device *host = cpu_device_open(&request, err);
    if (!host) return false;
    subjects->host_bytes = (double)host->memory_bytes;
    host->close(host);
    Device *device = device_open(options_text(options, "device"), &request, err);
    if (!device) return false;
    const double threads = host_threads(&request), cpu = 25e9 * pow(threads, 0.75);
    subjects->device_kind = arena_strdup(subjects->arena, device->kind);
    subjects->device_description = arena_strdup(subjects->arena, device->description);
    subjects->device_bytes = (double)device->memory_bytes;
    subjects->precision = model_precision(options, device);
    subjects->fp32_flops_per_second = device->is_host ? cpu : 1e12;
    subjects->flops_per_second =
        device->is_host || subjects->precision == DTYPE_F32 ? subjects->fp32_flops_per_second : 2e13;
    subjects->reference_flops_per_second = 1.2e9 * sqrt(fmin(threads, 8));
    device->close(device);
    return true;
}

static bool open_whole(Subjects *subjects, Options *options, const char *name, Error *err) {
    Arena *arena = subjects->arena;
    Subject whole = {options_new(arena), "the whole model"};
    copy_options(arena, whole.options, options, serves_the_whole);
    if (name) set_flag(whole.options, "model", name);
    if (options_has(options, "seq-length")) /* it may be the size of the table of positions */
        options_derive_int(whole.options, "seq-length", options_int(options, "seq-length"));
    subjects->model = measure(arena, &whole, err);
    if (!subjects->model || !model_check_weights(subjects->model, err) ||
        !model_resolve_seq_length(subjects->model, options, err))
        return false;
    subjects->seq_length = options_int(options, "seq-length");
    LIST_PUSH(arena, subjects->list, whole);
    const ModelConfig *config = subjects->model->config;
    if (config->max_positions > 0) options_derive_int(whole.options, "max-position-embeddings", config->max_positions);
    if (config->vocabulary < 2) return user_error(err, "a model of one token id has nothing to check.");
    return model_check_length(subjects->model, FEWEST_POSITIONS, err) || error_context(err, "the checks' documents");
}

static bool is_not_save(const Option *option) {
    return strcmp(option->name, "save") != 0;
}

/* A run would lock its --save, and read all of a checkpoint to go on from. Here only the model's name is wanted. */
static bool find_model(Arena *arena, const char *save, Options *without_save, const char **name, Error *err) {
    *name = NULL;
    if (save && !latest_checkpoint(arena, save, name, err)) return false;
    if (*name && !options_has(without_save, "ckpt-step")) return true;
    set_flag(without_save, "finetune", "true");
    Starts starts;
    if (!find_starts(arena, without_save, &starts, err)) return false;
    *name = starts.model;
    return true;
}

Subjects *subjects_open(Arena *arena, const Options *flags, Error *err) {
    Subjects *subjects = ARENA_NEW(arena, Subjects);
    subjects->arena = arena;
    Options *options = options_new(arena);
    copy_options(arena, options, flags, is_not_save);
    const char *name;
    const bool ok = find_model(arena, options_text(flags, "save"), options, &name, err) &&
                    open_whole(subjects, options, name, err) && describe_device(subjects, options, err);
    return ok ? subjects : NULL;
}
