/* A generation's settings, from the options and the model's files. */
#include <stdlib.h>

#include "generate/generator.h"
#include "model/end_tokens.h"

bool generation_read_stops(Arena *arena, const Model *model, const Options *options, const char *strings_name,
                           const char *tokens_name, Generation *generation, Error *err) {
    generation->stop_strings = options_list(options, strings_name);
    if (string_list_has(generation->stop_strings, ""))
        return user_error(err, "--%s has an empty string, which would stop at once.\nLeave it out.", strings_name);
    const StringList ids = options_list(options, tokens_name);
    for (int64_t i = 0; i < ids.count; i++) {
        char *end;
        const long long id = strtoll(ids.items[i], &end, 10);
        if (end == ids.items[i] || *end != '\0' || id < 0 || id >= model->config->vocabulary) {
            return user_error(err, "--%s has '%s', but the model's ids are 0 to %lld.", tokens_name, ids.items[i],
                              (long long)model->config->vocabulary - 1);
        }
        LIST_PUSH(arena, generation->stop_tokens, (int32_t)id);
    }
    return true;
}

bool generation_check_layout(const Options *options, Error *err) {
    const int64_t stages = options_int(options, "pipeline-model-parallel-size");
    const int64_t context = options_int(options, "context-parallel-size");
    if (stages == 1 && context == 1) return true;
    return user_error(err,
                      "--%s-size is %lld, but sampling runs on data, tensor and expert ranks only.\n"
                      "The same processes can run with --pipeline-model-parallel-size 1 --context-parallel-size 1 "
                      "--tensor-model-parallel-size %lld --expert-model-parallel-size %lld.",
                      stages > 1 ? "pipeline-model-parallel" : "context-parallel",
                      (long long)(stages > 1 ? stages : context),
                      (long long)options_int(options, "tensor-model-parallel-size"),
                      (long long)options_int(options, "expert-model-parallel-size"));
}

bool generation_resolve(Arena *arena, const Model *model, const Options *options, Generation *generation, Error *err) {
    *generation = (Generation){
        .sampling = {options_number(options, "temperature"), options_int(options, "top-k"),
                     options_number(options, "top-p")},
        .seed = (uint64_t)options_int(options, "seed"),
        .returns_routes = options_switch(options, "return-routed-experts"),
        .max_new_tokens = options_int(options, "max-new-tokens"),
        .max_slots = options_int(options, "max-batch-size"),
    };
    return generation_check_layout(options, err) &&
           generation_read_stops(arena, model, options, "stop", "stop-token-ids", generation, err) &&
           (options_switch(options, "ignore-eos") || model_end_tokens(arena, model, &generation->end_tokens, err));
}
