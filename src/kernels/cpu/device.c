#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "kernels/host.h"
#include "kernels/kernels.h"

/* table.c, compiled for each. */
extern const Kernels cpu_kernels_baseline, cpu_kernels_avx2, cpu_kernels_avx512;

/* An instruction set, or a method of making products. */
typedef struct Choice {
    const char *name;
    const Kernels *kernels;
    ProductMethod method;
} Choice;

/* Those that this processor runs, fastest first. */
typedef struct Choices {
    Choice items[4]; /* the last has no name */
} Choices;

static Choices usable_sets(void) {
    Choices sets = {0};
    int count = 0;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512bw")) {
        sets.items[count++] = (Choice){"avx512", &cpu_kernels_avx512};
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        sets.items[count++] = (Choice){"avx2", &cpu_kernels_avx2};
    }
#endif
    sets.items[count] = (Choice){"baseline", &cpu_kernels_baseline};
    return sets;
}

#if defined(__x86_64__)
/* Linux gives a process the tile registers only on request. */
static bool has_amx(const Kernels *kernels) {
    enum { TILES_AND_BYTES = 1 << 24 | 1 << 25, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned a, b, c, d;
    return kernels == &cpu_kernels_avx512 && __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
           (d & TILES_AND_BYTES) == TILES_AND_BYTES && syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

/* From Zen 3 on, two adders work beside the two multipliers. */
static bool has_spare_adders(const Kernels *kernels) {
    enum { ZEN_3 = 0x19 };
    unsigned a, b, c, d;
    return kernels != &cpu_kernels_baseline && __builtin_cpu_is("amd") && __get_cpuid(1, &a, &b, &c, &d) &&
           (a >> 8 & 0xf) + (a >> 20 & 0xff) >= ZEN_3;
}
#endif

static Choices usable_methods(const Kernels *kernels) {
    const Choice plain = {"plain", .method = PRODUCT_PLAIN}, paired = {"paired", .method = PRODUCT_PAIRED};
#if defined(__x86_64__)
    if (has_amx(kernels)) return (Choices){{{"amx", .method = PRODUCT_AMX}, plain, paired}};
    if (has_spare_adders(kernels)) return (Choices){{paired, plain}};
#endif
    return (Choices){{plain, paired}};
}

static bool choose(const char *variable, Choices choices, Choice *chosen, Error *err) {
    const char *wanted = getenv(variable);
    char names[64] = "";
    for (int i = 0; choices.items[i].name; i++) {
        *chosen = choices.items[i];
        if (!wanted || !*wanted || strcmp(wanted, chosen->name) == 0) return true;
        snprintf(names + strlen(names), sizeof names - strlen(names), "%s%s", i ? ", " : "", chosen->name);
    }
    return user_error(err, "%s is \"%s\", but this processor runs only: %s.\nName one of those, or unset it.", variable,
                      wanted, names);
}

Device *cpu_device_open(const DeviceRequest *request, Error *err) {
    Choice set = {0}, products = {0};
    if (!choose("BRAID_CPU_ISA", usable_sets(), &set, err)) return NULL;
    if (!choose("BRAID_CPU_PRODUCTS", usable_methods(set.kernels), &products, err)) return NULL;
    Device *device = host_device_open("cpu", set.kernels, request);
    device->product_method = products.method;
    const size_t length = strlen(device->description);
    snprintf(device->description + length, sizeof device->description - length, ", %s, %s products", set.name,
             products.name);
    return device;
}
