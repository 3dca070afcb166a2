/* What the devices that compute in the host's memory share. */
#pragma once

#include "kernels/device.h"

C_LINKAGE_BEGIN

/* Those requested, or else the cores of the affinity mask, or OMP_NUM_THREADS if that is fewer. */
int host_threads(const DeviceRequest *request);

/* The bytes that this process may still take, within the limits of its control groups. */
size_t host_free_memory(void);

/* A device whose work is done by the time each call returns. `kind` and `kernels` must outlive it. Never NULL.
 * Kernels pass `device->threads` to OpenMP themselves: no global setting is changed. */
Device *host_device_open(const char *kind, const Kernels *kernels, const DeviceRequest *request);

C_LINKAGE_END
