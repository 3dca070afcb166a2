#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/cpu/sgemm.h"
#include "kernels/host.h"
#include "kernels/kernels.h"

/* table.c, compiled for each. */
extern const Kernels cpu_kernels_baseline, cpu_kernels_avx2, cpu_kernels_avx512;

typedef struct InstructionSet {
    const char *name;
    const Kernels *kernels;
} InstructionSet;

enum { MOST_SETS = 3 };

/* Those that this processor runs, fastest first. */
static int usable_sets(InstructionSet sets[MOST_SETS]) {
    int count = 0;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512bw")) {
        sets[count++] = (InstructionSet){"avx512", &cpu_kernels_avx512};
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        sets[count++] = (InstructionSet){"avx2", &cpu_kernels_avx2};
    }
#endif
    sets[count++] = (InstructionSet){"baseline", &cpu_kernels_baseline};
    return count;
}

static bool choose_set(InstructionSet *chosen, Error *err) {
    InstructionSet sets[MOST_SETS];
    const int count = usable_sets(sets);
    const char *wanted = getenv("BRAID_CPU_ISA");
    char names[64] = "";
    for (int i = 0; i < count; i++) {
        *chosen = sets[i];
        if (!wanted || !*wanted || strcmp(wanted, sets[i].name) == 0) return true;
        snprintf(names + strlen(names), sizeof names - strlen(names), "%s%s", i ? ", " : "", sets[i].name);
    }
    return user_error(err,
                      "BRAID_CPU_ISA is \"%s\", but this processor runs only: %s.\nName one of those, or unset it.",
                      wanted, names);
}

Device *cpu_device_open(const DeviceRequest *request, Error *err) {
    InstructionSet set = {0};
    if (!choose_set(&set, err)) return NULL;
    if (!request->measure_only && !sgemm_load(err)) return NULL;
    Device *device = host_device_open("cpu", set.kernels, request);
    const size_t length = strlen(device->description);
    snprintf(device->description + length, sizeof device->description - length, ", %s", set.name);
    return device;
}
