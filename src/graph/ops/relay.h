/* The scan on a context rank under --linear-cp-mode chunkwise: it scans its own tokens, and only states travel. */
#pragma once

#include "graph/ops/batch.h"

/* A node whose operands begin with `settings`. The caller binds that Scan as it would without context ranks, but to
 * relayed borders. A `final_state`, if it wants one, has RELAY_SLOTS more slots than the batch. */
Node *relay_node(Scope *s, const Scan *settings, const Batch *batch);
