#include "model/names.h"

#include <string.h>

const char *name_without(const char *name, const char *prefix) {
    while (text_starts_with(name, prefix)) name += strlen(prefix);
    return name;
}

const char *name_replaced(Arena *arena, const char *name, const char *from, const char *to) {
    const char *found = strstr(name, from);
    return found ? arena_printf(arena, "%.*s%s%s", (int)(found - name), name, to, found + strlen(from)) : name;
}
