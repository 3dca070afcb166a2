#include "layers/window.h"

#include <ctype.h>

enum { MAX_MARKS = 8192, MAX_NESTING = 16, MAX_DIGITS = 9 };

/* Reads the small part of Python in which Megatron's users write these flags. An error sticks. */
typedef struct Reader {
    Arena *arena;
    const char *next;
    bool failed;
} Reader;

typedef LIST(bool) Marks;

static bool take(Reader *reader, char wanted) {
    reader->next += strspn(reader->next, " ");
    if (reader->failed || *reader->next != wanted) return false;
    if (wanted != '\0') reader->next++;
    return true;
}

static void expect(Reader *reader, char wanted) {
    if (!take(reader, wanted)) reader->failed = true;
}

static int64_t read_count(Reader *reader) {
    reader->next += strspn(reader->next, " ");
    int64_t count = 0;
    int digits = 0;
    for (; digits < MAX_DIGITS && isdigit((unsigned char)*reader->next); digits++) {
        count = 10 * count + (*reader->next++ - '0');
    }
    reader->failed |= digits == 0;
    return count;
}

static void append(Reader *reader, Marks *marks, Marks more, int64_t times) {
    reader->failed |= marks->count + more.count * times > MAX_MARKS;
    for (int64_t i = 0; i < more.count * times && !reader->failed; i++) {
        LIST_PUSH(reader->arena, *marks, more.items[i % more.count]);
    }
}

/* marks = term { "+" term };    term = ( "[" bit { "," bit } "]" | "(" marks ")" ) [ "*" count ] */
static Marks read_marks(Reader *reader, int nesting) {
    Marks marks = {0};
    do {
        Marks term = {0};
        if (nesting < MAX_NESTING && take(reader, '(')) {
            term = read_marks(reader, nesting + 1);
            expect(reader, ')');
        } else {
            expect(reader, '[');
            do {
                const int64_t bit = read_count(reader);
                reader->failed |= bit > 1;
                LIST_PUSH(reader->arena, term, bit == 1);
            } while (take(reader, ','));
            expect(reader, ']');
        }
        append(reader, &marks, term, take(reader, '*') ? read_count(reader) : 1);
    } while (take(reader, '+'));
    return marks;
}

/* `number` counts from 0. */
static bool is_windowed(Settings *settings, const char *skips, int64_t number) {
    Reader reader = {settings->arena, skips};
    const bool periodic = skips[0] >= '1' && skips[0] <= '9';
    const int64_t period = periodic ? read_count(&reader) : 0;
    const Marks marks = periodic ? (Marks){0} : read_marks(&reader, 0);
    if (!settings_check(settings, take(&reader, '\0'),
                        "--window-attn-skip-freq is '%s', which is neither a number above 0 nor a list of 0 and 1.\n"
                        "Write it as 4, as '[1,1,1,0]' or as '([1]*3+[0])*2'.",
                        skips)) {
        return false;
    }
    if (period > 0) return (number + 1) % period != 0;
    if (marks.items && number < marks.count) return marks.items[number];
    return settings_check(settings, false,
                          "--window-attn-skip-freq has %lld entries, but an attention layer needs entry %lld.\n"
                          "Give one for every symbol of the pattern.",
                          (long long)marks.count, (long long)number + 1);
}

static int64_t read_width(Settings *settings, const char *size) {
    Reader reader = {settings->arena, size};
    const bool bracketed = take(&reader, '(');
    const int64_t earlier = read_count(&reader);
    expect(&reader, ',');
    const int64_t later = read_count(&reader);
    if (bracketed) expect(&reader, ')');
    settings_check(settings, take(&reader, '\0') && later == 0,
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
    return is_windowed(settings, skips, by_block ? place.index / 2 : place.index) ? keys : 0;
}
