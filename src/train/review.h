/* Shows every layer its statistics of a step, after the update: see LayerKind.review. */
#pragma once

#include "model/model.h"

bool review_layers(Model *model, const Options *options, int64_t real_tokens, bool updated, Json *metrics, Error *err);
