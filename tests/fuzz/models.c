/* Models, adapters and checkpoints, and the formats under them. */
#include "data/json_items.h"
#include "formats/protobuf.h"
#include "formats/quantised.h"
#include "formats/tensorboard.h"
#include "formats/torch.h"
#include "fuzz/targets.h"
#include "model/model.h"
#include "report/run_files.h"
#include "rl/prompts.h"
#include "train/checkpoint.h"
#include "train/golden_values.h"
#include "train/metrics.h"

#define TINY_MODEL "tests/data/checkpoint_v1/run/iter_0000002"

static void read_values(const Trial *t, const TensorSet *set) {
    enum { MOST_VALUES = 1 << 14 };
    float *values = ARENA_ARRAY(t->arena, float, MOST_VALUES);
    for (int64_t i = 0; i < set->count; i++) {
        const StoredTensor *tensor = &set->items[i];
        const int64_t count = stored_count(tensor), taken = min_i64(count, MOST_VALUES);
        DType dtype;
        if (tensor->scales || (stored_dtype(tensor->type, &dtype) && dtype != DTYPE_U8))
            stored_floats(tensor, count - taken, taken, values);
    }
}

static bool read_safetensors(Trial *t) {
    TensorSet set = {0};
    put_part(t, t->input.size > 0 && t->input.data[0] == '{' ? "model.safetensors.index.json" : "model.safetensors");
    put_part(t, "a.safetensors");
    if (!safetensors_read_directory(t->arena, t->directory, &set, t->err)) return false;
    if (!tensor_set_attach_scales(t->arena, &set, (BlockShape){0}, t->err)) return false;
    read_values(t, &set);
    return true;
}

static bool read_pickle(Trial *t) {
    const Pickle *value = pickle_read(t->arena, take_part(t), t->err);
    return value && pickle_describe(value);
}

static bool read_torch(Trial *t) {
    TorchArchive archive;
    if (!torch_read(t->arena, take_part(t), &archive, t->err)) return false;
    TensorSet set = {0};
    for (int64_t i = 0; i < archive.root->items.count; i++) {
        TorchTensor found;
        if (!torch_tensor(&archive, archive.root->items.items[i], &found, t->err)) return false;
        StoredTensor tensor = {.name = "tensor", .type = found.type, .rank = found.rank, .file = "archive"};
        memcpy(tensor.shape, found.block.sizes, sizeof tensor.shape);
        BlockList blocks = {0};
        LIST_PUSH(t->arena, blocks, found.block);
        if (!stored_attach_blocks(t->arena, &tensor, blocks, t->err)) return false;
        LIST_PUSH(t->arena, set, tensor);
    }
    read_values(t, &set);
    return true;
}

static Model *open_model(Trial *t, const char *path, const Options *options, bool measure_only) {
    Model *model = model_open(t->arena, options, path, HUB_WITH_WEIGHTS, t->err);
    return model && model_place(model, options, measure_only, t->err) ? model : NULL;
}

static Options *cpu_options(const Trial *t, const char *more) {
    return trial_options(t, arena_printf(t->arena, "device cpu threads 1 %s", more));
}

/* Loads the weights too, unless they would take long. */
static bool load_model(Trial *t, const char *path, const Options *options) {
    enum { MOST_ELEMENTS = 1 << 18 };
    Model *model = open_model(t, path, options, false);
    if (!model) return false;
    double elements = 0;
    for (int64_t i = 0; i < model->params->list.count; i++) elements += (double)model->params->list.items[i]->count;
    if (elements > MOST_ELEMENTS) return true;
    return params_allocate(model->params, NEED_WEIGHTS, t->err) && model_load_weights(model, t->err);
}

static bool read_config(Trial *t) {
    return open_model(t, put_part(t, "config.json"), cpu_options(t, ""), true) != NULL;
}

static bool read_model(Trial *t) {
    put_part(t, "config.json");
    put_part(t, "model.safetensors");
    return load_model(t, t->directory, cpu_options(t, ""));
}

static bool read_adapter(Trial *t) {
    put_part(t, "adapter_config.json");
    put_part(t, "adapter_model.safetensors");
    return load_model(t, t->directory,
                      cpu_options(t, "tokenizer-type NullTokenizer vocab-size 256 base-model " TINY_MODEL));
}

static bool read_megatron_dist(Trial *t) {
    put_part(t, "metadata.json");
    put_part(t, ".metadata");
    put_part(t, "__0_0.distcp");
    if (t->input.size > 0) put_part(t, "common.pt");
    return load_model(t, t->directory, cpu_options(t, ""));
}

static bool read_megatron_legacy(Trial *t) {
    put_part(t, "mp_rank_00/model_optim_rng.pt");
    if (t->input.size > 0) put_part(t, "mp_rank_01/model_optim_rng.pt");
    return load_model(t, t->directory, cpu_options(t, ""));
}

/* What a run reads again when it resumes. */
static bool read_run_directory(Trial *t) {
    put_part(t, LATEST_CHECKPOINT_FILE);
    put_part(t, "iter_0000002/trainer.json");
    put_copy(t, "iter_0000002/config.json", TINY_MODEL "/config.json");
    put_copy(t, "iter_0000002/model.safetensors", TINY_MODEL "/model.safetensors");
    const char *metrics = put_part(t, "metrics.jsonl"), *golden = put_part(t, "golden.json"), *path;
    if (!metrics_open(t->arena, metrics, 2, t->err) || !golden_open(t->arena, golden, 2, t->err)) return false;
    return latest_checkpoint(t->arena, t->directory, &path, t->err) && checkpoint_open(t->arena, path, t->err);
}

/* A fuzzer seldom keeps a record's checksum right, so the second part is a message without one. */
static bool read_events(Trial *t) {
    enum { SUMMARY = 5, VALUE = 1 };
    put_part(t, "events.out.tfevents.0.braid.1.owner");
    const Bytes event = take_part(t);
    const Bytes value = protobuf_find(protobuf_find(event, SUMMARY).bytes, VALUE).bytes;
    REQUIRE(value.size <= event.size);
    return events_rewind(t->directory, "owner", 1, " vs samples", t->err);
}

/* Without a run.json, whose metrics-file could be any file of this machine. */
static bool read_report(Trial *t) {
    put_part(t, "metrics.jsonl");
    put_part(t, "rollouts.jsonl");
    put_part(t, "facts.json");
    return run_files_read(t->directory, json_owned(t->arena, json_object_new_object()), t->err);
}

static bool read_prompts(Trial *t) {
    const char *path = put_part(t, "prompts.jsonl"), *slice = take_text(t);
    if (strchr(slice, '/') || file_is_parquet(path))
        return user_error(t->err, "it is another file, or one for pyarrow.");
    const Options *options = cpu_options(t, "label-key label");
    const Model *model =
        model_open(t->arena, options, put_copy(t, "config.json", TINY_MODEL "/config.json"), HUB_WITH_WEIGHTS, t->err);
    REQUIRE(model);
    PromptSet *set = prompts_read(t->arena, model, options, arena_printf(t->arena, "%s%s", path, slice), 0, t->err);
    return set && prompts_at(set, set->list.count);
}

const Target model_targets[] = {
    {"safetensors", read_safetensors},
    {"pickle", read_pickle},
    {"torch", read_torch},
    {"config", read_config},
    {"model", read_model},
    {"adapter", read_adapter},
    {"megatron_dist", read_megatron_dist},
    {"megatron_legacy", read_megatron_legacy},
    {"run_directory", read_run_directory},
    {"events", read_events},
    {"prompts", read_prompts},
    {"report", read_report},
    {0},
};
