/* Products of a few rows, and those whose rows must have the same bits however many there are (see Device). */
#pragma once

#include "kernels/cpu/rows.h"
#include "kernels/kernels.h"

/* c = a b^T or c += a b^T, on this thread and without the bias. */
void multiply_by_dots(const Matmul *product) PER_ISA(multiply_by_dots);
