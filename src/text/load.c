#include "text/internal.h"

Tokenizer *tokenizer_load(Arena *arena, const char *path, Error *err) {
    error_set(err, ERROR_USER, "%s: tokenizer.json cannot be read yet.", path);
    return NULL;
}
