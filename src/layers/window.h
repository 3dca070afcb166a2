/* Which attention layers have a sliding window, and how wide it is. */
#pragma once

#include "layers/layer.h"

/* How many keys a query of this layer sees, its own among them; 0: the whole document. */
int64_t window_configure(Settings *settings, LayerPlace place);
