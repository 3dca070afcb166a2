/* Qwen3: Llama with a norm on each head of q and k, and perhaps sliding windows. */
#include "model/families/windows.h"

static const ConfigRule listed_marks[] = {
    {"num_hidden_layers", .blocks = {BLOCKS_COUNT, "0-"}},
    {"layer_types", .blocks = {BLOCKS_NAMED, "01", .names = "full_attention sliding_attention"}},
    {0},
};

static const ConfigRule marks[] = {
    {"num_hidden_layers", .blocks = {BLOCKS_COUNT, "0-"}},
    {"max_window_layers", .value = "28", .blocks = {BLOCKS_FIRST, "01"}},
    {.include = listed_marks + 1},
    {0},
};

static bool read_windows(Arena *arena, const Json *config, Options *options, Error *err) {
    enum { USUAL_WINDOW = 4096 };
    const bool used =
        json_object_get_boolean(json_get(config, "use_sliding_window")) && !config_is_null(config, "sliding_window");
    if (!windows_read(arena, used ? marks : listed_marks, config, USUAL_WINDOW, false, options, err)) return false;
    if (used || !options_has(options, "window-size")) return true;
    return user_error(err, "layer_types has sliding_attention, which needs use_sliding_window and a sliding_window.");
}

static void write_windows(const Json *description, Json *config) {
    const bool used = json_get(description, "window-size") != NULL;
    config_put(config, "use_sliding_window", json_object_new_boolean(used));
    if (used) windows_write(marks, description, config);
}

const ConfigCodec qwen_windows_codec = {read_windows, write_windows};

static const ConfigRule config[] = {
    {.option = "max-position-embeddings", .value = "32768"},
    {.option = "kv-channels", .value = "128"},
    {.option = "qk-layernorm", .value = "true"},
    {.include = llama_like_config},
    {.include = transformer_blocks},
    {.codec = &rope_codec},
    {.codec = &qwen_windows_codec},
    {0},
};

const Family qwen3_family = {
    .model_type = "qwen3",
    .architecture = "Qwen3ForCausalLM",
    .prefix = "model.",
    .symbols_per_block = 2,
    .config = config,
    .names = llama_outer_names,
    .layers = llama_layer_names,
};
