#include "kernels/host.h"

#include <limits.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { HUGE_PAGE_BYTES = 2 << 20, LINE_BYTES = 512 };

/* Fresh pages are zero and cost nothing until they are touched. The mapping's length is kept just before the memory. */
static void *host_allocate(Device *device, size_t bytes) {
    if (bytes > SIZE_MAX - DEVICE_ALIGNMENT) return NULL;
    const size_t length = bytes + DEVICE_ALIGNMENT;
    char *mapping = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return NULL;
    if (length >= HUGE_PAGE_BYTES) madvise(mapping, length, MADV_HUGEPAGE); /* only advice, so it may fail */
    memcpy(mapping, &length, sizeof length);
    return mapping + DEVICE_ALIGNMENT;
}

static void host_release(Device *device, void *memory) {
    if (!memory) return;
    char *mapping = (char *)memory - DEVICE_ALIGNMENT;
    size_t length;
    memcpy(&length, mapping, sizeof length);
    munmap(mapping, length);
}

static void host_copy(Device *device, void *destination, const void *source, size_t bytes) {
    if (bytes > 0) memmove(destination, source, bytes);
}

static void host_clear(Device *device, void *memory, size_t bytes) {
    const int64_t pieces = ceil_div((int64_t)bytes, HUGE_PAGE_BYTES);
#pragma omp parallel for num_threads(device->threads) if (pieces > 1)
    for (int64_t piece = 0; piece < pieces; piece++) {
        const int64_t start = piece * HUGE_PAGE_BYTES;
        memset((char *)memory + start, 0, (size_t)min_i64(HUGE_PAGE_BYTES, (int64_t)bytes - start));
    }
}

static bool host_wait(Device *device, Error *err) {
    return true;
}

static void host_close(Device *device) {
    free(device);
}

/* Copies what follows `key` on the first line of a small system file that starts with it. */
static bool read_field(const char *path, const char *key, char value[LINE_BYTES]) {
    FILE *file = fopen(path, "r");
    if (!file) return false;
    char line[LINE_BYTES];
    bool found = false;
    while (!found && fgets(line, sizeof line, file)) found = strncmp(line, key, strlen(key)) == 0;
    fclose(file);
    if (!found) return false;
    line[strcspn(line, "\n")] = '\0';
    const char *rest = line + strlen(key);
    snprintf(value, LINE_BYTES, "%s", rest + strspn(rest, " \t:"));
    return true;
}

/* -1 if the field is missing or is no number, as a limit of "max" is. */
static int64_t read_number(const char *directory, const char *name, const char *key) {
    char path[PATH_MAX], value[LINE_BYTES];
    snprintf(path, sizeof path, "%s/%s", directory, name);
    if (!read_field(path, key, value)) return -1;
    char *end;
    const int64_t number = strtoll(value, &end, 10);
    return end == value ? -1 : number;
}

typedef struct CgroupFiles {
    const char *limit, *usage, *cache_key;
} CgroupFiles;

static const CgroupFiles cgroup_v1 = {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file "};
static const CgroupFiles cgroup_v2 = {"memory.max", "memory.current", "inactive_file "};

/* What a control group may still take. Idle file pages count as free, since the system drops them first. */
static int64_t cgroup_room(const char *directory, const CgroupFiles *files) {
    const int64_t limit = read_number(directory, files->limit, "");
    if (limit < 0) return INT64_MAX;
    const int64_t usage = read_number(directory, files->usage, "");
    const int64_t cache = max_i64(0, read_number(directory, "memory.stat", files->cache_key));
    return max_i64(0, limit - max_i64(0, usage - cache));
}

size_t host_free_memory(void) {
    const int64_t available_kib = read_number("/proc", "meminfo", "MemAvailable");
    int64_t room = available_kib >= 0 ? available_kib * 1024 : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    room = min_i64(room, cgroup_room("/sys/fs/cgroup/memory", &cgroup_v1));

    /* The limit may be on this process's group or on any above it. */
    char group[LINE_BYTES] = "", directory[2 * LINE_BYTES];
    read_field("/proc/self/cgroup", "0::", group);
    for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
        *end = '\0';
        snprintf(directory, sizeof directory, "/sys/fs/cgroup%s", group);
        room = min_i64(room, cgroup_room(directory, &cgroup_v2));
    }
    return (size_t)room;
}

int host_threads(const DeviceRequest *request) {
    if (request->threads > 0) return request->threads;
    const int64_t cores = omp_get_num_procs(); /* not this thread's mask, which OMP_PROC_BIND narrows to one core */
    const char *setting = getenv("OMP_NUM_THREADS");
    const int64_t asked = setting ? strtoll(setting, NULL, 10) : 0;
    return (int)(asked > 0 ? min_i64(asked, cores) : cores);
}

Device *host_device_open(const char *kind, const Kernels *kernels, const DeviceRequest *request) {
    Device *device = malloc(sizeof *device);
    REQUIRE(device);
    *device = (Device){
        .kind = kind,
        .kernels = kernels,
        .is_host = true,
        .threads = host_threads(request),
        .memory_bytes = host_free_memory(),
        .allocate = host_allocate,
        .release = host_release,
        .upload = host_copy,
        .download = host_copy,
        .clear = host_clear,
        .copy = host_copy,
        .wait = host_wait,
        .close = host_close,
    };
    char processor[LINE_BYTES] = "CPU";
    read_field("/proc/cpuinfo", "model name", processor);
    snprintf(device->description, sizeof device->description, "%.96s, %d thread%s", processor, device->threads,
             device->threads == 1 ? "" : "s");
    return device;
}
