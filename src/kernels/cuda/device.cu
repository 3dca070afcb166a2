/* The Device of one GPU: one stream, on which all kernels are queued in order. */
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "kernels/cuda/cublas_lt.cuh"
#include "kernels/cuda/scan.cuh"
#include "kernels/host.h"
#include "kernels/kernels.h"

namespace {

/* Uploads are copied into a ring of pinned memory, from which the GPU fetches them in its own time. The host waits
 * only when it laps the GPU: a segment is reused once the event behind its last copy has passed. */
constexpr size_t SEGMENT_BYTES = 4 << 20;
constexpr int SEGMENTS = 16;
constexpr int OLDEST_CAPABILITY = 80;

struct StagingRing {
    char *memory;
    cudaEvent_t emptied[SEGMENTS];
    int segment;
    size_t used; /* of that segment */
};

struct Gpu : Device, CudaDevice {
    Kernels table;
    StagingRing ring;
    std::vector<cudaEvent_t> marks, events;
    std::vector<cudaStream_t> further_queues;
};

Gpu *gpu_of(Device *device) {
    return static_cast<Gpu *>(device);
}

void clear(Device *device, void *memory, size_t bytes) {
    Gpu *gpu = gpu_of(device);
    if (bytes > 0) cuda_check(gpu, cudaMemsetAsync(memory, 0, bytes, gpu->stream), "clear memory");
}

void copy(Device *device, void *destination, const void *source, size_t bytes) {
    Gpu *gpu = gpu_of(device);
    if (bytes == 0) return;
    cuda_check(gpu, cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDeviceToDevice, gpu->stream), "copy memory");
}

void *allocate(Device *device, size_t bytes) {
    void *memory = nullptr;
    const cudaError_t status = cudaMalloc(&memory, bytes > 0 ? bytes : 1);
    if (status == cudaErrorMemoryAllocation) {
        cudaGetLastError(); /* no room is the caller's to report, and harms nothing else */
        return nullptr;
    }
    if (!cuda_check(gpu_of(device), status, "allocate memory")) return nullptr;
    clear(device, memory, bytes);
    return memory;
}

void release(Device *device, void *memory) {
    if (!memory) return;
    Gpu *gpu = gpu_of(device);
    cuda_check(gpu, cudaStreamSynchronize(gpu->stream), "finish its work");
    cuda_check(gpu, cudaFree(memory), "free memory");
}

bool enter_next_segment(Gpu *gpu) {
    StagingRing &ring = gpu->ring;
    if (!cuda_check(gpu, cudaEventRecord(ring.emptied[ring.segment], gpu->stream), "queue an upload")) return false;
    ring.segment = (ring.segment + 1) % SEGMENTS;
    ring.used = 0;
    return cuda_check(gpu, cudaEventSynchronize(ring.emptied[ring.segment]), "finish its work");
}

void upload(Device *device, void *destination, const void *host, size_t bytes) {
    Gpu *gpu = gpu_of(device);
    StagingRing &ring = gpu->ring;
    for (size_t done = 0; done < bytes;) {
        if (ring.used == SEGMENT_BYTES && !enter_next_segment(gpu)) return;
        const size_t piece = min_i64(bytes - done, SEGMENT_BYTES - ring.used);
        char *staged = ring.memory + ring.segment * SEGMENT_BYTES + ring.used;
        memcpy(staged, static_cast<const char *>(host) + done, piece);
        char *target = static_cast<char *>(destination) + done;
        cuda_check(gpu, cudaMemcpyAsync(target, staged, piece, cudaMemcpyHostToDevice, gpu->stream), "upload");
        ring.used += round_up(piece, DEVICE_ALIGNMENT);
        done += piece;
    }
}

void download(Device *device, void *host, const void *source, size_t bytes) {
    Gpu *gpu = gpu_of(device);
    if (bytes == 0) return;
    cuda_check(gpu, cudaMemcpyAsync(host, source, bytes, cudaMemcpyDeviceToHost, gpu->stream), "download");
}

bool wait(Device *device, Error *err) {
    Gpu *gpu = gpu_of(device);
    if (gpu->stream) cuda_check(gpu, cudaStreamSynchronize(gpu->stream), "finish its work");
    if (gpu->failure.kind == ERROR_NONE) return true;
    *err = gpu->failure;
    return false;
}

/* The relaxed mode lets cuBLASLt be opened, and load its code, in the middle of a recording. */
void record(Device *device) {
    Gpu *gpu = gpu_of(device);
    cuda_check(gpu, cudaStreamBeginCapture(gpu->stream, cudaStreamCaptureModeRelaxed), "start a recording");
}

Recording *finish_recording(Device *device) {
    Gpu *gpu = gpu_of(device);
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t program = nullptr;
    cuda_check(gpu, cudaStreamEndCapture(gpu->stream, &graph), "finish a recording");
    if (gpu->failure.kind == ERROR_NONE) {
        cuda_check(gpu, cudaGraphInstantiateWithFlags(&program, graph, 0), "prepare a recording");
    }
    if (graph) cudaGraphDestroy(graph);
    return reinterpret_cast<Recording *>(program);
}

void replay(Device *device, Recording *recording) {
    Gpu *gpu = gpu_of(device);
    cuda_check(gpu, cudaGraphLaunch(reinterpret_cast<cudaGraphExec_t>(recording), gpu->stream), "replay a recording");
}

void release_recording(Device *, Recording *recording) {
    if (recording) cudaGraphExecDestroy(reinterpret_cast<cudaGraphExec_t>(recording));
}

void mark_time(Device *device, int64_t mark) {
    Gpu *gpu = gpu_of(device);
    while ((int64_t)gpu->marks.size() <= mark) {
        cudaEvent_t event;
        if (!cuda_check(gpu, cudaEventCreateWithFlags(&event, cudaEventDefault), "create an event")) return;
        gpu->marks.push_back(event);
    }
    cuda_check(gpu, cudaEventRecord(gpu->marks[mark], gpu->stream), "read its clock");
}

double seconds_between(Device *device, int64_t first, int64_t last) {
    Gpu *gpu = gpu_of(device);
    float milliseconds = 0;
    cuda_check(gpu, cudaEventElapsedTime(&milliseconds, gpu->marks[first], gpu->marks[last]), "read its clock");
    return milliseconds / 1000.0;
}

cudaStream_t stream_of(Gpu *gpu, int queue) {
    while ((int)gpu->further_queues.size() < queue) {
        cudaStream_t stream = nullptr;
        cuda_check(gpu, cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "make a queue");
        gpu->further_queues.push_back(stream);
    }
    return queue == 0 ? gpu->stream : gpu->further_queues[queue - 1];
}

cudaEvent_t event_of(Gpu *gpu, int number) {
    while ((int)gpu->events.size() <= number) {
        cudaEvent_t event = nullptr;
        cuda_check(gpu, cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
        gpu->events.push_back(event);
    }
    return gpu->events[number];
}

void *queue_stream(Device *device, int queue) {
    return stream_of(gpu_of(device), queue);
}

void signal_event(Device *device, int queue, int event) {
    Gpu *gpu = gpu_of(device);
    cuda_check(gpu, cudaEventRecord(event_of(gpu, event), stream_of(gpu, queue)), "order its queues");
}

void await_event(Device *device, int queue, int event) {
    Gpu *gpu = gpu_of(device);
    cuda_check(gpu, cudaStreamWaitEvent(stream_of(gpu, queue), event_of(gpu, event), 0), "order its queues");
}

void close(Device *device) {
    Gpu *gpu = gpu_of(device);
    if (gpu->stream) cudaStreamSynchronize(gpu->stream);
    matmul_library_close(gpu->matmul_library);
    for (cudaEvent_t event : gpu->ring.emptied) {
        if (event) cudaEventDestroy(event);
    }
    for (cudaEvent_t event : gpu->marks) cudaEventDestroy(event);
    for (cudaEvent_t event : gpu->events) cudaEventDestroy(event);
    for (cudaStream_t stream : gpu->further_queues) cudaStreamDestroy(stream);
    if (gpu->ring.memory) cudaFreeHost(gpu->ring.memory);
    if (gpu->stream) cudaStreamDestroy(gpu->stream);
    delete gpu;
}

/* Dense bf16 with fp32 accumulation, and memory bandwidth where all cards of the name have the same, from NVIDIA's data
 * sheets. The first row whose text is in the name counts. */
void look_up_peaks(Gpu *gpu) {
    static const struct {
        const char *name;
        double flops, bandwidth;
    } cards[] = {
        {"H100 PCIe", 756e12, 2e12},  {"H100 NVL", 835e12, 3.9e12},
        {"H200 NVL", 835e12, 4.8e12}, {"H100", 989e12, 3.35e12},
        {"H200", 989e12, 4.8e12},     {"GB200", 2500e12, 8e12},
        {"B200", 2250e12, 8e12},      {"RTX A", 0, 0},
        {"A100", 312e12, 0},          {"A800", 312e12, 0},
        {"L40S", 362e12, 864e9},      {"L40", 181e12, 864e9},
        {"L4", 121e12, 300e9},        {"RTX 4090", 165e12, 1008e9},
    };
    const char *name = gpu->description;
    if (strstr(name, "MIG") || strstr(name, "Laptop")) return; /* a part of the card that is named */
    for (const auto &card : cards) {
        if (!strstr(name, card.name)) continue;
        gpu->peak_flops = card.flops;
        gpu->peak_bandwidth = card.bandwidth;
        return;
    }
}

void assume_h100(Gpu *gpu) {
    snprintf(gpu->description, sizeof gpu->description, "NVIDIA H100 80GB (assumed)");
    gpu->multiprocessors = 132;
    gpu->capability = 90;
    gpu->shared_limit = HOPPER_SHARED_LIMIT;
    gpu->memory_bytes = (size_t)78 << 30;
}

bool find_gpu(int rank_in_node, int *number, cudaDeviceProp *properties, Error *err) {
    int count = 0;
    cudaError_t status = cudaGetDeviceCount(&count);
    *number = count > 0 ? rank_in_node % count : 0;
    if (status == cudaSuccess) status = cudaGetDeviceProperties(properties, *number);
    if (status == cudaErrorInsufficientDriver) {
        return user_error(err,
                          "there is no NVIDIA driver, or it is too old for CUDA %d.\n"
                          "Install or update the driver, or use the CPU.",
                          CUDART_VERSION / 1000);
    }
    if (status != cudaSuccess) {
        return user_error(err, "no GPU can be used: %s.\nCheck nvidia-smi and CUDA_VISIBLE_DEVICES, or use the CPU.",
                          cudaGetErrorString(status));
    }
    if (properties->major * 10 + properties->minor < OLDEST_CAPABILITY) {
        return user_error(err,
                          "the %s has compute capability %d.%d, but braid needs 8.0 or more.\n"
                          "Use a GPU of the Ampere generation or later, or the CPU.",
                          properties->name, properties->major, properties->minor);
    }
    return true;
}

bool start_gpu(Gpu *gpu, int rank_in_node, Error *err) {
    cudaDeviceProp properties;
    int number;
    if (!find_gpu(rank_in_node, &number, &properties, err)) return false;
    snprintf(gpu->description, sizeof gpu->description, "%.127s", properties.name);
    gpu->multiprocessors = properties.multiProcessorCount;
    gpu->capability = properties.major * 10 + properties.minor;
    gpu->shared_limit = properties.sharedMemPerBlockOptin;

    cuda_check(gpu, cudaSetDevice(number), "start");
    cuda_check(gpu, cudaStreamCreateWithFlags(&gpu->stream, cudaStreamNonBlocking), "start");
    cuda_check(gpu, cudaMallocHost((void **)&gpu->ring.memory, SEGMENTS * SEGMENT_BYTES), "pin the host's memory");
    for (cudaEvent_t &event : gpu->ring.emptied) {
        cuda_check(gpu, cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
    }
    size_t total_bytes = 0;
    cuda_check(gpu, cudaMemGetInfo(&gpu->memory_bytes, &total_bytes), "measure its memory");
    return wait(gpu, err);
}

bool choose_forms(Gpu *gpu, Error *err) {
    const char *setting = getenv("BRAID_CUDA_PORTABLE");
    const bool portable = setting && strcmp(setting, "1") == 0;
    if (setting && *setting && !portable && strcmp(setting, "0") != 0) {
        return user_error(err, "BRAID_CUDA_PORTABLE is '%s'.\nSet it to 1 or 0, or leave it unset.", setting);
    }
#ifdef __NVCC__
    gpu->hopper = !portable && gpu->capability == 90 && (!gpu->stream || hopper_code_runs(gpu));
    if (gpu->hopper) gpu->table.scan_kept_bytes = hopper_scan_kept_bytes;
#endif
    return wait(gpu, err);
}

} // namespace

CudaDevice *cuda_device(const Launch *launch) {
    return gpu_of(launch->device);
}

bool cuda_check(CudaDevice *device, cudaError_t status, const char *action) {
    if (status == cudaSuccess) return true;
    if (device->failure.kind != ERROR_NONE) return false;
    const bool lacks_code = status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion;
    return system_error(&device->failure, "the %s could not %s: %s.%s", static_cast<Gpu *>(device)->description, action,
                        cudaGetErrorString(status),
                        lacks_code ? "\nBuild braid again with -DBRAID_CUDA_ARCHITECTURES=native." : "");
}

/* The limit is never lowered, since a recording may hold a launch that needs it. */
void allow_shared_bytes(CudaDevice *device, const void *kernel, size_t bytes) {
    cudaFuncAttributes attributes;
    if (!cuda_check(device, cudaFuncGetAttributes(&attributes, kernel), "load a kernel")) return;
    if (bytes <= (size_t)attributes.maxDynamicSharedSizeBytes) return;
    cuda_check(device, cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)bytes),
               "give a kernel its shared memory");
}

bool cuda_device_present(void) {
    cudaDeviceProp properties;
    Error ignored;
    int number;
    return find_gpu(0, &number, &properties, &ignored);
}

Device *cuda_device_open(const DeviceRequest *request, Error *err) {
    Gpu *gpu = new Gpu();
    gpu->kind = "cuda";
    gpu->table = *cuda_kernels();
    gpu->kernels = &gpu->table;
    gpu->threads = host_threads(request);
    gpu->allocate = allocate;
    gpu->release = release;
    gpu->upload = upload;
    gpu->download = download;
    gpu->clear = clear;
    gpu->copy = copy;
    gpu->wait = wait;
    gpu->record = record;
    gpu->finish_recording = finish_recording;
    gpu->replay = replay;
    gpu->release_recording = release_recording;
    gpu->mark_time = mark_time;
    gpu->seconds_between = seconds_between;
    gpu->stream_of = queue_stream;
    gpu->signal = signal_event;
    gpu->await = await_event;
    gpu->close = close;

    if (request->measure_only) assume_h100(gpu);
    if (!(request->measure_only || start_gpu(gpu, request->rank_in_node, err)) || !choose_forms(gpu, err)) {
        close(gpu);
        return nullptr;
    }
    look_up_peaks(gpu);
    return gpu;
}
