#include "base/embedded.h"

#include <string.h>

#include "base/common.h"

const char *embedded_text(const char *path) {
    const EmbeddedFile *file = embedded_files;
    while (file->path && strcmp(file->path, path) != 0) file++;
    REQUIRE(file->path);
    return file->text;
}
