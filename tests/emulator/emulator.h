/* Runs CUDA kernels on the CPU, to debug them with no GPU. It is never a substitute for a test on one.
 *
 * Blocks run one after another, and a block's threads are fibers. A warp runs alone until it can go no further, and
 * the order of warps and of lanes changes from block to block, so a missing barrier gives wrong numbers. Shared memory
 * starts as NaN. A deadlock, a misaligned access or a launch that a GPU would refuse stops the program. */
#pragma once

#include <cstddef>
#include <cstdint>

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned width = 1, unsigned height = 1, unsigned depth = 1) : x(width), y(height), z(depth) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int LANES = 32;
constexpr size_t SHARED_LIMIT = 227 << 10;

[[noreturn]] void fail(const char *reason);

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, void (*thread_body)(const void *), const void *closure);

int lane();
char *dynamic_shared();
bool is_shared(const void *pointer, size_t bytes);

/* Waits for the lanes of `mask`. The last to come calls `operation` once, with the operands of all: NULL for a lane
 * that is outside the mask or has returned. */
using WarpOperation = void (*)(void *const operands[LANES]);
void warp_collective(uint32_t mask, WarpOperation operation, void *operands);

/* `threads` is 0 for all those that have not returned. */
void barrier(int id, int threads, bool waits);

/* The destination is NaN from now until the wait. A NULL source gives zeros. */
void start_copy(void *shared, const void *global, size_t size);
void commit_copies();
void wait_for_copies(int pending_groups);

} // namespace emulator
