/* Records that are tokens already: "input_ids", and the masks and routes beside them. */
#pragma once

#include "data/encode.h"

/* Fills the fragment's ids, length, mask and routes, and notes the keys that it ignores. Padding is left out. */
bool given_ids_read(Arena *arena, const Encoding *encoding, Json *record, Fragment *fragment, Error *err);

/* Whether the record has "input_ids" and one of the masks of transformers and TRL. */
bool given_ids_have_foreign_mask(const Json *record);
