/* Writing a model's weights. */
#pragma once

#include "model/model.h"

/* Writes a Hugging Face directory: as its origin was, or as the first family that it fits, or else with the model_type
 * "braid". It appears whole or not at all, and replaces what was at `directory`. */
bool model_export(Model *model, const char *directory, Error *err);

/* Writes the model's part of a checkpoint into an existing directory: fp32 weights under Megatron's names, and all else
 * that loading and exporting it need. */
bool model_save(Model *model, const char *directory, Error *err);

/* Writes the gradients, but for MTP's, in fp32, under the names and shapes that the model was read with. */
bool model_save_gradients(Model *model, const char *path, Error *err);
