/* LoRA on a model: choosing the linear maps, and reading and writing PEFT's adapter directories. The operations apply
 * the adapters (graph/adapters.h), and any file of the model's weights gets them merged (model/weight_map.h). */
#pragma once

#include "model/model.h"

/* Beside PEFT's files: the base's description, as a config.json of braid's, and how its weights were drawn. */
#define LORA_BASE_FILE "braid_base.json"

bool is_adapter_directory(Arena *arena, const char *path);

/* Opens model->source. If `name` is an adapter, that is the model under it, and model->lora holds the adapter. */
bool lora_open_source(Model *model, const Options *options, const char *name, HubFiles files, Error *err);

/* Declares the adapters that the model's adapter directory or else the options ask for, if any. */
bool lora_attach(Model *model, const Options *options, Error *err);

/* Gives the adapters their first values: fresh ones, or those of the model's adapter directory. */
bool lora_load_weights(Model *model, Error *err);

/* Replaces the adapters' values by those of a directory that lora_save wrote for the same adapters. */
bool lora_restore(Model *model, const char *directory, Error *err);

/* Writes PEFT's files into an existing directory. */
bool lora_save(Model *model, const char *directory, Error *err);

/* Writes one array of the adapters as PEFT's adapter_model.safetensors has their values. */
bool lora_save_array(Model *model, ParamArray array, const char *path, Error *err);
