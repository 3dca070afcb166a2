/* cuBLASLt, opened at the first product. */
#pragma once

#include "kernels/cuda/launch.cuh"

/* No dimension of `op` is 0. Returns whether the bias was added too, which not every algorithm can do. */
bool library_matmul(Launch *launch, const Matmul &op);

/* Frees what library_matmul has opened and cached. Takes NULL. */
void matmul_library_close(MatmulLibrary *library);
