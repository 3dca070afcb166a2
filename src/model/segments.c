#include "model/segments.h"

#include <stdlib.h>

enum { MAX_LAYOUT_LENGTH = 1 << 16, MAX_LAYOUT_DEPTH = 16 };

static const char layout_flag[] = "pipeline-model-parallel-layout";
static const char first_flag[] = "decoder-first-pipeline-num-layers", last_flag[] = "decoder-last-pipeline-num-layers";
static const char length_flag[] = "num-layers-per-virtual-pipeline-stage";
static const char chunks_flag[] = "num-virtual-stages-per-pipeline-rank";
static const char *const cutting_flags[] = {layout_flag, first_flag, last_flag, length_flag, chunks_flag};

typedef struct Cutting {
    Arena *arena;
    const Options *options;
    int stages;
    int layers, step; /* as the flags count them, and the symbols in each: 2 in a transformer */
    LIST(int) lengths;
} Cutting;

int symbols_in_a_layer(const Options *options, const char *pattern) {
    return pattern_is_blocks(pattern) && !options_has(options, "hybrid-layer-pattern") ? 2 : 1;
}

/* Each run between two "|" is a segment, of as many layers as it has symbols that are not `ignored`. */
static void cut_at_bars(Cutting *c, const char *text, size_t length, const char *ignored) {
    LIST_PUSH(c->arena, c->lengths, 0);
    for (size_t i = 0; i < length; i++) {
        if (text[i] == '|') LIST_PUSH(c->arena, c->lengths, 0);
        c->lengths.items[c->lengths.count - 1] += text[i] != '|' && !strchr(ignored, text[i]);
    }
}

/* Spells out "x*3" and "(...)*3". Returns false for what is malformed or absurdly long. */
static bool expand_layout(const char *text, char *expanded) {
    size_t length = 0, item = 0, opened[MAX_LAYOUT_DEPTH];
    int depth = 0;
    while (*text) {
        const char symbol = *text++;
        if (symbol == '(' && depth < MAX_LAYOUT_DEPTH) {
            opened[depth++] = item = length;
        } else if (symbol == ')' && depth > 0) {
            item = opened[--depth];
        } else if (symbol == '*' && length > item) {
            char *end;
            const size_t size = length - item, times = strtoul(text, &end, 10);
            if (end == text || times > (MAX_LAYOUT_LENGTH - item) / size) return false;
            for (size_t i = 1; i < times; i++) memcpy(expanded + item + i * size, expanded + item, size);
            length = item + times * size;
            text = end;
        } else if (strchr("EtmL|", symbol) && length < MAX_LAYOUT_LENGTH) {
            item = length;
            expanded[length++] = symbol;
        } else if (!strchr(", \\", symbol)) {
            return false;
        }
    }
    expanded[length] = '\0';
    return depth == 0;
}

static bool cut_by_layout(Cutting *c, const char *text, Error *err) {
    char *layout = arena_alloc(c->arena, MAX_LAYOUT_LENGTH + 1);
    if (!expand_layout(text, layout)) {
        return user_error(err, "--%s '%s' is malformed.\nWrite it as in 'Et*3|(tt|)*2,tmL'.", layout_flag, text);
    }
    const char *tail = layout + strcspn(layout, "mL");
    if (strrchr(layout, 'E') != layout || strcmp(tail + strspn(tail, "m"), "L") != 0) {
        return user_error(err, "--%s '%s' must begin with E, and end with any m and then L in one segment.",
                          layout_flag, text);
    }
    cut_at_bars(c, layout, strlen(layout), "EmL");
    int total = 0;
    for (int64_t i = 0; i < c->lengths.count; i++) total += c->lengths.items[i];
    return total == c->layers ||
           user_error(err, "--%s has %d layers (t), but the model has %d.", layout_flag, total, c->layers);
}

static bool count_chunks(const Cutting *c, int layers, int *chunks, Error *err) {
    *chunks = (int)max_i64(1, options_int(c->options, chunks_flag));
    if (!options_has(c->options, length_flag)) return true;
    if (options_has(c->options, chunks_flag))
        return user_error(err, "--%s and --%s exclude each other.", length_flag, chunks_flag);
    const int64_t length = options_int(c->options, length_flag);
    *chunks = (int)max_i64(1, layers / c->stages / length);
    return layers % c->stages != 0 || layers / c->stages % length == 0 ||
           user_error(err, "--%s is %lld, but with %d layers on each stage it can only be %s.", length_flag,
                      (long long)length, layers / c->stages, divisors_text(c->arena, layers / c->stages));
}

static bool refuse_division(const Cutting *c, int layers, int stages, int chunks, Error *err) {
    static const char bars[] = "Or cut them yourself, with | in the pattern";
    if (layers < 0 || (stages == 0 && layers > 0)) {
        return user_error(err,
                          "--%s and --%s must leave the stages between them all the rest of the model's %d layers.",
                          first_flag, last_flag, c->layers);
    }
    if (layers % stages == 0) {
        return user_error(err, "--%s is %d, which does not divide each stage's layers.\nIt can be %s. %s.", chunks_flag,
                          chunks, divisors_text(c->arena, layers / stages), bars);
    }
    return user_error(err,
                      "--pipeline-model-parallel-size is %d, but %d stages cannot divide %d layers evenly.\n"
                      "So many layers can go to %s stages. %s or with --%s.",
                      c->stages, stages, layers, divisors_text(c->arena, layers), bars, last_flag);
}

static bool cut_evenly(Cutting *c, Error *err) {
    const Options *options = c->options;
    const int before = options_switch(options, "account-for-embedding-in-pipeline-split");
    const int after = options_switch(options, "account-for-loss-in-pipeline-split");
    const bool has_first = options_has(options, first_flag), has_last = options_has(options, last_flag);
    const int64_t first = options_int(options, first_flag), last = options_int(options, last_flag);
    const int rest = (int)max_i64(-1, c->layers + before + after - first - last);
    const int middle = c->stages - has_first - has_last;
    int chunks;
    if (!count_chunks(c, c->layers + before + after, &chunks, err)) return false;
    if (rest < 0 || (middle == 0 ? rest > 0 : rest % ((int64_t)middle * chunks) != 0))
        return refuse_division(c, rest, middle, chunks, err);
    if (first % chunks != 0 || last % chunks != 0)
        return refuse_division(c, (int)greatest_common_divisor(first, last), 1, chunks, err);
    if ((before || after) && (has_first || has_last)) {
        return user_error(err, "--%s and --%s do not go with the --account-for flags.", first_flag, last_flag);
    }
    for (int i = 0; i < chunks * c->stages; i++) {
        int64_t length = rest / max_i64(1, middle);
        if (has_first && i % c->stages == 0) length = first;
        if (has_last && i % c->stages == c->stages - 1) length = last;
        LIST_PUSH(c->arena, c->lengths,
                  (int)(length / chunks) - (i == 0) * before - (i == chunks * c->stages - 1) * after);
    }
    return true;
}

static bool check_one_way(const Options *options, const char *way, Error *err) {
    for (size_t i = 0; i < COUNT(cutting_flags); i++) {
        if (!options_has(options, cutting_flags[i]) || strstr(way, cutting_flags[i])) continue;
        return user_error(err, "--%s does not go with %s, which cuts the layers already.", cutting_flags[i], way);
    }
    return true;
}

bool segments_are_given(const Options *options) {
    const char *pattern = options_text(options, "hybrid-layer-pattern");
    bool given = pattern && strchr(pattern, '|');
    for (size_t i = 0; i < COUNT(cutting_flags); i++) given |= options_has(options, cutting_flags[i]);
    return given;
}

static bool cut(Cutting *c, Error *err) {
    const char *pattern = options_text(c->options, "hybrid-layer-pattern");
    const char *layout = options_text(c->options, layout_flag);
    const char *way = arena_printf(c->arena, "--%s", layout_flag);
    if (pattern && strchr(pattern, '|')) {
        way = "the | in the pattern";
        if (!check_one_way(c->options, way, err)) return false;
        cut_at_bars(c, pattern, strcspn(pattern, "/"), "");
    } else if (!layout) {
        return cut_evenly(c, err);
    } else if (!check_one_way(c->options, way, err) || !cut_by_layout(c, layout, err)) {
        return false;
    }
    return c->lengths.count % c->stages == 0 ||
           user_error(err, "--pipeline-model-parallel-size is %d, but %s makes %lld segments, so it can only be %s.",
                      c->stages, way, (long long)c->lengths.count, divisors_text(c->arena, c->lengths.count));
}

bool segments_resolve(Arena *arena, const Options *options, const ModelConfig *config, int stages, Segments *segments,
                      Error *err) {
    Cutting c = {arena, options, stages, .step = symbols_in_a_layer(options, config->pattern)};
    c.layers = config->layer_count / c.step;
    if (stages == 1) LIST_PUSH(arena, c.lengths, c.layers);
    if (stages > 1 && !cut(&c, err)) return false;
    REQUIRE(c.lengths.items);
    *segments = (Segments){(int)c.lengths.count, ARENA_ARRAY(arena, int, c.lengths.count + 1)};
    static const char group_flag[] = "microbatch-group-size-per-virtual-pipeline-stage";
    segments->group = options_has(options, group_flag) ? options_int(options, group_flag) : stages;
    if (segments->group < stages)
        return user_error(err, "--%s is %lld, but must be at least the %d stages.", group_flag,
                          (long long)segments->group, stages);
    for (int i = 0; i < segments->count; i++)
        segments->starts[i + 1] = segments->starts[i] + c.step * c.lengths.items[i];
    return true;
}
