#include "check/choices.h"

typedef struct Follower {
    Kernels kernels; /* first, so that a kernel finds the rest through its device */
    Device *device, original;
    Choices *choices;
    Replayed replayed;
    bool records;
    int64_t calls;
} Follower;

static Follower *follower_of(const Launch *launch) {
    return (Follower *)launch->device->kernels;
}

static size_t chosen_bytes(Chosen chosen) {
    return (size_t)(chosen.tokens * chosen.width) * sizeof(int32_t);
}

static int64_t count_missing(const int32_t *wanted, const int32_t *own, int64_t width) {
    int64_t missing = 0;
    for (int64_t i = 0; i < width; i++) {
        int64_t j = 0;
        while (j < width && own[j] != wanted[i]) j++;
        missing += j == width;
    }
    return missing;
}

/* Takes what a kernel has just chosen. Returns true if it has put the recorded choices in their place. */
static bool follow(Follower *f, int32_t *on_device, int64_t tokens, int64_t width) {
    Choices *choices = f->choices;
    const Chosen own = {ARENA_ARRAY(choices->arena, int32_t, tokens * width), tokens, width};
    Error stays; /* for the run's own wait */
    f->device->download(f->device, own.entries, on_device, chosen_bytes(own));
    (void)f->device->wait(f->device, &stays);
    if (f->records) {
        LIST_PUSH(choices->arena, choices->calls, own);
        return false;
    }
    REQUIRE(f->calls < choices->calls.count);
    const Chosen recorded = choices->calls.items[f->calls++];
    REQUIRE(recorded.width == width && f->replayed.first + f->replayed.tokens <= recorded.tokens);
    const int32_t *wanted = recorded.entries + f->replayed.first * width;
    for (int64_t t = 0; t < f->replayed.tokens; t++)
        choices->differed += count_missing(wanted + t * width, own.entries + t * width, width);
    choices->replayed += f->replayed.tokens * width;
    memcpy(own.entries, wanted, (size_t)(f->replayed.tokens * width) * sizeof *wanted);
    f->device->upload(f->device, on_device, own.entries, chosen_bytes(own));
    return true;
}

static void follow_select_entries(Launch *launch, const SelectEntries *op) {
    Follower *f = follower_of(launch);
    f->original.kernels->select_entries(launch, op);
    if (!launch->measuring) follow(f, op->chosen, op->borders.tokens, op->count);
}

/* The weights depend on the choice, so the kernel runs again. */
static void follow_route(Launch *launch, const Route *op) {
    Follower *f = follower_of(launch);
    Launch again = *launch;
    const Chosen shape = {.tokens = op->logits.rows, .width = op->top_k};
    f->original.kernels->route(launch, op);
    if (launch->measuring || !follow(f, op->chosen, shape.tokens, shape.width)) return;

    Device *device = f->device;
    Route forced = *op;
    forced.table.data = NULL;
    forced.replayed = matrix_dense(device->allocate(device, chosen_bytes(shape)), shape.tokens, shape.width, DTYPE_I32);
    REQUIRE(forced.replayed.data);
    device->copy(device, forced.replayed.data, op->chosen, chosen_bytes(shape));
    f->original.kernels->route(&again, &forced);
    Error stays;
    (void)device->wait(device, &stays);
    device->release(device, forced.replayed.data);
}

static void stop_following(void *follower) {
    const Follower *f = follower;
    f->device->kernels = f->original.kernels;
    f->device->record = f->original.record;
}

void choices_follow(Arena *arena, Model *model, Choices *choices, Replayed replayed) {
    Device *device = model->device;
    Follower *f = ARENA_NEW(arena, Follower);
    *f = (Follower){*device->kernels, device, *device, choices, replayed, .records = choices->calls.count == 0};
    f->kernels.route = follow_route;
    f->kernels.select_entries = follow_select_entries;
    device->kernels = &f->kernels;
    device->record = NULL; /* a recording could not wait for the host */
    arena_defer(arena, stop_following, f);
}
