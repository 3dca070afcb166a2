#include "model/pattern.h"

#include "base/log.h"
#include "layers/layer.h"
#include "layers/literals.h"

enum { MAX_LAYERS = 4096 };

bool pattern_has_any(const char *symbols, const Mtp *mtp, const char *wanted) {
    return strpbrk(symbols, wanted) || (mtp->block && strpbrk(mtp->block, wanted));
}

bool pattern_is_blocks(const char *symbols) {
    const size_t length = strlen(symbols);
    for (size_t i = 0; i < length; i++) {
        if ((strchr("-E", symbols[i]) != NULL) != (i % 2 == 1)) return false;
    }
    return length % 2 == 0;
}

static const char *known_symbols(Arena *arena) {
    const char *text = "";
    for (const LayerKind *const *kind = layer_kinds; *kind; kind++) {
        text = arena_printf(arena, "%s%s%c (%s)", text, *text ? ", " : "", (*kind)->symbol, (*kind)->title);
    }
    return text;
}

static char block_mixer(Settings *settings, int64_t block) {
    const Options *options = settings->options;
    const bool linear = options_has(options, "linear-attention-freq");
    settings_check(settings, linear == options_has(options, "experimental-attention-variant"),
                   "--experimental-attention-variant and --linear-attention-freq need each other.");
    if (linear && frequency_marks(settings, "linear-attention-freq", PERIOD_ALL_BUT_LAST, block)) {
        return options_is(options, "experimental-attention-variant", "kda") ? 'K' : 'G';
    }
    return options_switch(options, "multi-latent-attention") ? '+' : '*';
}

/* A preset's --num-experts is only a size for patterns that want one. */
static char block_mlp(Settings *settings, int64_t block) {
    const Options *options = settings->options;
    const bool has_experts =
        options_source(options, "num-experts") > SOURCE_PRESET || options_given(options, "moe-layer-freq");
    return has_experts && frequency_marks(settings, "moe-layer-freq", PERIOD_FIRST, block) ? 'E' : '-';
}

static const char *transformer_pattern(Settings *settings) {
    const int64_t blocks = options_int(settings->options, "num-layers");
    settings_check(
        settings, blocks > 0,
        "no model is given.\nPass --model, or a pattern: --preset modern --hybrid-layer-pattern 'G-G-G-*-'.");
    char *pattern = ARENA_ARRAY(settings->arena, char, 2 * blocks + 1);
    for (int64_t i = 0; i < blocks; i++) {
        pattern[2 * i] = block_mixer(settings, i);
        pattern[2 * i + 1] = block_mlp(settings, i);
    }
    return pattern;
}

/* The layers among the first `length` characters of `text`, which is part of the flag's value `whole`. */
static const char *read_symbols(Settings *settings, const char *whole, const char *text, size_t length,
                                bool in_decoder) {
    char *symbols = ARENA_ARRAY(settings->arena, char, length + 1);
    int count = 0;
    for (size_t i = 0; i < length && !settings->failed; i++) {
        if (text[i] == '|') {
            settings_check(settings, in_decoder, "the pattern '%s' has a | inside an MTP block.", whole);
        } else if (layer_kind(text[i])) {
            symbols[count++] = text[i];
        } else {
            settings_check(settings, false,
                           "the pattern '%s' has '%c', which is no layer that braid has.\nThe layers are %s.", whole,
                           text[i] > ' ' && text[i] <= '~' ? text[i] : '?', known_symbols(settings->arena));
        }
    }
    settings_check(settings, count <= MAX_LAYERS, "the model has %d layers; the limit is %d.", count, MAX_LAYERS);
    return symbols;
}

/* Reads "/B/B...". Empty blocks mean no MTP. */
static void read_blocks(Settings *settings, const char *whole, const char *text, Mtp *mtp) {
    if (!*text) return;
    const size_t length = strcspn(text + 1, "/");
    int count = 0;
    for (const char *block = text; !settings->failed && *block; block += length + 1, count++) {
        settings_check(settings, strcspn(block + 1, "/") == length && strncmp(block, text, length + 1) == 0,
                       "the pattern '%s' has MTP blocks that differ; every depth must have the same layers.", whole);
    }
    settings_check(settings, count <= MAX_MTP_DEPTHS, "the pattern has %d MTP depths; the limit is %d.", count,
                   MAX_MTP_DEPTHS);
    if (length == 0) return;
    mtp->block = read_symbols(settings, whole, text + 1, length, false);
    mtp->depths = count;
}

/* `last_block` is what a depth holds in a model without a pattern, and NULL in others. */
static void resolve_depths(Settings *settings, const char *last_block, Mtp *mtp) {
    const Options *options = settings->options;
    const int stated = (int)options_int(options, "mtp-num-layers");
    const int in_pattern = mtp->depths;
    const char *separate = options_text(options, "mtp-hybrid-override-pattern");
    if (!separate) separate = last_block;
    if (!mtp->block && separate && *separate)
        mtp->block = read_symbols(settings, separate, separate, strlen(separate), false);
    if (in_pattern == 0 || (options_has(options, "mtp-num-layers") && stated == 0)) mtp->depths = stated;
    if (stated > 0 && stated != mtp->depths && options_given(options, "mtp-num-layers")) {
        log_warning("--mtp-num-layers is %d, but the pattern has %d depths; the pattern wins.", stated, mtp->depths);
    }

    mtp->repeated = options_switch(options, "mtp-use-repeated-layer");
    mtp->used_blocks = mtp->repeated ? mtp->depths > 0 : mtp->depths;
    mtp->stored_blocks = mtp->repeated ? in_pattern + mtp->depths > 0 : (int)max_i64(in_pattern, mtp->depths);
    if (options_has(options, "mtp-stored-layers")) mtp->stored_blocks = (int)options_int(options, "mtp-stored-layers");
    settings_check(
        settings, mtp->block || mtp->depths + mtp->stored_blocks == 0,
        "--mtp-num-layers needs the layers of a depth.\nPut them after a / in the pattern, as in 'G-*-/*-'.");
    settings_check(settings, mtp->depths == 0 || mtp->stored_blocks > 0,
                   "the model has no weights for multi-token prediction.\nAsk for no depth: --mtp-num-layers 0.");
    settings_check(
        settings, mtp->used_blocks <= mtp->stored_blocks,
        "the model has weights for %d MTP depths, not %d.\nOne depth can serve several with --mtp-use-repeated-layer.",
        mtp->stored_blocks, mtp->depths);
}

static void describe_mtp(Settings *settings, Mtp *mtp) {
    if (mtp->stored_blocks == 0) {
        *mtp = (Mtp){0};
        return;
    }
    mtp->block_length = (int)strlen(settle_text(settings, "mtp-hybrid-override-pattern", mtp->block));
    settle_int(settings, "mtp-num-layers", mtp->depths);
    settle_int(settings, "mtp-stored-layers", mtp->stored_blocks);
    settle_switch(settings, "mtp-use-repeated-layer", mtp->repeated);
    mtp->detached = setting_switch(settings, "mtp-detach-heads");
    mtp->loss_factor = setting_number(settings, "mtp-loss-scaling-factor", 0);
}

/* Flags of latent attention, in a pattern that has none. Those of a preset, or beside a loaded model, are harmless. */
static void check_latent_flags(Settings *settings, const char *symbols, const Mtp *mtp) {
    if (pattern_has_any(symbols, mtp, "+")) return;
    const bool asked = options_switch(settings->options, "multi-latent-attention"),
               plain = pattern_has_any(symbols, mtp, "*");
    if (asked && plain)
        log_warning("--multi-latent-attention does not change the pattern's * layers; write + for MLA.");
    if (options_source(settings->options, "hybrid-layer-pattern") == SOURCE_MODEL) return;
    const bool headwise = options_given(settings->options, "gated-attention-proj-granularity") &&
                          options_is(settings->options, "gated-attention-proj-granularity", "headwise");
    settings_check(settings, !headwise || (asked && !plain),
                   "--gated-attention-proj-granularity headwise is for latent attention, and the pattern has no +.");
}

const char *pattern_resolve(Settings *settings, Mtp *mtp) {
    const char *given = options_text(settings->options, "hybrid-layer-pattern");
    const char *text = given ? given : transformer_pattern(settings);
    const size_t decoder_length = strcspn(text, "/");
    const char *symbols = read_symbols(settings, text, text, decoder_length, true);
    settings_check(settings, *symbols, "the pattern '%s' has no decoder layer.", text);
    read_blocks(settings, text, text + decoder_length, mtp);
    if (settings->failed) return NULL;
    resolve_depths(settings, given ? NULL : text + decoder_length - 2, mtp);
    if (settings->failed) return NULL;
    describe_mtp(settings, mtp);
    check_latent_flags(settings, symbols, mtp);

    const int64_t stated = options_int(settings->options, "num-layers");
    if (given && stated > 0 && stated != (int64_t)strlen(symbols)) {
        log_warning("--num-layers is %lld, but the pattern has %zu layers; the pattern wins.", (long long)stated,
                    strlen(symbols));
    }
    return settle_text(settings, "hybrid-layer-pattern", symbols);
}
