/* Flags, run files, and the small languages inside their values. */
#include <string.h>

#include "data/sources.h"
#include "fuzz/targets.h"
#include "layers/literals.h"
#include "model/segments.h"
#include "options/store.h"
#include "rl/formula.h"

static bool resolve_model(Trial *t, const Options *options) {
    enum { TOKENIZER_SIZE = 256, MOST_STAGES = 64 };
    const ModelConfig *config = model_config_resolve(t->arena, options, TOKENIZER_SIZE, t->err);
    const int stages = (int)min_i64(options_int(options, "pipeline-model-parallel-size"), MOST_STAGES);
    Segments segments;
    if (!config || !segments_resolve(t->arena, options, config, stages, &segments, t->err)) return false;
    REQUIRE(segments.count % stages == 0 && segments.starts[segments.count] == config->layer_count);
    for (int i = 0; i < segments.count; i++) REQUIRE(segments.starts[i] <= segments.starts[i + 1]);
    return true;
}

static bool read_run_file(Trial *t) {
    const char *path = put_part(t, "run.yaml");
    Options *options = options_new(t->arena);
    return options_parse(options, COMMAND_TRAIN, 1, &path, t->err) && resolve_model(t, options);
}

/* A word a line. None may name a run file, which could be any file of this machine. */
static bool read_flags(Trial *t) {
    char *rest = arena_printf(t->arena, "--seed=1\n%s", take_text(t));
    if (strcasestr(rest, ".yaml") || strcasestr(rest, ".yml")) return user_error(t->err, "it names a run file.");
    StringList words = {0};
    while (rest && *rest) LIST_PUSH(t->arena, words, strsep(&rest, "\n"));
    Options *options = options_new(t->arena);
    return options_parse(options, COMMAND_TRAIN, (int)words.count, words.items, t->err) && resolve_model(t, options);
}

static bool read_layers(Trial *t) {
    static const char *const flags[] = {"hybrid-layer-pattern", "pipeline-model-parallel-layout", "moe-layer-freq",
                                        "window-size", "window-attn-skip-freq"};
    Options *options = trial_options(t, "hidden-size 64 num-attention-heads 4 num-experts 4 num-layers 4 "
                                        "position-embedding-type rope pipeline-model-parallel-size 2");
    for (size_t i = 0; i < COUNT(flags); i++) {
        const char *value = take_text(t);
        if (*value && !options_set(options, flags[i], value, SOURCE_FLAG, t->err)) return false;
    }
    return resolve_model(t, options);
}

static bool read_split(Trial *t) {
    Split split;
    if (!split_parse(take_text(t), &split, t->err)) return false;
    REQUIRE(split.train_end >= 0 && split.train_end <= split.validation_end && split.validation_end < 1 + 1e-9);
    return true;
}

static bool read_formulas(Trial *t) {
    const char *first = take_text(t), *second = take_text(t);
    return formulas_agree(first, second) || user_error(t->err, "they differ.");
}

const Target option_targets[] = {
    {"run_file", read_run_file}, {"flags", read_flags},      {"layers", read_layers},
    {"split", read_split},       {"formula", read_formulas}, {0},
};
