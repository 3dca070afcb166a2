#include "options/older.h"

#include <math.h>
#include <string.h>

/* Turns `count` of the pattern's Mamba-2 layers into `symbol`, with `gap` of them before each. */
static void spread(char *pattern, char symbol, double count, double gap) {
    double wait = gap;
    for (char *layer = pattern; *layer && count > 0; layer++) {
        if (*layer != 'M') continue;
        if (wait < 0.5) *layer = symbol;
        wait += wait < 0.5 ? gap : -1;
    }
}

static bool takes_saved_shape(const Options *options) {
    return options_has(options, "model") || options_switch(options, "use-checkpoint-args");
}

/* Before there were patterns, a hybrid --spec and two shares gave the layers. */
static bool settle_shares(Arena *arena, Options *options, Error *err) {
    const StringList spec = options_list(options, "spec");
    const bool shared = options_has(options, "hybrid-attention-ratio") || options_has(options, "hybrid-mlp-ratio");
    const bool hybrid = string_list_has(spec, "mamba_stack_spec") || string_list_has(spec, "hybrid_stack_spec");
    const int64_t layers = options_int(options, "num-layers");
    const bool implied = hybrid && layers > 0 && !takes_saved_shape(options);
    if (options_has(options, "hybrid-layer-pattern") || (!shared && !implied)) return true;
    const double attention = rint((double)layers * options_number(options, "hybrid-attention-ratio"));
    const double mlps = rint((double)layers * options_number(options, "hybrid-mlp-ratio"));
    if (layers == 0 || attention + mlps > (double)layers) {
        return user_error(err, "--hybrid-attention-ratio and --hybrid-mlp-ratio are shares of --num-layers, at most 1 "
                               "together.\nGive them so, or write the layers as --hybrid-layer-pattern.");
    }
    char *pattern = memset(ARENA_ARRAY(arena, char, layers + 1), 'M', (size_t)layers);
    spread(pattern, '*', attention, ((double)layers - attention) / (attention + 1));
    spread(pattern, '-', mlps, ((double)layers - attention - mlps) / fmax(mlps, 1));
    return options_set(options, "hybrid-layer-pattern", pattern, SOURCE_FLAG, err);
}

/* An implied value ranks as the option that implies it, so a flag still wins over a run file. */
static bool imply(Options *options, const char *older, const char *name, const char *value, Error *err) {
    return options_set(options, name, value, options_source(options, older), err);
}

bool options_settle_older(Arena *arena, Options *options, Error *err) {
    static const struct {
        const char *older, *name, *value;
    } implied[] = {{"use-rotary-position-embeddings", "position-embedding-type", "rope"},
                   {"checkpoint-activations", "recompute-granularity", "full"},
                   {"no-pad-vocab-size", "make-vocab-size-divisible-by", "1"}};
    for (size_t i = 0; i < COUNT(implied); i++) {
        if (!options_switch(options, implied[i].older)) continue;
        if (!imply(options, implied[i].older, implied[i].name, implied[i].value, err)) return false;
    }
    static const char older_method[] = "activations-checkpoint-method";
    const char *method = options_text(options, older_method);
    if (method && !(imply(options, older_method, "recompute-granularity", "full", err) &&
                    imply(options, older_method, "recompute-method", method, err))) {
        return false;
    }
    if (options_switch(options, "no-position-embedding") && !takes_saved_shape(options) &&
        options_is(options, "position-embedding-type", "learned_absolute")) {
        return user_error(err, "--no-position-embedding does not say what to use instead.\n"
                               "Pass --position-embedding-type rope or none.");
    }
    return settle_shares(arena, options, err);
}
