#include "report/page.h"

#include <string.h>

#include "base/embedded.h"
#include "layers/layer.h"

/* Inside a script element only "<" can end the text, and JSON has it only within strings. */
static void write_data(FILE *stream, const char *text) {
    while (*text) {
        const size_t length = strcspn(text, "<");
        fwrite(text, 1, length, stream);
        if (text[length]) fputs("\\u003c", stream);
        text += length + (text[length] != '\0');
    }
}

/* In index.html, {{NAME}} stands for the file of that name beside it, and {{data}} for the data. */
static void fill_template(FILE *stream, Arena *arena, const char *data) {
    const char *text = embedded_text("report/page/index.html");
    for (const char *open; (open = strstr(text, "{{"));) {
        const char *name = arena_strndup(arena, open + 2, strcspn(open + 2, "}"));
        fwrite(text, 1, (size_t)(open - text), stream);
        if (strcmp(name, "data") == 0) {
            write_data(stream, data);
        } else {
            fputs(embedded_text(path_join(arena, "report/page", name)), stream);
        }
        text = open + strlen(name) + strlen("{{}}");
    }
    fputs(text, stream);
}

static Json *layer_titles(void) {
    Json *titles = json_object_new_object();
    for (const LayerKind *const *kind = layer_kinds; *kind; kind++)
        json_set_text(titles, (char[]){(*kind)->symbol, '\0'}, (*kind)->title);
    return titles;
}

bool page_write(Arena *arena, const char *path, const char *title, Json *runs, Error *err) {
    Json *data = json_owned(arena, json_object_new_object());
    if (title) json_set_text(data, "title", title);
    json_set_text(data, "version", BRAID_VERSION);
    json_object_object_add(data, "layer_titles", layer_titles());
    json_object_object_add(data, "runs", json_object_get(runs));
    const char *text = json_line(data);
    if (!text) return user_error(err, "these runs need a page of over 2 GB.\nCompare fewer at a time.");

    Output *output = directory_create(path_parent(arena, path), err) ? output_open(arena, path, err) : NULL;
    if (!output) return false;
    fill_template(output->stream, arena, text);
    return output_commit(output, err);
}
