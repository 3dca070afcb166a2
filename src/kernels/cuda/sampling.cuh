/* The sampling functions of the CUDA table. */
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/operands/sampling.h"

void cuda_draw_tokens(Launch *launch, const DrawTokens *op);
void cuda_copy_slots(Launch *launch, const CopySlots *op);
