/* The config keys that say which kinds of layer each block has. */
#include <stdlib.h>

#include "model/families/config_rules.h"

/* One half of every block: block i's symbol is symbols[2 * i]. */
typedef struct Halves {
    char *symbols;
    int64_t count;
} Halves;

static Halves halves_of(char *pattern, BlockHalf half) {
    return (Halves){pattern + half, (int64_t)strlen(pattern) / 2};
}

/* What a key that is the one number `n` says of a block. */
static char numbered_symbol(const BlockKinds *kinds, int64_t n, int64_t block, int64_t blocks) {
    if (kinds->form == BLOCKS_FIRST) return kinds->symbols[block >= n];
    const bool in_rest = kinds->form == BLOCKS_EVERY_AND_REST && block >= blocks / n * n;
    return kinds->symbols[(block + 1) % n != 0 && !in_rest];
}

static bool read_number(const ConfigRule *rule, Json *stated, Halves halves, Error *err) {
    if (!stated && !rule->value) return true;
    const int least = rule->blocks.form != BLOCKS_FIRST;
    int64_t n = stated ? 0 : strtoll(rule->value, NULL, 10);
    if (stated && (!json_as_int(stated, &n) || n < least)) {
        return user_error(err, "%s is %s, but must be a whole number from %d.", rule->key, json_line(stated), least);
    }
    for (int64_t i = 0; i < halves.count; i++)
        halves.symbols[2 * i] = numbered_symbol(&rule->blocks, n, i, halves.count);
    return true;
}

static bool read_names(Arena *arena, const ConfigRule *rule, Json *list, Halves halves, Error *err) {
    if ((int64_t)json_length(list) != halves.count) {
        return user_error(err, "%s must list the %lld blocks of num_hidden_layers.", rule->key,
                          (long long)halves.count);
    }
    const StringList names = words_of(arena, rule->blocks.names);
    for (int64_t i = 0; i < halves.count; i++) {
        Json *entry = json_object_array_get_idx(list, (size_t)i);
        const char *name = entry ? json_object_get_string(entry) : "null";
        int64_t kind = 0;
        while (kind < names.count && strcmp(names.items[kind], name) != 0) kind++;
        if (kind == names.count) {
            return user_error(err, "%s has %s; in this family braid knows %s.", rule->key, name,
                              words_joined(arena, names, ", "));
        }
        halves.symbols[2 * i] = rule->blocks.symbols[kind];
    }
    return true;
}

static bool read_numbers(const ConfigRule *rule, Json *list, Halves halves, Error *err) {
    const int64_t first = rule->blocks.form == BLOCKS_LISTED_FROM_ONE, last = first + halves.count - 1;
    bool ok = json_object_is_type(list, json_type_array);
    for (size_t i = 0; ok && i < json_object_array_length(list); i++) {
        int64_t number = 0;
        ok = json_as_int(json_object_array_get_idx(list, i), &number) && number >= first && number <= last;
        if (ok) halves.symbols[2 * (number - first)] = rule->blocks.symbols[0];
    }
    return ok || user_error(err, "%s must be a list of blocks' numbers, from %lld to %lld.", rule->key,
                            (long long)first, (long long)last);
}

static bool read_count(Arena *arena, const ConfigRule *rule, const Json *config, Options *options, Error *err) {
    int64_t blocks = 0;
    if (!config_count(config, rule->key, MAX_BLOCKS, &blocks, err)) return false;
    char *pattern = ARENA_ARRAY(arena, char, 2 * blocks + 1);
    for (int64_t i = 0; i < 2 * blocks; i++) pattern[i] = rule->blocks.symbols[i % 2];
    return set_from_model(options, "hybrid-layer-pattern", pattern, err);
}

bool block_kinds_read(Arena *arena, const ConfigRule *rule, const Json *config, Options *options, Error *err) {
    const BlockForm form = rule->blocks.form;
    if (form == BLOCKS_COUNT) return read_count(arena, rule, config, options, err);
    char *pattern = arena_strdup(arena, options_text(options, "hybrid-layer-pattern"));
    const Halves halves = halves_of(pattern, rule->blocks.half);
    Json *stated = config_find(config, rule->key);
    bool ok;
    if (form == BLOCKS_NAMED) {
        ok = !stated || read_names(arena, rule, stated, halves, err);
    } else if (form == BLOCKS_LISTED || form == BLOCKS_LISTED_FROM_ONE) {
        ok = !stated || read_numbers(rule, stated, halves, err);
    } else {
        ok = read_number(rule, stated, halves, err);
    }
    return ok && set_from_model(options, "hybrid-layer-pattern", pattern, err);
}

/* The least number that gives exactly these symbols, or NULL. */
static Json *write_number(const BlockKinds *kinds, Halves halves) {
    for (int64_t n = kinds->form != BLOCKS_FIRST; n <= halves.count; n++) {
        int64_t i = 0;
        while (i < halves.count && halves.symbols[2 * i] == numbered_symbol(kinds, n, i, halves.count)) i++;
        if (i == halves.count) return json_object_new_int64(n);
    }
    return NULL;
}

/* A symbol that has no name is left out, so that the list is refused when it is read back. */
static Json *write_names(Arena *arena, const BlockKinds *kinds, Halves halves) {
    const StringList names = words_of(arena, kinds->names);
    Json *list = json_object_new_array();
    for (int64_t i = 0; i < halves.count; i++) {
        const char *known = strchr(kinds->symbols, halves.symbols[2 * i]);
        if (known) json_object_array_add(list, json_object_new_string(names.items[known - kinds->symbols]));
    }
    return list;
}

static Json *write_numbers(const BlockKinds *kinds, Halves halves) {
    Json *list = json_object_new_array();
    for (int64_t i = 0; i < halves.count; i++) {
        if (halves.symbols[2 * i] != kinds->symbols[0]) continue;
        json_object_array_add(list, json_object_new_int64(i + (kinds->form == BLOCKS_LISTED_FROM_ONE)));
    }
    return list;
}

void block_kinds_write(const ConfigRule *rule, const Json *description, Json *config) {
    Arena *arena = arena_new();
    const BlockKinds *kinds = &rule->blocks;
    const Halves halves =
        halves_of(arena_strdup(arena, json_get_string(description, "hybrid-layer-pattern")), kinds->half);
    Json *value;
    if (kinds->form == BLOCKS_COUNT) {
        value = json_object_new_int64(halves.count);
    } else if (kinds->form == BLOCKS_NAMED) {
        value = write_names(arena, kinds, halves);
    } else if (kinds->form == BLOCKS_LISTED || kinds->form == BLOCKS_LISTED_FROM_ONE) {
        value = write_numbers(kinds, halves);
    } else {
        value = write_number(kinds, halves);
    }
    if (value) config_put(config, rule->key, value);
    arena_free(arena);
}
