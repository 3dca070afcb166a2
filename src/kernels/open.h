/* The choice of a back end by name. */
#pragma once

#include "kernels/device.h"

C_LINKAGE_BEGIN

/* `kind` is "cpu", "cuda", "reference", or "auto": cuda if a GPU is present, else cpu. A GPU that is present but
 * cannot be opened is an error. The caller closes the device. */
Device *device_open(const char *kind, const DeviceRequest *request, Error *err);

C_LINKAGE_END
