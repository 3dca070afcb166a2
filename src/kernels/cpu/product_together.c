/* A large product on all threads. They pack the shared operand together, a slab at a time. Then each takes strips of
 * the other through the slab, and at the end helps with the strips that lag: cores that share their units with other
 * work differ in speed by a half. */
#include <sched.h>
#include <stdatomic.h>

#include "kernels/cpu/product.h"
#include "kernels/cpu/tasks.h"

enum {
    SLAB_LINES = 1536,
    SLAB_FLOATS = 3 << 19,
    MOST_STRETCHES = UINT8_MAX,
    LEAST_STRIP_LINES = 64,  /* narrower strips wait for the slab's memory */
    LEAST_HELPED_LINES = 48, /* of the slab; fewer do not repay packing a strip again */
    CACHE_LINE = LINE_FLOATS * sizeof(float),
};

/* Of one strip. A turn is one stretch against turn_lines shared lines; turns are taken stretch by stretch. */
typedef struct Progress {
    atomic_int next_turn, workers;
    atomic_uchar stretches_done[]; /* for each turn of a stretch */
} Progress;

typedef struct Slab {
    const Method *method;
    Operands operands;
    Tile c;
    bool accumulate;
    float *panels; /* [stretches, stretch_floats] */
    int64_t stretch_floats;
    char *progress; /* [strips, progress_bytes] */
    int64_t progress_bytes, strips;
    int64_t packers; /* tasks that pack one stretch */
} Slab;

typedef struct Range {
    int64_t first, count;
} Range;

static int64_t panel_count(const Method *method, const Lines *lines) {
    return ceil_div(lines->count, method->widths[lines->side]);
}

static int64_t stretch_count(const Operands *o) {
    return ceil_div(o->shared.depth, o->stretch);
}

static int64_t turns_per_stretch(const Slab *slab) {
    return ceil_div(slab->operands.shared.count, turn_lines(slab->method, slab->operands.shared.side));
}

/* Part `index` of `parts` nearly equal ones, in whole panels. */
static Range range_of(const Method *method, const Lines *lines, int64_t index, int64_t parts) {
    const int64_t width = method->widths[lines->side], panels = panel_count(method, lines);
    const int64_t first = index * panels / parts * width;
    return (Range){first, min_i64(lines->count, (index + 1) * panels / parts * width) - first};
}

static int64_t longest_range(const Method *method, const Lines *lines, int64_t parts) {
    return ceil_div(panel_count(method, lines), parts) * method->widths[lines->side];
}

/* As many as `wanted` if there are the panels, and none wider than a strip. */
static int64_t part_count(const Method *method, const Lines *lines, int64_t wanted) {
    const int64_t panels = panel_count(method, lines);
    return max_i64(min_i64(wanted, panels), ceil_div(panels, method->strip_lines / method->widths[lines->side]));
}

static Progress *progress_of(const Slab *slab, int64_t strip) {
    return (Progress *)(slab->progress + strip * slab->progress_bytes);
}

static void pack_shared(const void *arguments, const Task *task) {
    const Slab *slab = arguments;
    const Operands *o = &slab->operands;
    const int64_t stretch = task->index / slab->packers;
    const Range range = range_of(slab->method, &o->shared, task->index % slab->packers, slab->packers);
    const Lines lines = lines_part(o->shared, range.first, range.count, stretch * o->stretch, o->stretch);
    const int64_t before = packed_floats(slab->method, lines.side, range.first, lines.depth);
    slab->method->pack(slab->panels + stretch * slab->stretch_floats + before, &lines);
}

static void take_turns(const Slab *slab, int64_t index, float *workspace) {
    const Method *method = slab->method;
    const Operands *o = &slab->operands;
    const Range range = range_of(method, &o->passing, index, slab->strips);
    const int64_t places = turns_per_stretch(slab), turns = places * stretch_count(o);
    Progress *progress = progress_of(slab, index);
    Strip strip = {.panels = workspace, .c = meeting_place(slab->c, o->passing.side, range.first, 0)};
    int64_t packed = -1;
    progress->workers++;
    for (int64_t turn = progress->next_turn++; turn < turns; turn = progress->next_turn++) {
        const int64_t stretch = turn / places, place = turn % places;
        if (stretch != packed) {
            strip.lines = lines_part(o->passing, range.first, range.count, stretch * o->stretch, o->stretch);
            strip.accumulate = slab->accumulate || stretch > 0;
            method->pack(workspace, &strip.lines);
            packed = stretch;
        }
        atomic_uchar *done = &progress->stretches_done[place];
        while (*done < stretch) sched_yield(); /* rare: that turn was taken a whole stretch ago */
        multiply_strip(method, &strip, slab->panels + stretch * slab->stretch_floats,
                       place * turn_lines(method, o->shared.side), o->shared.count);
        atomic_store_explicit(done, stretch + 1, memory_order_release);
    }
}

/* The strip where one more worker would get the most turns, or -1. Helpers look from different places. */
static int64_t lagging_strip(const Slab *slab, int64_t from) {
    const Operands *o = &slab->operands;
    const int64_t turns = turns_per_stretch(slab) * stretch_count(o);
    int64_t lagging = -1, most_lines = LEAST_HELPED_LINES - 1;
    for (int64_t i = from; i < from + slab->strips; i++) {
        const Progress *progress = progress_of(slab, i % slab->strips);
        const int64_t lines =
            (turns - progress->next_turn) * turn_lines(slab->method, o->shared.side) / (progress->workers + 1);
        if (lines <= most_lines) continue;
        lagging = i % slab->strips;
        most_lines = lines;
    }
    return lagging;
}

/* The tasks after the strips' own are helpers. */
static void pass_strips(const void *arguments, const Task *task) {
    const Slab *slab = arguments;
    if (slab->method->begin) slab->method->begin();
    if (task->index < slab->strips) {
        take_turns(slab, task->index, task->workspace);
    } else {
        for (int64_t strip = lagging_strip(slab, task->index); strip >= 0; strip = lagging_strip(slab, task->index))
            take_turns(slab, strip, task->workspace);
    }
    if (slab->method->end) slab->method->end();
}

static void multiply_slab(Launch *launch, Slab *slab) {
    const Method *method = slab->method;
    const Operands *o = &slab->operands;
    const int64_t threads = launch->device->threads, stretches = stretch_count(o);
    const int64_t strip_floats =
        packed_floats(method, o->passing.side, longest_range(method, &o->passing, slab->strips), o->stretch);
    slab->packers = part_count(method, &o->shared, ceil_div(3 * threads, stretches));
    if (!launch->measuring) memset(slab->progress, 0, (size_t)(slab->strips * slab->progress_bytes));
    run_tasks(launch, (Work){slab->packers * stretches}, pack_shared, slab);
    run_tasks(launch, (Work){slab->strips + threads, .workspace = strip_floats}, pass_strips, slab);
}

void multiply_together(Launch *launch, const Method *method, const Matmul *op) {
    const Operands o = operands_of(method, op);
    const int64_t lines = longest_range(method, &o.shared, ceil_div(o.shared.count, SLAB_LINES));
    Slab slab = {method, .stretch_floats = packed_floats(method, o.shared.side, lines, o.stretch)};
    const int64_t room = min_i64(MOST_STRETCHES, max_i64(1, SLAB_FLOATS / slab.stretch_floats));
    const int64_t stretches = min_i64(stretch_count(&o), room), depth = stretches * o.stretch;
    slab.panels = scratch_floats(launch, stretches * slab.stretch_floats);
    slab.strips = part_count(method, &o.passing, min_i64(launch->device->threads, o.passing.count / LEAST_STRIP_LINES));
    slab.progress_bytes = round_up((int64_t)sizeof(Progress) + lines / method->widths[o.shared.side], CACHE_LINE);
    slab.progress = scratch_take(launch, (size_t)(slab.strips * slab.progress_bytes));
    const size_t scratch_before = launch->scratch_used;
    for (int64_t first = 0; first < o.shared.count; first += lines) {
        for (int64_t k = 0; k < o.shared.depth; k += depth) {
            slab.operands = operands_part(o, first, lines, k, depth);
            slab.c = meeting_place(matrix_tile(op->c, 0, 0), o.passing.side, 0, first);
            slab.accumulate = op->accumulate || k > 0;
            launch->scratch_used = scratch_before;
            multiply_slab(launch, &slab);
        }
    }
}
