#include "model/families/config_rules.h"

enum { MAX_KEY_BYTES = 96 };

static bool is_end(const ConfigRule *rule) {
    return !rule->key && !rule->option && !rule->codec && !rule->include;
}

bool set_from_model(Options *options, const char *name, const char *text, Error *err) {
    return options_set(options, name, text, SOURCE_MODEL, err);
}

bool set_count_from_model(Options *options, const char *name, int64_t count, Error *err) {
    char text[sizeof "-9223372036854775808"];
    snprintf(text, sizeof text, "%lld", (long long)count);
    return set_from_model(options, name, text, err);
}

/* Copies the start of `key`, up to a dot or a space, and returns what follows. */
static const char *take_part(const char *key, char part[MAX_KEY_BYTES]) {
    const size_t length = strcspn(key, ". ");
    snprintf(part, MAX_KEY_BYTES, "%.*s", (int)length, key);
    return key + length;
}

static Json *find_first_spelling(const Json *config, const char *key) {
    char part[MAX_KEY_BYTES];
    const char *rest = take_part(key, part);
    Json *value = json_get(config, part);
    return *rest == '.' ? find_first_spelling(value, rest + 1) : value;
}

/* `key` from the spelling that is present; from the first if none is. */
static const char *present_spelling(const Json *config, const char *key) {
    for (const char *spelling = key; *spelling; spelling += strspn(spelling, " ")) {
        if (find_first_spelling(config, spelling)) return spelling;
        spelling += strcspn(spelling, " ");
    }
    return key;
}

Json *config_find(const Json *config, const char *key) {
    return find_first_spelling(config, present_spelling(config, key));
}

bool config_is_null(const Json *config, const char *key) {
    Json *value;
    return json_object_object_get_ex(config, key, &value) && !value;
}

void config_put(Json *config, const char *key, Json *value) {
    char part[MAX_KEY_BYTES];
    const char *rest = take_part(key, part);
    if (*rest != '.') {
        json_object_object_add(config, part, value);
        return;
    }
    if (!json_get(config, part)) json_object_object_add(config, part, json_object_new_object());
    config_put(json_get(config, part), rest + 1, value);
}

typedef struct KeyName {
    char text[MAX_KEY_BYTES];
} KeyName;

/* For messages. */
static KeyName key_name(const Json *config, const char *key) {
    KeyName name;
    const char *spelling = present_spelling(config, key);
    snprintf(name.text, sizeof name.text, "%.*s", (int)strcspn(spelling, " "), spelling);
    return name;
}

static bool read_whole_number(const Json *config, const char *key, int64_t least, int64_t limit, int64_t *value,
                              Error *err) {
    const Json *stated = config_find(config, key);
    if ((!stated || json_as_int(stated, value)) && *value >= least && *value <= limit) return true;
    return user_error(err, "%s must be a whole number from %lld to %lld.", key_name(config, key).text, (long long)least,
                      (long long)limit);
}

bool config_count(const Json *config, const char *key, int64_t limit, int64_t *value, Error *err) {
    return read_whole_number(config, key, 1, limit, value, err);
}

static bool read_product(const ConfigRule *rule, const Json *config, Options *options, Error *err) {
    int64_t count = 0, unit = 0;
    if (!read_whole_number(config, rule->key, 0, INT32_MAX, &count, err) ||
        !read_whole_number(config, rule->times, 0, INT32_MAX, &unit, err)) {
        return false;
    }
    if (count * unit == 0) return true;
    return set_count_from_model(options, rule->option, count * unit, err) ||
           error_context(err, "%s", key_name(config, rule->key).text);
}

static bool read_rule(const ConfigRule *rule, const Json *config, Options *options, Error *err) {
    Json *stated = rule->key ? config_find(config, rule->key) : NULL;
    const char *text = stated ? json_object_get_string(stated) : rule->value;
    if (!text) return true;
    const KeyName name = key_name(config, rule->key ? rule->key : rule->option);
    if (!rule->option) {
        if (strcmp(text, rule->value) == 0) return true;
        return user_error(err, "%s is %s, but braid can honour only %s in this family.", name.text, text, rule->value);
    }
    if (rule->negated && strcmp(text, "true") == 0) {
        text = "false";
    } else if (rule->negated && strcmp(text, "false") == 0) {
        text = "true";
    }
    return set_from_model(options, rule->option, text, err) || error_context(err, "%s", name.text);
}

bool config_rules_read(Arena *arena, const ConfigRule *rules, const Json *config, Options *options, Error *err) {
    bool ok = true;
    for (const ConfigRule *rule = rules; ok && !is_end(rule); rule++) {
        if (rule->include) {
            ok = config_rules_read(arena, rule->include, config, options, err);
        } else if (rule->codec) {
            ok = rule->codec->read(arena, config, options, err);
        } else if (rule->blocks.form) {
            ok = block_kinds_read(arena, rule, config, options, err);
        } else if (rule->times) {
            ok = read_product(rule, config, options, err);
        } else {
            ok = read_rule(rule, config, options, err);
        }
    }
    return ok;
}

bool config_rules_require(const ConfigRule *rules, const Json *config, const char *symbols, Error *err) {
    for (const ConfigRule *rule = rules; !is_end(rule); rule++) {
        if (rule->include && !config_rules_require(rule->include, config, symbols, err)) return false;
        const bool needed = rule->required && (!*rule->required || strpbrk(symbols, rule->required));
        if (!needed || config_find(config, rule->key)) continue;
        if (rule->nullable && config_is_null(config, rule->key)) continue;
        return user_error(err, "it has no %s, which this model needs.\nAdd the key.", key_name(config, rule->key).text);
    }
    return true;
}

/* A text as JSON: a number or a truth value if it reads as one, else a string. */
static Json *literal(const char *text) {
    Error not_json;
    Json *value = json_parse(text, strlen(text), NULL, &not_json);
    return value ? value : json_object_new_string(text);
}

/* NULL if the model has no value for the rule. */
static Json *written_value(const ConfigRule *rule, const Json *description, const Json *config) {
    if (!rule->option) return literal(rule->value);
    Json *value = json_get(description, rule->option);
    if (rule->times) {
        const int64_t unit = json_object_get_int64(config_find(config, rule->times));
        return unit > 0 ? json_object_new_int64(json_object_get_int64(value) / unit) : NULL;
    }
    if (value && rule->negated) return json_object_new_boolean(!json_object_get_boolean(value));
    if (json_object_is_type(value, json_type_string)) return literal(json_object_get_string(value));
    return json_object_get(value);
}

void config_rules_write(const ConfigRule *rules, const Json *description, Json *config) {
    for (const ConfigRule *rule = rules; !is_end(rule); rule++) {
        if (rule->include) {
            config_rules_write(rule->include, description, config);
        } else if (rule->codec) {
            if (rule->codec->write) rule->codec->write(description, config);
        } else if (rule->blocks.form) {
            block_kinds_write(rule, description, config);
        } else if (rule->key) {
            Json *value = written_value(rule, description, config);
            if (value || rule->nullable) config_put(config, rule->key, value);
        }
    }
}
