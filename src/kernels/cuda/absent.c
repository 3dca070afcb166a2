/* Stands in for the CUDA back end in a build without it. */
#include "kernels/device.h"

Device *cuda_device_open(const DeviceRequest *request, Error *err) {
    error_set(err, ERROR_USER,
              "this braid was built without CUDA.\n"
              "Use the CPU, or build again with the CUDA toolkit's nvcc on the PATH and -DBRAID_CUDA=ON.");
    return NULL;
}

bool cuda_device_present(void) {
    return false;
}
