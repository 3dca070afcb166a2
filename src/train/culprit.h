/* Which part of the model first produced a value that is not finite. Steps pay nothing for this: the work that failed
 * is done again, which gives the same bits, while every tensor that passes from one part to another is read on the
 * host. */
#pragma once

#include "model/model.h"

typedef struct Repetition {
    bool (*queue)(void *context, Error *err);
    void *context;
    bool bad_loss;      /* the scores themselves were not finite */
    bool has_gradients; /* it adds to the parameters' gradients, which the caller then clears */
} Repetition;

typedef struct Culprit {
    char name[160];        /* of a layer's scope, or of a parameter; empty if the repetition was finite */
    char description[256]; /* "the forward pass of decoder.layers.3 (attention)" */
} Culprit;

/* All ranks call it, and get the same answer. */
bool culprit_find(Model *model, const Repetition *repetition, Culprit *culprit, Error *err);
