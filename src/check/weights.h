/* The weights that checks run on. A zero, a gain of 1, a tiny matrix or a state that decays at once would each hide
 * some fault, so such tensors are stirred: given values of the size that training leaves. */
#pragma once

#include "check/subject.h"

typedef enum Stirring {
    STIR_ADAPTERS,
    STIR_FRESH, /* also what was not loaded */
    STIR_ALL,   /* also what was loaded, where it would hide a fault */
} Stirring;

/* Gives a placed subject the model's own weights, where it has some and they fit, and else fresh ones. Returns words
 * that say which, or NULL. They live as long as `arena`. */
const char *weights_prepare(Arena *arena, const Subjects *subjects, const Subject *subject, Model *model,
                            Stirring stirring, Error *err);

/* A whole array of a parameter, in `arena`; or NULL. */
float *weights_read(Arena *arena, const Model *model, const Param *param, ParamArray array, Error *err);

/* Between two models with the same parameters. */
bool weights_copy(const Model *from, Model *to, bool with_adapters, Error *err);

/* Moves the embeddings of a row's tokens by about one rounding of an activation, until `arena` is freed. Every later
 * rounding then falls differently, so the change in a result shows how much of it is noise. */
bool weights_nudge(Arena *arena, Model *model, const Row *row, uint64_t trial, Error *err);
