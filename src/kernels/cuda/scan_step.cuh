/* The recurrent mixers' kernels for a batch in which every document has one token. Each returns false, and does
 * nothing, for any other batch or for sizes that it does not take. */
#pragma once

#include "kernels/cuda/scan.cuh"

bool scan_step(Launch *launch, const Scan &op);
bool short_conv_step(Launch *launch, const ShortConv &op);
