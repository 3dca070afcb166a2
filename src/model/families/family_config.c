/* A whole config.json, in and out. */
#include "model/families/config_rules.h"

static const Json *text_config(const FamilyFiles *files) {
    const Json *wrapped = files->family->wrapper_type ? json_get(files->config, "text_config") : NULL;
    return wrapped ? wrapped : files->config;
}

/* Empty if the model has none. */
static const char *text_or_empty(const Options *options, const char *name) {
    return options_has(options, name) ? options_text(options, name) : "";
}

/* transformers drops MTP's tensors and leaves the count, and some configs have no count: so the tensors decide. */
static bool count_depths(Arena *arena, const FamilyFiles *files, const Options *options, int64_t *depths, Error *err) {
    const MtpLayout *mtp = files->family->mtp;
    const int depth_layers = (int)strlen(text_or_empty(options, "mtp-hybrid-override-pattern"));
    if (!mtp || depth_layers == 0) return true;
    if (files->tensors.count > 0) {
        const int decoder_layers = (int)strlen(options_text(options, "hybrid-layer-pattern"));
        *depths = family_count_depths(arena, files, decoder_layers, depth_layers);
        return true;
    }
    const int limit = mtp_most_depths(mtp);
    Json *stated = config_find(text_config(files), mtp->count_key);
    if (!stated || (json_as_int(stated, depths) && *depths >= 0 && *depths <= limit)) return true;
    return user_error(err, "%s is %s, but braid can honour only 0 to %d in this family.", mtp->count_key,
                      json_line(stated), limit);
}

static bool read_mtp(Arena *arena, const FamilyFiles *files, Options *options, Error *err) {
    const MtpLayout *mtp = files->family->mtp;
    if (mtp && mtp->block && !set_from_model(options, "mtp-hybrid-override-pattern", mtp->block, err)) return false;
    int64_t depths = 0;
    if (!count_depths(arena, files, options, &depths, err)) return false;
    return set_count_from_model(options, "mtp-num-layers", depths, err) &&
           set_count_from_model(options, "mtp-stored-layers", depths, err);
}

static bool check_complete(Arena *arena, const FamilyFiles *files, const Options *options, Error *err) {
    const char *pattern = options_text(options, "hybrid-layer-pattern"), *unknown = strchr(pattern, '?');
    const bool has_mtp = options_int(options, "mtp-stored-layers") > 0;
    const char *symbols =
        arena_printf(arena, "%s%s", pattern, has_mtp ? options_text(options, "mtp-hybrid-override-pattern") : "");
    if (!config_rules_require(files->family->config, text_config(files), symbols, err)) return false;
    if (!unknown) return true;
    return user_error(err, "it does not say which kind of layer block %d has, counting from 0.\nAdd layer_types.",
                      (int)(unknown - pattern) / 2);
}

Options *family_read_config(Arena *arena, const FamilyFiles *files, Error *err) {
    /* The head belongs to the wrapper, so the wrapper's word on it counts. */
    static const ConfigRule head[] = {{"tie_word_embeddings", "untie-embeddings-and-output-weights", .negated = true},
                                      {0}};
    Options *options = options_new(arena);
    const bool ok = config_rules_read(arena, files->family->config, text_config(files), options, err) &&
                    config_rules_read(arena, head, files->config, options, err) &&
                    read_mtp(arena, files, options, err) && check_complete(arena, files, options, err);
    return ok ? options : NULL;
}

Json *family_write_config(Arena *arena, const Family *family, const ModelConfig *model) {
    Json *config = json_owned(arena, json_object_new_object()), *architectures = json_object_new_array();
    json_object_array_add(architectures, json_object_new_string(family->architecture));
    json_object_object_add(config, "architectures", architectures);
    json_set_text(config, "model_type", family->model_type);
    config_rules_write(family->config, model->description, config);
    if (family->mtp) config_put(config, family->mtp->count_key, json_object_new_int(model->mtp.stored_blocks));
    return config;
}
