#include "base/library.h"

#include <dlfcn.h>
#include <string.h>

bool library_load(const Library *library, const LibrarySymbol *symbols, size_t count, Error *err) {
    void *handle = NULL;
    for (const char *const *file = library->files; *file && !handle; file++) {
        handle = dlopen(*file, RTLD_NOW | RTLD_LOCAL);
    }
    if (!handle) return system_error(err, "%s.\n%s", dlerror(), library->advice);
    for (size_t i = 0; i < count; i++) {
        void *address = dlsym(handle, symbols[i].name);
        if (!address) return system_error(err, "%s.\n%s", dlerror(), library->advice);
        memcpy(symbols[i].pointer, &address, sizeof address);
    }
    return true;
}
