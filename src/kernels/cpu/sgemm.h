/* The matrix product of a library: oneDNN on x86-64, and CBLAS elsewhere. */
#pragma once

#include "base/error.h"
#include "kernels/operands/dense.h"

/* Opens the library. It must have succeeded before the first product. */
bool sgemm_load(Error *err);

/* The product, without its bias, on the calling thread. Call it from a task, where the library starts no threads. */
void sgemm(const Matmul *product);
