/* The grammar of --hybrid-layer-pattern: a letter for each layer, and "|" between pipeline stages. */
#pragma once

#include "layers/settings.h"

/* The layers' symbols, each that of a known kind; or NULL, with the settings failed. Without a pattern,
 * --num-layers N means N transformer blocks. */
const char *pattern_resolve(Settings *settings);
