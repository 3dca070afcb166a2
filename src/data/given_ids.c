#include "data/given_ids.h"

#include <string.h>

enum { UNLEARNT_LABEL = -100 }; /* PyTorch's ignore_index */

static const char *const foreign_masks[] = {[IGNORED_LABELS] = "labels",
                                            [IGNORED_ATTENTION_MASK] = "attention_mask",
                                            [IGNORED_COMPLETION_MASK] = "completion_mask",
                                            [IGNORED_ASSISTANT_MASKS] = "assistant_masks"};

/* Whole numbers may be written as 5.0, as data frames write them. */
static bool as_index(const Json *json, int64_t limit, int32_t *index) {
    double value;
    if (!json_as_number(json, &value) || !(value >= 0 && value < (double)limit)) return false;
    *index = (int32_t)value;
    return *index == value;
}

static bool as_bit(const Json *json, uint8_t *bit) {
    int32_t value = json_object_get_boolean(json);
    const bool ok = json_object_is_type(json, json_type_boolean) || as_index(json, 2, &value);
    *bit = (uint8_t)value;
    return ok;
}

static bool as_label(const Json *json, int32_t id, uint8_t *learnt) {
    const double label = json_number(json);
    *learnt = label == id;
    return *learnt || label == UNLEARNT_LABEL;
}

static bool read_ids(Arena *arena, Json *list, int64_t vocabulary, Fragment *fragment, Error *err) {
    if (!json_object_is_type(list, json_type_array)) {
        return user_error(err, "\"input_ids\" must be a list of token ids, but holds %.60s.", json_line(list));
    }
    fragment->length = (int64_t)json_object_array_length(list);
    fragment->ids = ARENA_ARRAY(arena, int32_t, fragment->length);
    for (int64_t i = 0; i < fragment->length; i++) {
        Json *entry = json_object_array_get_idx(list, (size_t)i);
        if (as_index(entry, vocabulary, &fragment->ids[i])) continue;
        if (json_object_is_type(entry, json_type_string)) {
            return user_error(err, "input_ids[%lld] is the text %.60s, not a number.\nWrite ids without quotes.",
                              (long long)i, json_line(entry));
        }
        return user_error(err, "input_ids[%lld] is %.60s, but the vocabulary has the %lld ids from 0 to %lld.",
                          (long long)i, json_line(entry), (long long)vocabulary, (long long)vocabulary - 1);
    }
    return true;
}

static bool read_loss_mask(Arena *arena, Json *list, Fragment *fragment, Error *err) {
    if (!json_object_is_type(list, json_type_array)) return user_error(err, "\"loss_mask\" must be a list of 0 and 1.");
    if ((int64_t)json_object_array_length(list) != fragment->length) {
        return user_error(err, "\"loss_mask\" has %zu entries, but \"input_ids\" has %lld.\nGive one for each token.",
                          json_object_array_length(list), (long long)fragment->length);
    }
    fragment->loss_mask = ARENA_ARRAY(arena, uint8_t, fragment->length);
    for (int64_t i = 0; i < fragment->length; i++) {
        Json *entry = json_object_array_get_idx(list, (size_t)i);
        if (as_bit(entry, &fragment->loss_mask[i])) continue;
        return user_error(err, "loss_mask[%lld] is %.60s, but must be 0 or 1.", (long long)i, json_line(entry));
    }
    return true;
}

/* NULL if the key is absent, or has another form; data sets use these names for other things too. */
static uint8_t *read_foreign_mask(Arena *arena, const Json *record, IgnoredKey key, Fragment *fragment) {
    const Json *list = json_get(record, foreign_masks[key]);
    if (!list) return NULL;
    uint8_t *mask = ARENA_ARRAY(arena, uint8_t, fragment->length);
    bool ok = json_object_is_type(list, json_type_array) && (int64_t)json_length(list) == fragment->length;
    for (int64_t i = 0; ok && i < fragment->length; i++) {
        const Json *entry = json_object_array_get_idx(list, (size_t)i);
        ok = key == IGNORED_LABELS ? as_label(entry, fragment->ids[i], &mask[i]) : as_bit(entry, &mask[i]);
    }
    fragment->ignored[key] = !ok;
    return ok ? mask : NULL;
}

/* As in TRL, labels decide alone. Without them, a token is learnt if every mask says so. */
static uint8_t *foreign_loss_mask(Arena *arena, const Json *record, Fragment *fragment) {
    uint8_t *labels = read_foreign_mask(arena, record, IGNORED_LABELS, fragment);
    if (labels) return labels;
    uint8_t *completion = read_foreign_mask(arena, record, IGNORED_COMPLETION_MASK, fragment);
    uint8_t *assistant = read_foreign_mask(arena, record, IGNORED_ASSISTANT_MASKS, fragment);
    for (int64_t i = 0; completion && assistant && i < fragment->length; i++) completion[i] &= assistant[i];
    return completion ? completion : assistant;
}

/* Padding that follows the text and is not learnt changes no loss. */
static bool padding_is_harmless(const uint8_t *attended, const Fragment *fragment) {
    for (int64_t i = 0; i < fragment->length; i++) {
        if (!attended[i] && (fragment->loss_mask[i] || (i + 1 < fragment->length && attended[i + 1]))) return false;
    }
    return true;
}

static void drop_padding(const uint8_t *attended, int64_t width, Fragment *fragment) {
    int32_t *routes = fragment->routes;
    int64_t kept = 0;
    for (int64_t i = 0; i < fragment->length; i++) {
        if (!attended[i]) continue;
        fragment->ids[kept] = fragment->ids[i];
        if (fragment->loss_mask) fragment->loss_mask[kept] = fragment->loss_mask[i];
        if (routes) memmove(routes + kept * width, routes + i * width, (size_t)width * sizeof *routes);
        kept++;
    }
    fragment->length = kept;
}

/* The first token is never learnt, whatever its mask. */
static bool masks_something(const Fragment *fragment) {
    return fragment->loss_mask && fragment->length > 1 &&
           memchr(fragment->loss_mask + 1, 0, (size_t)fragment->length - 1);
}

bool given_ids_read(Arena *arena, const Encoding *encoding, Json *record, Fragment *fragment, Error *err) {
    const Vocabulary *vocabulary = &encoding->vocabulary;
    Json *own_mask = json_get(record, "loss_mask"), *routes = json_get(record, "routed_experts");
    if (!read_ids(arena, json_get(record, "input_ids"), vocabulary->size, fragment, err)) return false;
    if (own_mask && !read_loss_mask(arena, own_mask, fragment, err)) return false;
    if (routes) fragment->routes = routes_from_json(arena, routes, vocabulary->routes, fragment->length, err);
    if (routes && !fragment->routes) return false;
    if (!own_mask && !encoding->prompts) fragment->loss_mask = foreign_loss_mask(arena, record, fragment);

    /* A record that masks its own padding keeps it, so that runs on such data have the rows they were saved with. */
    const uint8_t *attended = read_foreign_mask(arena, record, IGNORED_ATTENTION_MASK, fragment);
    if (attended && (!own_mask || encoding->prompts || !padding_is_harmless(attended, fragment))) {
        drop_padding(attended, route_width(vocabulary->routes), fragment);
    }
    /* A mask implies --sft, and pretraining sets often carry labels that only repeat the ids. */
    if (!own_mask && !masks_something(fragment)) fragment->loss_mask = NULL;
    return true;
}

bool given_ids_have_foreign_mask(const Json *record) {
    bool found = false;
    for (size_t i = 0; i < COUNT(foreign_masks); i++) found |= json_get(record, foreign_masks[i]) != NULL;
    return found && json_get(record, "input_ids");
}
