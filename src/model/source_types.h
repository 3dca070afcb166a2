/* The dtypes that a model's weights were read in, for an export under other names that is to keep them. */
#pragma once

#include "model/model.h"

/* By the parameters' names. Lives as long as `arena`. */
const Json *source_types(Arena *arena, const Model *model);

/* The type of the parameter that `tensor` is made of; bf16 if it was quantised, and the tensor's own if it is fresh. */
const char *source_type(const Json *types, const MappedTensor *tensor);

/* That of the word embedding. */
const char *usual_source_type(const Json *types);
