/* What flash_forward does for Owner::DECODED_HEADS. */
#pragma once

#include "kernels/cuda/attention_jobs.cuh"

void flash_decode(Launch *launch, const Attention &op, const DecodedParts &parts);
