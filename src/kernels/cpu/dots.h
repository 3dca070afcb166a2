/* Products whose rows do not depend on each other, to the last bit. */
#pragma once

#include "kernels/cpu/rows.h"
#include "kernels/kernels.h"

/* c = a b^T or c += a b^T, on this thread and without the bias. It is `sgemm`, unless `rows_apart` (see Device): the
 * library picks its order of summation by the number of rows, so braid's own code runs then. */
void multiply_rows(const Matmul *product, bool rows_apart) PER_ISA(multiply_rows);
