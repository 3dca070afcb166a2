/* Under -DBRAID_RACECHECK_ONCE=ON every launch comes through here. racecheck takes from 7 ms to seconds over each, and
 * pytest's cases make over a million. So where BRAID_TEST_SEEN names a folder, the launches of a kernel at one shape of
 * block, after the first in any process, lie in the NVTX range "repeat", which racecheck is told to leave out. */
#include <cstdio>
#include <cstdlib>
#include <nvtx3/nvToolsExt.h>
#include <set>
#include <string>
#include <tuple>
#include <unistd.h>

#include "kernels/device.h"

extern "C" {
cudaError_t real_launch(const cudaLaunchConfig_t *, const void *, void **) __asm__("__real_cudaLaunchKernelExC");
cudaError_t marked_launch(const cudaLaunchConfig_t *, const void *, void **) __asm__("__wrap_cudaLaunchKernelExC");
Device *real_open(const DeviceRequest *request, Error *err) __asm__("__real_cuda_device_open");
Device *unrecorded_open(const DeviceRequest *request, Error *err) __asm__("__wrap_cuda_device_open");
}

static const char *const folder = getenv("BRAID_TEST_SEEN");

/* The launch's file in the folder, if this call made it; else NULL. A kernel's name may be too long for a file's. */
static FILE *claim(const void *kernel, dim3 block) {
    static std::set<std::tuple<const void *, unsigned, unsigned, unsigned>> tried;
    if (!tried.emplace(kernel, block.x, block.y, block.z).second) return nullptr;
    const char *name = nullptr;
    if (cudaFuncGetName(&name, kernel) != cudaSuccess) return nullptr; /* the launch will fail too */
    char path[4096];
    snprintf(path, sizeof path, "%s/%zx-%ux%ux%u", folder, std::hash<std::string>()(name), block.x, block.y, block.z);
    FILE *file = fopen(path, "wxe");
    REQUIRE(file || access(path, F_OK) == 0);
    return file;
}

/* A file gets its kernel's name once the launch has ended, so an empty one shows a check that was cut short. */
cudaError_t marked_launch(const cudaLaunchConfig_t *config, const void *kernel, void **arguments) {
    if (!folder) return real_launch(config, kernel, arguments);
    FILE *file = claim(kernel, config->blockDim);
    if (!file) nvtxRangePushA("repeat");
    cudaError_t status = real_launch(config, kernel, arguments);
    if (!file) {
        nvtxRangePop();
        return status;
    }
    const char *name = nullptr;
    if (status == cudaSuccess) status = cudaStreamSynchronize(config->stream);
    if (status == cudaSuccess) status = cudaFuncGetName(&name, kernel);
    if (name) fprintf(file, "%s\n", name);
    fclose(file);
    return status;
}

/* A replay's launches could not be told apart. */
Device *unrecorded_open(const DeviceRequest *request, Error *err) {
    Device *device = real_open(request, err);
    if (device && folder) device->record = nullptr;
    return device;
}
