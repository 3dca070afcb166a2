#include "layers/window.h"

#include "layers/literals.h"

static int64_t read_width(Settings *settings, const char *size) {
    int64_t earlier, later;
    const bool well_formed = read_pair(size, &earlier, &later);
    settings_check(settings, well_formed && later == 0,
                   "--window-size is '%s', but must be L,0: a token sees itself, L earlier tokens and no later one.",
                   size);
    return earlier + 1;
}

int64_t window_configure(Settings *settings, LayerPlace place) {
    static const char *const dependants[] = {"window-attn-skip-freq", "window-num-query-groups", "window-rotary-base",
                                             "window-softmax-type"};
    const Options *options = settings->options;
    const char *size = setting_text(settings, "window-size");
    for (size_t i = 0; i < COUNT(dependants); i++) {
        settings_check(settings, size || !options_has(options, dependants[i]), "--%s needs --window-size.",
                       dependants[i]);
    }
    if (!size) return 0;
    const int64_t keys = read_width(settings, size);
    const char *skips = setting_text(settings, "window-attn-skip-freq");
    if (!skips || (place.mtp_depth > 0 && setting_switch(settings, "window-attn-in-mtp"))) return keys;
    const bool by_block =
        options_switch(options, "window-attn-by-block") || !options_has(options, "hybrid-layer-pattern");
    settle_switch(settings, "window-attn-by-block", by_block);
    const int number = by_block ? place.index / 2 : place.index;
    return frequency_marks(settings, "window-attn-skip-freq", PERIOD_ALL_BUT_LAST, number) ? keys : 0;
}
