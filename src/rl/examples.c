#include "rl/examples.h"

#include <stdlib.h>

#include "comm/exchange.h"

bool examples_open(Arena *arena, Trainer *t, Error *err) {
    const Run *run = t->run;
    const char *save = options_text(run->options, "save");
    if (!save || options_int(run->options, "log-responses") == 0) return true;
    const bool writes = run->model->mesh->rank == 0;
    if (writes) t->examples = metrics_open(arena, path_join(arena, save, EXAMPLES_FILE), run->position.iteration, err);
    return host_agree(mesh_group(run->model->mesh, AXES_ALL), !writes || t->examples, err);
}

/* Without a tokenizer, the ids in decimal. */
static Json *text_of(Arena *arena, const Tokenizer *tokenizer, const int32_t *ids, int64_t count) {
    if (tokenizer) return json_new_bytes(tokenizer_decode(tokenizer, arena, &(TextDecoder){0}, ids, count, true));
    char *text = arena_alloc(arena, (size_t)count * sizeof " 2147483647" + 1), *end = text;
    for (int64_t i = 0; i < count; i++) end += snprintf(end, sizeof " 2147483647", i > 0 ? " %d" : "%d", ids[i]);
    return json_object_new_string(text);
}

static int compare_best_first(const void *a, const void *b) {
    const double first = ((const Sample *)a)->reward, second = ((const Sample *)b)->reward;
    return (first < second) - (first > second);
}

bool examples_append(Arena *arena, const Trainer *t, const Rollout *rollout, Error *err) {
    if (!t->examples) return true;
    const Tokenizer *tokenizer = t->run->model->tokenizer;
    const int64_t size = t->source.group_size, count = min_i64(size, options_int(t->run->options, "log-responses"));
    Sample *group = arena_copy(arena, rollout->samples.items, (size_t)size * sizeof *group);
    qsort(group, (size_t)size, sizeof *group, compare_best_first);

    Json *responses = json_object_new_array();
    for (int64_t i = 0; i < count; i++) {
        const Sample *s = &group[i * (size - 1) / max_i64(count - 1, 1)];
        Json *response = json_object_new_object();
        json_object_object_add(response, "text",
                               text_of(arena, tokenizer, s->ids + s->prompt_length, s->response_length));
        json_set_int(response, "tokens", s->response_length);
        json_set_number(response, "reward", s->reward);
        json_object_array_add(responses, response);
    }
    const int64_t iteration = t->run->position.iteration;
    Json *line = json_owned(arena, json_object_new_object());
    json_set_int(line, "format_version", EXAMPLES_VERSION);
    json_set_int(line, "iteration", iteration);
    json_set_int(line, "rollout", iteration / t->steps);
    json_object_object_add(line, "prompt", text_of(arena, tokenizer, group->ids, group->prompt_length));
    json_object_object_add(line, "label", json_object_get(prompts_at(t->source.prompts, group->group)->label));
    json_object_object_add(line, "responses", responses);
    return metrics_append(t->examples, line, err);
}
