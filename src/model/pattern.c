#include "model/pattern.h"

#include "base/log.h"
#include "layers/layer.h"

enum { MAX_LAYERS = 4096 };

static const char *known_symbols(Arena *arena) {
    const char *text = "";
    for (const LayerKind *const *kind = layer_kinds; *kind; kind++) {
        text = arena_printf(arena, "%s%s%c (%s)", text, *text ? ", " : "", (*kind)->symbol, (*kind)->title);
    }
    return text;
}

static const char *transformer_pattern(Settings *settings) {
    const int64_t blocks = options_int(settings->options, "num-layers");
    settings_check(
        settings, blocks > 0,
        "no model is given.\nPass --model, or a pattern: --preset modern --hybrid-layer-pattern 'G-G-G-*-'.");
    char *pattern = ARENA_ARRAY(settings->arena, char, 2 * blocks + 1);
    for (int64_t i = 0; i < 2 * blocks; i++) pattern[i] = i % 2 ? '-' : '*';
    return pattern;
}

const char *pattern_resolve(Settings *settings) {
    const char *given = options_text(settings->options, "hybrid-layer-pattern");
    const char *text = given ? given : transformer_pattern(settings);
    const size_t decoder_length = strcspn(text, "/");
    settings_check(settings, text[decoder_length + strspn(text + decoder_length, "/")] == '\0',
                   "--hybrid-layer-pattern '%s' has a multi-token prediction block, which braid does not have yet.",
                   text);

    char *symbols = ARENA_ARRAY(settings->arena, char, decoder_length + 1);
    int count = 0;
    for (size_t i = 0; i < decoder_length && !settings->failed; i++) {
        if (text[i] == '|') continue;
        if (!layer_kind(text[i])) {
            settings_check(settings, false,
                           "--hybrid-layer-pattern '%s': character %zu is no layer that braid has.\n"
                           "The layers are %s.",
                           text, i + 1, known_symbols(settings->arena));
        }
        symbols[count++] = text[i];
    }
    settings_check(settings, count > 0, "--hybrid-layer-pattern '%s' has no layer.", text);
    settings_check(settings, count <= MAX_LAYERS, "the model has %d layers; the limit is %d.", count, MAX_LAYERS);
    if (settings->failed) return NULL;

    const int64_t stated = options_int(settings->options, "num-layers");
    if (given && stated > 0 && stated != count) {
        log_warning("--num-layers is %lld, but the pattern has %d layers; the pattern wins.", (long long)stated, count);
    }
    return settle_text(settings, "hybrid-layer-pattern", symbols);
}
