/* Turns each rank's statistics of a step into those of the whole step. */
#pragma once

#include "comm/mesh.h"
#include "graph/buffers.h"

/* After buffers_collect_statistics and the device's `wait`. Every rank then has every layer's, also of other stages.
 * Counts are summed over the ranks with other tokens. Other sums, of which only ratios mean anything, and maxima are
 * taken over the tensor ranks too. */
void statistics_share(BufferStore *store, Mesh *mesh);
