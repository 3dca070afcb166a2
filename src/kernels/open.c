#include "kernels/open.h"

#include <string.h>

Device *device_open(const char *kind, const DeviceRequest *request, Error *err) {
    if (strcmp(kind, "auto") == 0) kind = cuda_device_present() ? "cuda" : "cpu";
    if (strcmp(kind, "cpu") == 0) return cpu_device_open(request, err);
    if (strcmp(kind, "cuda") == 0) return cuda_device_open(request, err);
    if (strcmp(kind, "reference") == 0) return reference_device_open(request, err);
    error_set(err, ERROR_USER, "there is no device called \"%s\".\nChoose auto, cpu, cuda or reference.", kind);
    return NULL;
}
