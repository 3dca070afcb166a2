/* The chunked scan's backward pass has two stages. scan_backward.c walks each document from its end, for the
 * gradients of the states and of U. With those, scan_gradients.c treats every chunk alone. */
#pragma once

#include "kernels/cpu/scan_chunk.h"

/* On entry op->dv holds Z, the gradient of U. `d_inner_states` is laid out like the kept states. */
void scan_chunk_gradients(Launch *launch, const Scan *op, const float *d_inner_states) PER_ISA(scan_chunk_gradients);
