/* The scheduler of a block's threads. */
#include <link.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <vector>

#include "base/random.h"
#include "emulator.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr int MAX_THREADS = 1024, BARRIERS = 16, COPY_BYTES = 16;
constexpr size_t STACK_BYTES = (256 << 10) + 320; /* not a power of two, which would crowd one set of the cache */
constexpr size_t GUARD_BYTES = 1024;              /* after the dynamic shared memory */
constexpr unsigned char POISON = 0xff;            /* NaN in every floating-point type */

using Context = void *[5]; /* of __builtin_setjmp */

struct Copy {
    void *destination;
    char bytes[COPY_BYTES];
    size_t size;
    int group;
};

struct Fiber {
    Context context;
    bool has_stack;
    dim3 index;
    uint32_t mask; /* of the collective that it waits in */
    WarpOperation operation;
    void *operands;
    std::deque<Copy> copies;
    int committed_groups;
};

struct Warp {
    uint32_t alive, runnable, gathered;
};

struct Barrier {
    int arrived;
    std::vector<int> waiting;
};

struct Span {
    char *start;
    size_t bytes;
};

Fiber fibers[MAX_THREADS];
Warp warps[MAX_THREADS / LANES];
Barrier barriers[BARRIERS];
Context scheduler;
int current, threads_alive;
bool lanes_descend;
uint64_t draws;
void (*body)(const void *);
const void *body_closure;
alignas(1024) char dynamic_bytes[SHARED_LIMIT + GUARD_BYTES];
size_t dynamic_size;
Span static_shared;

/* __shared__ is thread_local here, which gathers all such variables in this module's thread-local block. */
thread_local char marker;

int find_static_shared(dl_phdr_info *module, size_t, void *marker_address) {
    for (int i = 0; i < module->dlpi_phnum; i++) {
        if (module->dlpi_phdr[i].p_type != PT_TLS) continue;
        static_shared = {static_cast<char *>(module->dlpi_tls_data), module->dlpi_phdr[i].p_memsz};
        if ((size_t)(static_cast<char *>(marker_address) - static_shared.start) < static_shared.bytes) return 1;
    }
    return 0;
}

[[noreturn]] __attribute__((noinline)) void jump(Context to) {
    __builtin_longjmp(to, 1);
}

[[noreturn]] void fiber_main();

/* Continues in a runnable lane of the warp, or else in the scheduler. */
[[noreturn]] void enter_warp(int warp) {
    const uint32_t runnable = warps[warp].runnable;
    if (!runnable) jump(scheduler);
    current = warp * LANES + (lanes_descend ? LANES - 1 - __builtin_clz(runnable) : __builtin_ctz(runnable));
    Fiber &fiber = fibers[current];
    threadIdx = fiber.index;
    if (fiber.has_stack) jump(fiber.context);

    static ucontext_t start;
    getcontext(&start);
    start.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
    makecontext(&start, fiber_main, 0);
    fiber.has_stack = true;
    setcontext(&start);
    fail("a fiber could not start");
}

__attribute__((noinline)) void yield() {
    if (!__builtin_setjmp(fibers[current].context)) enter_warp(current / LANES);
}

__attribute__((noinline)) void run_warp(int warp) {
    if (!__builtin_setjmp(scheduler)) enter_warp(warp);
}

void complete_if_gathered(int warp_index, uint32_t mask) {
    Warp &warp = warps[warp_index];
    const uint32_t members = mask & warp.alive;
    if ((warp.gathered & members) != members) return;
    const Fiber *lanes = fibers + warp_index * LANES;
    const WarpOperation operation = lanes[__builtin_ctz(members)].operation;
    void *operands[LANES] = {};
    for (int i = 0; i < LANES; i++) {
        if (!(members >> i & 1)) continue;
        if (lanes[i].mask != mask) return; /* it has a smaller collective to finish first */
        if (lanes[i].operation != operation) fail("the lanes of a warp meet in different instructions");
        operands[i] = lanes[i].operands;
    }
    operation(operands);
    warp.gathered &= ~members;
    warp.runnable |= members;
}

void open_if_full(Barrier &barrier, int threads) {
    if (barrier.arrived < threads) return;
    for (int thread : barrier.waiting) warps[thread / LANES].runnable |= 1U << thread % LANES;
    barrier.waiting.clear();
    barrier.arrived = 0;
}

/* A fiber serves its thread in every block. One that returns no longer holds the others up. */
void fiber_main() {
    for (;;) {
        body(body_closure);
        const int warp_index = current / LANES;
        Warp &warp = warps[warp_index];
        warp.alive &= ~(1U << lane());
        warp.runnable &= warp.alive;
        for (int i = 0; i < LANES && warp.gathered; i++) {
            if (warp.gathered >> i & 1) complete_if_gathered(warp_index, fibers[warp_index * LANES + i].mask);
        }
        open_if_full(barriers[0], --threads_alive);
        yield();
    }
}

void reset_block(int threads) {
    std::fill(std::begin(warps), std::end(warps), Warp{});
    for (Barrier &barrier : barriers) open_if_full(barrier, 0);
    for (int i = 0; i < threads; i++) {
        fibers[i].index = dim3(i % blockDim.x, i / blockDim.x % blockDim.y, i / (blockDim.x * blockDim.y));
        fibers[i].copies.clear();
        warps[i / LANES].alive |= 1U << i % LANES;
        warps[i / LANES].runnable |= 1U << i % LANES;
    }
    threads_alive = threads;
    memset(static_shared.start, POISON, static_shared.bytes);
    memset(dynamic_bytes, POISON, dynamic_size + GUARD_BYTES);
}

void run_block(int threads) {
    reset_block(threads);
    lanes_descend = random_bits(0, draws++) & 1;
    while (threads_alive > 0) {
        int ready[MAX_THREADS / LANES], count = 0;
        for (int i = 0; i * LANES < threads; i++) {
            if (warps[i].runnable) ready[count++] = i;
        }
        if (count == 0) fail("deadlock: some threads wait at a barrier or a shuffle that the others never reach");
        run_warp(ready[random_bits(0, draws++) % count]);
    }
    const char *beyond = dynamic_bytes + dynamic_size;
    if (std::count(beyond, beyond + GUARD_BYTES, (char)POISON) != GUARD_BYTES)
        fail("a write beyond the dynamic shared memory");
}

} // namespace

void fail(const char *reason) {
    fprintf(stderr, "emulator: block (%u, %u, %u), thread %d: %s\n", blockIdx.x, blockIdx.y, blockIdx.z, current,
            reason);
    abort();
}

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, void (*thread_body)(const void *), const void *closure) {
    static std::mutex one_grid;
    const std::lock_guard<std::mutex> lock(one_grid);
    gridDim = grid;
    blockDim = block;
    dynamic_size = shared_bytes;
    body = thread_body;
    body_closure = closure;
    dl_iterate_phdr(find_static_shared, &marker);
    const std::vector<char> thread_locals(static_shared.start, static_shared.start + static_shared.bytes);

    const uint64_t blocks = (uint64_t)grid.x * grid.y * grid.z;
    const bool backwards = random_bits(0, draws++) & 1;
    for (uint64_t i = 0; i < blocks; i++) {
        const uint64_t place = backwards ? blocks - 1 - i : i;
        blockIdx = dim3(place % grid.x, place / grid.x % grid.y, place / grid.x / grid.y);
        run_block(block.x * block.y * block.z);
    }
    memcpy(static_shared.start, thread_locals.data(), static_shared.bytes); /* the host's own were among them */
}

int lane() {
    return current % LANES;
}

char *dynamic_shared() {
    return dynamic_bytes;
}

bool is_shared(const void *pointer, size_t bytes) {
    const char *first = static_cast<const char *>(pointer);
    const auto lies_in = [&](Span span) { return first >= span.start && first + bytes <= span.start + span.bytes; };
    return lies_in({dynamic_bytes, dynamic_size}) || lies_in(static_shared);
}

void warp_collective(uint32_t mask, WarpOperation operation, void *operands) {
    if (!(mask >> lane() & 1)) fail("a lane is not in the mask that it passes");
    Fiber &fiber = fibers[current];
    fiber.mask = mask;
    fiber.operation = operation;
    fiber.operands = operands;
    Warp &warp = warps[current / LANES];
    warp.gathered |= 1U << lane();
    warp.runnable &= ~(1U << lane());
    complete_if_gathered(current / LANES, mask);
    yield();
}

void barrier(int id, int threads, bool waits) {
    if (id < 0 || id >= BARRIERS || threads % LANES != 0) fail("a barrier's number or count of threads is not valid");
    Barrier &state = barriers[id];
    state.arrived++;
    if (waits) {
        state.waiting.push_back(current);
        warps[current / LANES].runnable &= ~(1U << lane());
    }
    open_if_full(state, threads > 0 ? threads : threads_alive);
    yield();
}

void start_copy(void *shared, const void *global, size_t size) {
    if (((uintptr_t)shared | (uintptr_t)global) % size != 0) fail("cp.async of a misaligned address");
    if (!is_shared(shared, size)) fail("cp.async to an address outside shared memory");
    Copy copy = {shared, {}, size, fibers[current].committed_groups};
    if (global) memcpy(copy.bytes, global, size);
    fibers[current].copies.push_back(copy);
    memset(shared, POISON, size);
}

void commit_copies() {
    fibers[current].committed_groups++;
}

void wait_for_copies(int pending_groups) {
    Fiber &fiber = fibers[current];
    while (!fiber.copies.empty() && fiber.copies.front().group < fiber.committed_groups - pending_groups) {
        memcpy(fiber.copies.front().destination, fiber.copies.front().bytes, fiber.copies.front().size);
        fiber.copies.pop_front();
    }
}

} // namespace emulator
