/* The emulated GPU's memory, stream and graphs. */
#include <ctime>
#include <sys/mman.h>
#include <unistd.h>

#include <functional>
#include <map>
#include <vector>

#include "base/common.h"
#include "cuda_runtime.h"

using Work = std::function<void()>;

struct Graph {
    std::vector<Work> steps;
};
struct Stream {
    Graph *recording;
};
struct Event {
    clock_t time;
};

namespace {

constexpr size_t MEMORY_BYTES = (size_t)4 << 30, ALIGNMENT = 256;
constexpr int DEFAULT_SHARED_BYTES = 48 << 10;

std::map<void *, std::pair<char *, size_t>> mappings;
std::map<const void *, int> shared_allowance;

cudaError_t queue(cudaStream_t stream, const Work &work) {
    if (stream->recording) {
        stream->recording->steps.push_back(work);
    } else {
        work();
    }
    return cudaSuccess;
}

std::vector<char> copy_of(const void *closure, size_t bytes) {
    return {static_cast<const char *>(closure), static_cast<const char *>(closure) + bytes};
}

} // namespace

cudaError_t emulator::queue_grid(const cudaLaunchConfig_t &config, const void *kernel,
                                 void (*thread_body)(const void *), const void *closure, size_t closure_bytes) {
    const dim3 grid = config.gridDim, block = config.blockDim;
    const uint64_t threads = (uint64_t)block.x * block.y * block.z;
    cudaFuncAttributes attributes;
    cudaFuncGetAttributes(&attributes, kernel);
    if (threads == 0 || threads > 1024 || block.z > 64 || grid.x > INT_MAX || grid.y > 65535 || grid.z > 65535 ||
        config.dynamicSmemBytes > (size_t)attributes.maxDynamicSharedSizeBytes) {
        return cudaErrorInvalidValue;
    }
    return queue(config.stream, [=, stored = copy_of(closure, closure_bytes)] {
        run_grid(grid, block, config.dynamicSmemBytes, thread_body, stored.data());
    });
}

void emulator::queue_call(cudaStream_t stream, void (*function)(const void *), const void *closure,
                          size_t closure_bytes) {
    queue(stream, [=, stored = copy_of(closure, closure_bytes)] { function(stored.data()); });
}

const char *cudaGetErrorString(cudaError_t status) {
    if (status == cudaErrorStreamCaptureUnsupported) return "operation not permitted when stream is capturing";
    return status == cudaErrorMemoryAllocation ? "out of memory" : "invalid argument";
}

cudaError_t cudaGetLastError() {
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = 1;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int) {
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int) {
    *properties = {"emulated GPU", 9, 0, 4, emulator::SHARED_LIMIT};
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    *free_bytes = *total_bytes = MEMORY_BYTES;
    return cudaSuccess;
}

/* The memory ends at a page that cannot be touched, so that a read or write beyond it crashes. */
cudaError_t cudaMalloc(void **memory, size_t bytes) {
    if (bytes > MEMORY_BYTES) return cudaErrorMemoryAllocation;
    const size_t page = sysconf(_SC_PAGESIZE), usable = round_up(bytes, page);
    char *start = static_cast<char *>(mmap(nullptr, usable + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (start == MAP_FAILED || mprotect(start, usable, PROT_READ | PROT_WRITE) != 0) return cudaErrorMemoryAllocation;
    *memory = start + usable - round_up(bytes, ALIGNMENT);
    mappings[*memory] = {start, usable + page};
    return cudaSuccess;
}

cudaError_t cudaFree(void *memory) {
    const auto entry = mappings.find(memory);
    if (entry == mappings.end()) return cudaErrorInvalidValue;
    munmap(entry->second.first, entry->second.second);
    mappings.erase(entry);
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void **memory, size_t bytes) {
    return cudaMalloc(memory, bytes);
}
cudaError_t cudaFreeHost(void *memory) {
    return cudaFree(memory);
}

cudaError_t cudaMemsetAsync(void *memory, int value, size_t bytes, cudaStream_t stream) {
    return queue(stream, [=] { memset(memory, value, bytes); });
}

cudaError_t cudaMemcpyAsync(void *destination, const void *source, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
    return queue(stream, [=] { memcpy(destination, source, bytes); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    *stream = new Stream();
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return stream->recording ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) {
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    delete stream;
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
    *event = new Event();
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
    event->time = clock();
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t first, cudaEvent_t last) {
    *milliseconds = 1000.0F * (float)(last->time - first->time) / CLOCKS_PER_SEC;
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t) {
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int) {
    if (stream->recording) return cudaErrorStreamCaptureUnsupported;
    stream->recording = new Graph();
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    *graph = stream->recording;
    stream->recording = nullptr;
    return *graph ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *program, cudaGraph_t graph, unsigned long long) {
    *program = new Graph(*graph);
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t program, cudaStream_t stream) {
    if (!program) return cudaErrorInvalidValue;
    for (const Work &step : program->steps) queue(stream, step);
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t program) {
    return cudaGraphDestroy(program);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *kernel) {
    attributes->maxDynamicSharedSizeBytes = shared_allowance.try_emplace(kernel, DEFAULT_SHARED_BYTES).first->second;
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute, int value) {
    if ((size_t)value > emulator::SHARED_LIMIT) return cudaErrorInvalidValue;
    shared_allowance[kernel] = value;
    return cudaSuccess;
}
