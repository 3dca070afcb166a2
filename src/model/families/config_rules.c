#include "model/families/config_rules.h"

static bool is_end(const ConfigRule *rule) {
    return !rule->key && !rule->option && !rule->codec && !rule->include;
}

bool set_from_model(Options *options, const char *name, const char *text, Error *err) {
    return options_set(options, name, text, SOURCE_MODEL, err);
}

bool config_count(const Json *config, const char *key, int64_t limit, int64_t *value, Error *err) {
    const Json *stated = json_get(config, key);
    if ((stated && !json_as_int(stated, value)) || *value < 1 || *value > limit) {
        return user_error(err, "%s must be a whole number from 1 to %lld.", key, (long long)limit);
    }
    return true;
}

static bool read_rule(const ConfigRule *rule, const Json *config, Options *options, Error *err) {
    Json *stated = rule->key ? json_get(config, rule->key) : NULL;
    const char *text = stated ? json_object_get_string(stated) : rule->value;
    if (!text) return true;
    if (!rule->option) {
        if (strcmp(text, rule->value) == 0) return true;
        return user_error(err, "%s is %s, but braid can honour only %s in this family.", rule->key, text, rule->value);
    }
    if (rule->negated && strcmp(text, "true") == 0) {
        text = "false";
    } else if (rule->negated && strcmp(text, "false") == 0) {
        text = "true";
    }
    if (set_from_model(options, rule->option, text, err)) return true;
    return error_context(err, "%s", rule->key ? rule->key : rule->option);
}

bool config_rules_read(Arena *arena, const ConfigRule *rules, const Json *config, Options *options, Error *err) {
    bool ok = true;
    for (const ConfigRule *rule = rules; ok && !is_end(rule); rule++) {
        if (rule->include) {
            ok = config_rules_read(arena, rule->include, config, options, err);
        } else if (rule->codec) {
            ok = rule->codec->read(arena, config, options, err);
        } else {
            ok = read_rule(rule, config, options, err);
        }
    }
    return ok;
}

/* A rule's `value` as JSON: a number or a truth value if it reads as one, else a string. */
static Json *literal(const char *text) {
    Error not_json;
    Json *value = json_parse(text, strlen(text), NULL, &not_json);
    return value ? value : json_object_new_string(text);
}

static void write_rule(const ConfigRule *rule, const Json *description, Json *config) {
    Json *value = rule->option ? json_object_get(json_get(description, rule->option)) : literal(rule->value);
    if (value && rule->negated) {
        const bool truth = json_object_get_boolean(value);
        json_object_put(value);
        value = json_object_new_boolean(!truth);
    }
    if (value) json_object_object_add(config, rule->key, value);
}

void config_rules_write(const ConfigRule *rules, const Json *description, Json *config) {
    for (const ConfigRule *rule = rules; !is_end(rule); rule++) {
        if (rule->include) config_rules_write(rule->include, description, config);
        if (rule->codec) rule->codec->write(description, config);
        if (rule->key) write_rule(rule, description, config);
    }
}

Options *family_read_config(Arena *arena, const Family *family, const Json *config, Error *err) {
    if (json_get(config, "quantization_config")) {
        error_set(err, ERROR_USER, "it has a quantization_config, and braid reads only unquantised weights.");
        return NULL;
    }
    const Json *text_config = family->wrapper_type ? json_get(config, "text_config") : NULL;
    Options *options = options_new(arena);
    if (!config_rules_read(arena, family->config, text_config ? text_config : config, options, err)) return NULL;

    /* The head belongs to the wrapper, so the wrapper's word on it counts. */
    static const ConfigRule head = {"tie_word_embeddings", "untie-embeddings-and-output-weights", .negated = true};
    return read_rule(&head, config, options, err) ? options : NULL;
}

Json *family_write_config(Arena *arena, const Family *family, const ModelConfig *model) {
    Json *config = json_owned(arena, json_object_new_object()), *architectures = json_object_new_array();
    json_object_array_add(architectures, json_object_new_string(family->architecture));
    json_object_object_add(config, "architectures", architectures);
    json_object_object_add(config, "model_type", json_object_new_string(family->model_type));
    config_rules_write(family->config, model->description, config);
    return config;
}
