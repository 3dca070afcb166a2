#include "train/timetable.h"

#include <stdlib.h>

enum { UNKNOWN = -1 };

typedef struct Simulation {
    PipelineShape shape;
    int64_t passes; /* of one stage in one direction */
    int64_t extra_warm_up;
    int64_t *ends; /* by pass_number */
} Simulation;

/* A pass of one segment. */
typedef struct Work {
    Direction direction;
    int segment;
    int64_t micro_batch;
} Work;

static int64_t pass_number(const Simulation *sim, Work work) {
    const int64_t segments = (int64_t)sim->shape.stages * sim->shape.chunks;
    return (work.direction * segments + work.segment) * sim->shape.micro_batches + work.micro_batch;
}

static int64_t duration(Work work) {
    return work.direction == FORWARD ? 1 : 2;
}

static int64_t warm_up(const Simulation *sim, int stage) {
    const PipelineShape *shape = &sim->shape;
    const int64_t later = shape->stages - stage - 1;
    const int64_t usual = shape->chunks == 1 ? later : 2 * later + (shape->chunks - 1) * shape->group;
    return shape->backward ? min_i64(usual + sim->extra_warm_up, sim->passes) : sim->passes;
}

/* For each group, for each chunk (backward: last first), for each micro-batch. */
static Work work_in_turn(const Simulation *sim, int stage, int64_t turn) {
    const PipelineShape *shape = &sim->shape;
    const int64_t early = warm_up(sim, stage), steady = turn - early;
    Direction direction = FORWARD;
    int64_t index = turn;
    if (steady >= 2 * (sim->passes - early)) {
        direction = BACKWARD;
        index = turn - sim->passes;
    } else if (steady >= 0) {
        direction = steady % 2 == 0 ? FORWARD : BACKWARD;
        index = steady / 2 + (direction == FORWARD ? early : 0);
    }
    const int64_t first = index / (shape->group * shape->chunks) * shape->group;
    const int64_t size = min_i64(shape->group, shape->micro_batches - first), inside = index - first * shape->chunks;
    const int chunk = (int)(direction == FORWARD ? inside / size : shape->chunks - 1 - inside / size);
    return (Work){direction, chunk * shape->stages + stage, first + inside % size};
}

/* The pass that gives this one its input (`way` -1) or takes its output (+1), if it is on another segment. */
static bool neighbour(const Simulation *sim, Work work, int way, Work *other) {
    *other = work;
    other->segment += work.direction == FORWARD ? way : -way;
    return other->segment >= 0 && other->segment < sim->shape.stages * sim->shape.chunks;
}

static int64_t turn_count(const Simulation *sim) {
    return sim->passes * (sim->shape.backward ? 2 : 1);
}

static int64_t ready_time(const Simulation *sim, Work work) {
    Work before;
    if (neighbour(sim, work, -1, &before)) return sim->ends[pass_number(sim, before)];
    return work.direction == FORWARD ? 0 : sim->ends[pass_number(sim, (Work){FORWARD, work.segment, work.micro_batch})];
}

/* False if the stages come to wait for each other, as they can when the micro-batches do not fill their groups. */
static bool simulate(Arena *arena, Simulation *sim) {
    const int stages = sim->shape.stages;
    int64_t *turns = ARENA_ARRAY(arena, int64_t, stages), *clocks = ARENA_ARRAY(arena, int64_t, stages);
    for (int64_t i = 0; i < DIRECTIONS * sim->passes * stages; i++) sim->ends[i] = UNKNOWN;
    int64_t left = stages * turn_count(sim);
    for (int64_t before = left + 1; left > 0 && left < before;) {
        before = left;
        for (int stage = 0; stage < stages; stage++) {
            for (; turns[stage] < turn_count(sim); turns[stage]++, left--) {
                const Work work = work_in_turn(sim, stage, turns[stage]);
                if (ready_time(sim, work) == UNKNOWN) break;
                clocks[stage] = max_i64(clocks[stage], ready_time(sim, work)) + duration(work);
                sim->ends[pass_number(sim, work)] = clocks[stage];
            }
        }
    }
    return left == 0;
}

/* A transfer that a stage takes part in, and the turn that makes or uses its data. */
typedef struct Event {
    int64_t time, turn;
    int sender, peer;
    bool sends;
} Event;

static int compare_events(const void *left, const void *right) {
    const Event *a = left, *b = right;
    return a->time != b->time ? (a->time > b->time) - (a->time < b->time) : a->sender - b->sender;
}

/* Places that are taken and given back. One is not taken again before its `free_from` turn. */
typedef LIST(int64_t) Pool;

static int take_place(Arena *arena, Pool *pool, int64_t turn) {
    int place = 0;
    while (place < pool->count && pool->items[place] > turn) place++;
    if (place == pool->count) LIST_PUSH(arena, *pool, 0);
    pool->items[place] = INT64_MAX;
    return place;
}

typedef struct Writer {
    Arena *arena;
    Turn *turns;
    LIST(Event) events;
    int64_t next_event;
    Pool buffers;
} Writer;

static void list_events(Writer *w, const Simulation *sim, int stage) {
    for (int64_t turn = 0; turn < turn_count(sim); turn++) {
        const Work work = work_in_turn(sim, stage, turn);
        Work other;
        if (neighbour(sim, work, -1, &other)) {
            const int peer = other.segment % sim->shape.stages;
            LIST_PUSH(w->arena, w->events, (Event){sim->ends[pass_number(sim, other)], turn, peer, peer});
        }
        if (neighbour(sim, work, +1, &other)) {
            const int peer = other.segment % sim->shape.stages;
            LIST_PUSH(w->arena, w->events, (Event){sim->ends[pass_number(sim, work)], turn, stage, peer, true});
        }
    }
    if (w->events.count > 0) qsort(w->events.items, (size_t)w->events.count, sizeof(Event), compare_events);
}

/* A buffer that has been sent from rests for a turn, so that the next pass need not wait for its transfer. */
static Transfers transfers_until(Writer *w, int64_t time, int64_t turn) {
    Transfers batch = {0};
    for (; w->next_event < w->events.count && w->events.items[w->next_event].time <= time; w->next_event++) {
        const Event *event = &w->events.items[w->next_event];
        Turn *user = &w->turns[event->turn];
        int *buffer = event->sends ? &user->output : &user->input;
        *buffer = take_place(w->arena, &w->buffers, turn);
        w->buffers.items[*buffer] = event->turn + (event->sends ? 2 : 1);
        LIST_PUSH(w->arena, batch, (Transfer){event->sends, event->peer, *buffer});
    }
    return batch;
}

Timetable timetable_new(Arena *arena, const PipelineShape *shape, int stage) {
    Simulation sim = {*shape, shape->micro_batches * shape->chunks};
    sim.ends = ARENA_ARRAY(arena, int64_t, DIRECTIONS * sim.passes * shape->stages);
    while (!simulate(arena, &sim)) sim.extra_warm_up++;

    Timetable table = {ARENA_ARRAY(arena, Turn, turn_count(&sim)), turn_count(&sim),
                       ARENA_ARRAY(arena, int, shape->chunks)};
    Writer w = {arena, table.turns};
    list_events(&w, &sim, stage);
    Pool *slots = ARENA_ARRAY(arena, Pool, shape->chunks);
    int *slot_of = ARENA_ARRAY(arena, int, sim.passes);
    for (int64_t i = 0; i < table.count; i++) {
        const Work work = work_in_turn(&sim, stage, i);
        table.turns[i] = (Turn){work.direction, work.segment / shape->stages, work.micro_batch, .input = NO_BUFFER,
                                .output = NO_BUFFER};
    }
    for (int64_t i = 0; i < table.count; i++) {
        Turn *turn = &table.turns[i];
        const Work work = work_in_turn(&sim, stage, i);
        const int64_t end = sim.ends[pass_number(&sim, work)];
        int *slot = &slot_of[turn->chunk * shape->micro_batches + turn->micro_batch];
        if (turn->direction == FORWARD) *slot = take_place(arena, &slots[turn->chunk], i);
        if (turn->direction == BACKWARD || !shape->backward) slots[turn->chunk].items[*slot] = i + 1;
        turn->slot = *slot;
        turn->awaited = transfers_until(&w, end - duration(work), i);
        turn->then = transfers_until(&w, end, i);
    }
    for (int chunk = 0; chunk < shape->chunks; chunk++) table.slots[chunk] = (int)slots[chunk].count;
    table.buffers = (int)w.buffers.count;
    return table;
}
