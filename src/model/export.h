/* Writing a model's weights. */
#pragma once

#include "model/model.h"

/* Writes a Hugging Face directory: as its origin was, or as the first family that it fits, or else with the model_type
 * "braid". It appears whole or not at all, and replaces what was at `directory`. */
bool model_export(Model *model, const char *directory, Error *err);

/* The same for the adapters alone, in PEFT's format. */
bool model_export_adapter(Model *model, const char *directory, Error *err);

/* Writes a run's results into its directory: hf/, and if the model has adapters, adapter/. */
bool model_export_run(Model *model, const char *run_directory, Error *err);

/* The family's files that an export follows: the model's origin, or those of the first family that it fits, or NULL. */
const Origin *model_export_origin(Arena *arena, const Model *model);

/* The model's config.json in braid's own form. It lives as long as `arena`. */
Json *model_own_config(Arena *arena, const Model *model);

/* Writes the model's part of a checkpoint into an existing directory: fp32 weights under Megatron's names, and all else
 * that loading and exporting it need. Of a model with adapters it writes only those, as PEFT does. */
bool model_save(Model *model, const char *directory, Error *err);

/* Writes the gradients, but for MTP's, in fp32, under the names and shapes that the model was read with. */
bool model_save_gradients(Model *model, const char *path, Error *err);
