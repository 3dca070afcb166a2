#include "fuzz/targets.h"

#include <stdlib.h>
#include <string.h>

#include "options/table.h"

const Target *target_named(const char *name) {
    const Target *const tables[] = {data_targets, model_targets, option_targets, text_targets};
    for (size_t i = 0; i < COUNT(tables); i++) {
        for (const Target *target = tables[i]; target->name; target++) {
            if (strcmp(target->name, name) == 0) return target;
        }
    }
    return NULL;
}

bool target_run(const Target *target, Bytes input, const char *directory, Error *err) {
    /* No input may start a download, or reach the user's cache. */
    setenv("HF_HUB_OFFLINE", "1", 1);
    setenv("HF_HUB_CACHE", directory, 1);
    REQUIRE(path_remove(directory, err) && directory_create(directory, err));
    *err = (Error){0};
    Trial trial = {arena_new(), input, directory, err};
    const bool ok = target->read(&trial);
    arena_free(trial.arena);
    REQUIRE(ok || (err->kind != ERROR_NONE && err->message[0]));
    return ok;
}

Bytes take_part(Trial *t) {
    const Bytes rest = t->input;
    const char *mark = memmem(rest.data, rest.size, PART_MARK, strlen(PART_MARK));
    const size_t size = mark ? (size_t)(mark - rest.data) : rest.size, taken = size + (mark ? strlen(PART_MARK) : 0);
    t->input = (Bytes){rest.data + taken, rest.size - taken};
    return (Bytes){arena_copy(t->arena, rest.data, size), size}; /* so that reading past its end is seen */
}

const char *take_text(Trial *t) {
    const Bytes part = take_part(t);
    return arena_strndup(t->arena, part.data, strnlen(part.data, part.size));
}

/* Unlike file_write, it does not wait for the disk. */
const char *put_file(const Trial *t, const char *name, Bytes content) {
    const char *path = path_join(t->arena, t->directory, name);
    REQUIRE(directory_create(path_parent(t->arena, path), t->err));
    FILE *file = fopen(path, "wbe");
    REQUIRE(file && fwrite(content.data, 1, content.size, file) == content.size && fclose(file) == 0);
    return path;
}

const char *put_part(Trial *t, const char *name) {
    return put_file(t, name, take_part(t));
}

const char *put_copy(const Trial *t, const char *name, const char *source) {
    Bytes content;
    REQUIRE(file_map(t->arena, source, &content, t->err));
    return put_file(t, name, content);
}

Options *trial_options(const Trial *t, const char *pairs) {
    Options *options = options_new(t->arena);
    const StringList words = words_of(t->arena, pairs);
    for (int64_t i = 0; i + 1 < words.count; i += 2) {
        REQUIRE(options_set(options, words.items[i], words.items[i + 1], SOURCE_FLAG, t->err));
    }
    return options;
}
