/* Plays all stages' timetables against each other, with sends that block until they are received. */
#include "support/check.h"
#include "train/timetable.h"

enum { MOST_STAGES = 6, MOST_BUFFERS = 32, MOST_SLOTS = 64, MOST_CHUNKS = 3, MOST_BATCH = 32 };

typedef struct Player {
    Timetable table;
    int64_t phase;                          /* three for each turn: its first batch, its pass, its second batch */
    bool done[MOST_BATCH];                  /* of the batch in hand */
    int64_t held[MOST_BUFFERS];             /* the pass that is to use what a buffer holds */
    int64_t slots[MOST_CHUNKS][MOST_SLOTS]; /* 1 + the micro-batch in each */
} Player;

static int64_t pass_name(Direction direction, int segment, int64_t micro_batch) {
    return (micro_batch * MOST_STAGES * MOST_CHUNKS + segment) * DIRECTIONS + direction;
}

static Transfers batch_in_hand(const Player *player) {
    if (player->phase == 3 * player->table.count || player->phase % 3 == 1) return (Transfers){0};
    const Turn *turn = &player->table.turns[player->phase / 3];
    return player->phase % 3 == 0 ? turn->awaited : turn->then;
}

/* The first that is left of a stage's sends to a peer, or of its receives from it; -1 if it has started none. */
static int first_open(const Player *player, bool sends, int peer) {
    const Transfers batch = batch_in_hand(player);
    for (int i = 0; i < batch.count; i++) {
        if (!player->done[i] && batch.items[i].sends == sends && batch.items[i].peer == peer) return i;
    }
    return -1;
}

static bool deliver(Player *players, int from, int to) {
    const int sent = first_open(&players[from], true, to), received = first_open(&players[to], false, from);
    if (sent < 0 || received < 0) return false;
    const Transfers sends = batch_in_hand(&players[from]), receives = batch_in_hand(&players[to]);
    REQUIRE(sends.items && receives.items);
    players[to].held[receives.items[received].buffer] = players[from].held[sends.items[sent].buffer];
    return players[from].done[sent] = players[to].done[received] = true;
}

static void run_pass(Player *player, const PipelineShape *shape, int stage) {
    const Turn *turn = &player->table.turns[player->phase / 3];
    const int segment = turn->chunk * shape->stages + stage, way = turn->direction == FORWARD ? 1 : -1;
    const int last = shape->stages * shape->chunks - 1;
    assert_int_equal(turn->input == NO_BUFFER, segment == (way > 0 ? 0 : last));
    assert_int_equal(turn->output == NO_BUFFER, segment == (way > 0 ? last : 0));
    if (turn->input != NO_BUFFER)
        assert_int_equal(player->held[turn->input], pass_name(turn->direction, segment, turn->micro_batch));
    if (turn->output != NO_BUFFER)
        player->held[turn->output] = pass_name(turn->direction, segment + way, turn->micro_batch);
    int64_t *slot = &player->slots[turn->chunk][turn->slot];
    assert_int_equal(*slot, way > 0 ? 0 : 1 + turn->micro_batch);
    *slot = way > 0 && shape->backward ? 1 + turn->micro_batch : 0;
}

static bool advance(Player *player, const PipelineShape *shape, int stage) {
    const Transfers batch = batch_in_hand(player);
    assert_in_range(batch.count, 0, MOST_BATCH);
    for (int i = 0; i < batch.count; i++) {
        if (!player->done[i]) return false;
    }
    if (player->phase == 3 * player->table.count) return false;
    if (player->phase % 3 == 1) run_pass(player, shape, stage);
    memset(player->done, 0, sizeof player->done);
    player->phase++;
    return true;
}

static void play(const PipelineShape *shape) {
    Arena *arena = arena_new();
    Player *players = ARENA_ARRAY(arena, Player, shape->stages);
    for (int stage = 0; stage < shape->stages; stage++) {
        players[stage].table = timetable_new(arena, shape, stage);
        assert_in_range(players[stage].table.buffers, 0, MOST_BUFFERS);
    }
    for (bool moved = true; moved;) {
        moved = false;
        for (int stage = 0; stage < shape->stages; stage++) {
            moved |= advance(&players[stage], shape, stage);
            for (int peer = 0; peer < shape->stages; peer++) moved |= deliver(players, stage, peer);
        }
    }
    const int64_t passes = shape->micro_batches * shape->chunks * (shape->backward ? 2 : 1);
    for (int stage = 0; stage < shape->stages; stage++) {
        assert_int_equal(players[stage].phase, 3 * passes);
        if (shape->chunks > 1 || !shape->backward) continue;
        assert_int_equal(players[stage].table.slots[0], min_i64(shape->stages - stage, shape->micro_batches));
    }
    arena_free(arena);
}

static void every_pass_gets_its_own_input_and_no_stage_waits_for_ever(void **state) {
    for (int stages = 2; stages <= MOST_STAGES; stages++) {
        for (int chunks = 1; chunks <= MOST_CHUNKS; chunks++) {
            for (int64_t micro_batches = 1; micro_batches <= 14; micro_batches++) {
                play(&(PipelineShape){stages, chunks, micro_batches, stages, true});
                play(&(PipelineShape){stages, chunks, micro_batches, stages + 1, true});
                play(&(PipelineShape){stages, chunks, micro_batches, stages, false});
            }
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_pass_gets_its_own_input_and_no_stage_waits_for_ever)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
