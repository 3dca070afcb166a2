/* The names of parameters that code outside the layers must know, and edits of names. */
#pragma once

#include "base/words.h"

/* The parameters of the decoder's layer N, or of MTP block N, are named this, then "N.". */
#define DECODER_PREFIX "decoder.layers."
#define MTP_PREFIX "mtp.layers."

#define WORD_EMBEDDING "embedding.word_embeddings.weight"
#define OUTPUT_LAYER "output_layer.weight"

/* What torch's wrappers put before a name, once for each. */
#define WRAPPER_PREFIX "module."

static inline bool name_is_in_mtp(const char *name) {
    return text_starts_with(name, MTP_PREFIX);
}

/* What follows any repeats of `prefix` at the start of `name`. */
const char *name_without(const char *name, const char *prefix);

/* `name` with `to` in place of its first `from`, if it has one. */
const char *name_replaced(Arena *arena, const char *name, const char *from, const char *to);
