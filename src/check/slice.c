#include "check/slice.h"

#include "layers/literals.h"
#include "layers/window.h"
#include "model/pattern.h"

typedef struct Reach {
    const char *option;
    int64_t most;
} Reach;

static const Reach reaches[] = {{"csa-window-size", 48}, {"hca-compress-ratio", 32}, {"dsa-indexer-topk", 16}};
enum { SHORT_WINDOW = 48 };

typedef struct Cut {
    const char *options; /* halved together, so that their ratios stay */
    int64_t least;       /* of the largest of them */
    bool are_counts;
} Cut;

static const Cut cuts[CUTS] = {
    {"padded-vocab-size", 2048},
    {"num-experts", 16, true},
    {"ffn-hidden-size moe-ffn-hidden-size moe-shared-expert-intermediate-size o-lora-rank", 128},
    {"num-attention-heads num-query-groups window-num-query-groups linear-num-key-heads linear-num-value-heads "
     "mamba-num-heads mamba-num-groups mamba-norm-groups dsa-indexer-n-heads o-groups",
     4, true},
    {"hidden-size moe-latent-size q-lora-rank", 128},
};

static int64_t size_in(const Json *description, const char *option) {
    int64_t size = 0;
    return json_as_int(json_get(description, option), &size) ? size : 0;
}

static void limit_size(Json *description, const char *option, int64_t most) {
    if (size_in(description, option) > most) json_set_int(description, option, most);
}

static Json *copy_of(Arena *arena, Json *description) {
    Json *copy = NULL;
    REQUIRE(json_object_deep_copy(description, &copy, NULL) == 0);
    return json_owned(arena, copy);
}

static bool has_long_window(const Json *description) {
    const char *size = json_get_string(description, "window-size");
    int64_t earlier, later;
    return size && read_pair(size, &earlier, &later) && earlier > SHORT_WINDOW;
}

bool description_reaches_far(const Json *description) {
    for (size_t i = 0; i < COUNT(reaches); i++) {
        if (size_in(description, reaches[i].option) > reaches[i].most) return true;
    }
    return has_long_window(description);
}

/* Attention may have a window, and experts a table. That makes a second kind of each. */
static bool is_variant(Arena *arena, const ModelConfig *config, const Options *options, int number) {
    const Layer *layer = &config->layers[number];
    if (layer->kind->symbol == 'E') return number < options_int(options, "moe-n-hash-layers");
    Error unused;
    Settings settings = {arena, options, json_owned(arena, json_object_new_object()), &unused};
    return layer->kind->symbol == '*' && window_configure(&settings, layer->place) > 0;
}

/* Where mixers and MLPs alternate they are kept in pairs, so that the slice still fits the model's family. */
static int block_length(const char *pattern) {
    return pattern_is_blocks(pattern) ? 2 : 1;
}

typedef struct Kept {
    int *numbers;
    bool *variants;
    char *pattern;
    int count;
} Kept;

static Kept distinct_layers(Arena *arena, const ModelConfig *config) {
    Error err;
    const Options *options = options_of_description(arena, config->description, &err);
    REQUIRE(options);
    const int layers = config->layer_count, block = block_length(config->pattern);
    Kept kept = {ARENA_ARRAY(arena, int, layers), ARENA_ARRAY(arena, bool, layers),
                 ARENA_ARRAY(arena, char, layers + 1)};
    bool seen[UINT8_MAX + 1][2] = {0};
    for (int first = 0; first < layers; first += block) {
        bool is_new = false;
        for (int i = 0; i < block; i++) {
            const bool variant = is_variant(arena, config, options, first + i);
            bool *known = &seen[(uint8_t)config->pattern[first + i]][variant];
            is_new |= !*known;
            *known = true;
            kept.numbers[kept.count + i] = first + i;
            kept.variants[kept.count + i] = variant;
            kept.pattern[kept.count + i] = config->pattern[first + i];
        }
        if (is_new) kept.count += block;
    }
    kept.pattern[kept.count] = '\0';
    return kept;
}

/* These two options count layers, which now have other numbers. */
static void mark_variants(Arena *arena, const Kept *kept, int mtp_length, Json *description) {
    StringList windowed = {0};
    int64_t hashed = 0;
    for (int i = 0; i < max_i64(kept->count, mtp_length); i++) {
        const bool variant = i < kept->count && kept->variants[i];
        LIST_PUSH(arena, windowed, variant && kept->pattern[i] == '*' ? "1" : "0");
        if (variant && kept->pattern[i] == 'E') hashed = i + 1;
    }
    limit_size(description, "moe-n-hash-layers", hashed);
    if (!json_get(description, "window-attn-skip-freq")) return;
    json_set_text(description, "window-attn-skip-freq",
                  arena_printf(arena, "[%s]", words_joined(arena, windowed, ",")));
    json_object_object_del(description, "window-attn-by-block");
}

Json *slice_layers(Arena *arena, const ModelConfig *config, const int **source_layers) {
    const Kept kept = distinct_layers(arena, config);
    Json *description = copy_of(arena, config->description);
    json_set_text(description, "hybrid-layer-pattern", kept.pattern);
    mark_variants(arena, &kept, config->mtp.block_length, description);
    limit_size(description, "mtp-num-layers", 1);
    limit_size(description, "mtp-stored-layers", config->mtp.depths > 0);
    for (size_t i = 0; i < COUNT(reaches); i++) limit_size(description, reaches[i].option, reaches[i].most);
    if (has_long_window(description))
        json_set_text(description, "window-size", arena_printf(arena, "%d,0", SHORT_WINDOW));
    *source_layers = kept.numbers;
    return description;
}

/* A width stays a multiple of the tiles that the fast kernels need, and a count stays whole. */
static int64_t half_of(int64_t size, bool is_count) {
    enum { TILE = 128 };
    if (is_count) return size % 2 == 0 ? size / 2 : size;
    return min_i64(size, round_up(size / 2, TILE));
}

Json *slice_cut(Arena *arena, Json *description, int cut) {
    const StringList options = words_of(arena, cuts[cut].options);
    Json *smaller = copy_of(arena, description);
    int64_t largest = 0;
    for (int64_t i = 0; i < options.count; i++) {
        const int64_t size = size_in(description, options.items[i]), half = half_of(size, cuts[cut].are_counts);
        if (half == size || half == 0) continue;
        json_set_int(smaller, options.items[i], half);
        largest = max_i64(largest, half);
    }
    const bool routers_choose = size_in(smaller, "num-experts") == size_in(description, "num-experts") ||
                                size_in(smaller, "num-experts") >= 2 * size_in(smaller, "moe-router-topk");
    return largest >= cuts[cut].least && routers_choose ? smaller : NULL;
}

const char *slice_title(Arena *arena, const char *pattern, const Json *description, const Json *whole) {
    StringList options = words_of(arena, "window-size"), parts = {0};
    for (size_t i = 0; i < COUNT(reaches); i++) LIST_PUSH(arena, options, reaches[i].option);
    for (int cut = 0; cut < CUTS; cut++) {
        const StringList names = words_of(arena, cuts[cut].options);
        for (int64_t i = 0; i < names.count; i++) LIST_PUSH(arena, options, names.items[i]);
    }
    LIST_PUSH(arena, parts, pattern);
    for (int64_t i = 0; i < options.count; i++) {
        Json *value = json_get(description, options.items[i]);
        if (json_object_equal(value, json_get(whole, options.items[i]))) continue;
        LIST_PUSH(arena, parts, arena_printf(arena, "%s %s", options.items[i], json_object_get_string(value)));
    }
    return words_joined(arena, parts, ", ");
}
