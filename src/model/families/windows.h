/* Sliding windows in a config. The rules `marks` describe the blocks as those of a pattern do, but give the mixer of a
 * block the symbol 1 if it has the window, and 0 if not. */
#pragma once

#include "model/families/common.h"

/* Sets nothing if no block has the window, unless `always`. `keys` serves if sliding_window is absent. */
bool windows_read(Arena *arena, const ConfigRule *marks, const Json *config, int64_t keys, bool always,
                  Options *options, Error *err);
void windows_write(const ConfigRule *marks, const Json *description, Json *config);

/* use_sliding_window, sliding_window, and max_window_layers or layer_types. */
extern const ConfigCodec qwen_windows_codec;
