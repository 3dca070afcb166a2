/* cuBLASLt, opened at the first product. */
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/operands/dense.h"

/* No dimension of `op` is 0. `bias` stands for its own: NULL, or aligned scratch of the type of c.
 * Returns whether it was added, which not every algorithm can do. */
bool library_matmul(Launch *launch, const Matmul &op, const void *bias);

/* Frees what library_matmul has opened and cached. Takes NULL. */
void matmul_library_close(MatmulLibrary *library);
