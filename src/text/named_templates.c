#include "text/named_templates.h"

#include <string.h>

#include "base/log.h"
#include "text/utf8.h"

enum { LONGEST_NAME = 200 };

static const char folder_name[] = "additional_chat_templates", extension[] = ".jinja";

Json *named_templates_read(Arena *arena, const char *directory, Error *err) {
    Json *templates = json_owned(arena, json_object_new_object());
    const char *folder = path_join(arena, directory, folder_name);
    StringList files = {0};
    if (path_is_directory(folder) && !directory_list(arena, folder, &files, err)) return NULL;
    for (int64_t i = 0; i < files.count; i++) {
        const char *file = files.items[i], *path = path_join(arena, folder, file);
        if (file[0] == '.' || !text_ends_with(file, extension) || path_is_directory(path)) continue;
        Bytes text;
        if (!read_valid_text(arena, path, &text, err)) return NULL;
        const char *name = arena_strndup(arena, file, strlen(file) - strlen(extension));
        json_object_object_add(templates, name, json_new_bytes(text));
    }
    return templates;
}

/* A name from a tokenizer_config.json may be any text. */
static bool write_template(Arena *arena, const char *folder, const char *name, Bytes text, Error *err) {
    if (name[0] == '\0' || name[0] == '.' || strchr(name, '/') || strlen(name) > LONGEST_NAME) {
        log_warning("the chat template \"%.60s\" is not saved, since no file can have its name.", name);
        return true;
    }
    const char *path = arena_printf(arena, "%s/%s%s", folder, name, extension);
    return directory_create(folder, err) && file_write(path, text.data, text.size, err);
}

bool named_templates_write(Json *templates, const char *directory, Error *err) {
    Arena *arena = arena_new();
    const char *folder = path_join(arena, directory, folder_name);
    bool ok = path_remove(folder, err);
    if (templates) {
        json_object_object_foreach(templates, name, text) {
            ok = ok && write_template(arena, folder, name, json_bytes(text), err);
        }
    }
    arena_free(arena);
    return ok;
}
