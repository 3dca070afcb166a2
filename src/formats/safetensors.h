/* safetensors files: an 8-byte length, a JSON header, then the tensors' bytes. */
#pragma once

#include "base/file.h"
#include "formats/stored.h"

/* Adds the tensors of one file to `set`, which starts zeroed. They are mapped for as long as `arena` lives. */
bool safetensors_read(Arena *arena, const char *path, TensorSet *set, Error *err);

/* Reads model.safetensors, or the shards that model.safetensors.index.json lists. With neither, `set` stays empty. */
bool safetensors_read_directory(Arena *arena, const char *directory, TensorSet *set, Error *err);

/* The bytes that a file of these tensors begins with. `offsets` gets where each tensor's bytes belong in that file. */
Bytes safetensors_header(Arena *arena, const TensorSet *set, int64_t *offsets);
