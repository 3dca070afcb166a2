/* The public API on two context ranks, against the golden model qwen3_5. The program starts itself under mpirun. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "api/golden.h"
#include "base/file.h"
#include "comm/exchange.h"
#include "comm/world.h"
#include "support/check.h"

static const char *const modes[] = {"chunkwise", "headwise"};

static braid_model *open_cut(bool trainable, const char *mode) {
    return open_golden_model(trainable,
                             (const char *[]){"--context-parallel-size", "2", "--linear-cp-mode", mode, "--device",
                                              "cpu", "--distributed-timeout-minutes", "1", NULL});
}

static void borders_are_resolved_or_refused(void **state) {
    static const BorderCase cases[] = {
        {"padded borders that end at the tokens", SLOTS, {0, 45, 48, REAL}, {0, 48, 56, SLOTS}},
        {"padded borders that no size aligns", SLOTS - 1, {0, 45, 48, REAL}, {0, 47, 53, SLOTS - 1}},
        {"padded borders that end short", SLOTS, {0, 45, 48, REAL}, {0, 48, 56, 196}, "ends at 196"},
        {"no padded borders, and no padding", REAL, {0, 45, 48, REAL}},
        {"one document across the cut, extended over the padding", 61, {0, 45}, .first_alone = true},
        {"one document, and a rank with nothing but padding", SLOTS, {0, 45}, .first_alone = true},
        {"several documents, and padding of unknown place", SLOTS, {0, 45, 48, REAL}, {0}, "Give cu_seqlens_padded"},
        {"a document longer than its slot", SLOTS, {0, 45, 48, REAL}, {0, 40, 56, SLOTS}, "padded slot has 40"},
        {"a first border other than 0", SLOTS, {1, 45, 48, REAL}, {0}, "starts at 1"},
        {"falling borders", SLOTS, {0, 48, 45, REAL}, {0}, "falls from 48"},
        {"an end beyond the tokens", 100, {0, 45, 48, REAL}, {0}, "beyond the 100"},
    };
    for (size_t m = 0; m < COUNT(modes); m++) {
        braid_model *model = open_cut(false, modes[m]);
        for (size_t i = 0; i < COUNT(cases); i++) check_border_case(*state, model, &cases[i]);
        braid_close(model);
    }
}

/* The one row of the rules that is about a single context rank: here each process is a data rank. */
static void without_a_cut_the_tail_is_padding(void **state) {
    braid_model *model = open_golden_model(false, (const char *[]){"--device", "cpu", NULL});
    check_border_case(*state, model, &(BorderCase){"several documents and padding", SLOTS, {0, 45, 48, REAL}});
    braid_close(model);
}

static void an_own_loop_takes_the_golden_adamw_steps(void **state) {
    for (size_t m = 0; m < COUNT(modes); m++) {
        braid_model *model = open_cut(true, modes[m]);
        check_adamw_steps(*state, model);
        braid_close(model);
    }
}

static void ranks_that_bring_different_batches_are_all_refused(void **state) {
    const int32_t *ids = ((const Golden *)*state)->ids;
    const int rank = braid_rank().rank;
    const struct {
        braid_batch batch;
        const char *refusal;
    } cases[] = {
        {{ids + 20L * rank, 20, 1, (int32_t[]){0, 20}}, "the same whole batch"},
        {{ids, 20, 2, (int32_t[]){0, 9 + rank, 20}}, "the same whole batch"},
        {{ids, 20, 1, (int32_t[]){rank, 20}}, "starts at 1"},
    };
    braid_model *model = open_cut(false, modes[0]);
    for (size_t i = 0; i < COUNT(cases); i++) {
        braid_error error = {0};
        assert_false(braid_score(model, &cases[i].batch, NULL, NULL, &error));
        assert_non_null(strstr(error.message, cases[i].refusal));
    }
    braid_close(model);
}

static void a_later_mesh_takes_the_communicators_of_an_earlier_one(void **state) {
    Error err;
    assert_true(world_start(NULL, &err));
    void *communicators[2];
    for (size_t i = 0; i < COUNT(communicators); i++) {
        Arena *arena = arena_new();
        Group *all = mesh_group(mesh_of_hosts(arena), AXES_ALL);
        int sent = world()->rank + 7;
        host_broadcast(all, &sent, sizeof sent, 1);
        assert_int_equal(sent, 8);
        communicators[i] = all->communicators[LANE_HOST];
        arena_free(arena);
    }
    assert_ptr_equal(communicators[0], communicators[1]);
}

static void two_ranks_start(void **state) {
    puts("skipped: braid was built without MPI");
    skip();
}

static int start_ranks(char *program) {
    Arena *arena = arena_new();
    const bool has_mpi = path_exists(path_join(arena, path_parent(arena, program), "../libbraid_mpi.so"));
    arena_free(arena);
    const struct CMUnitTest tests[] = {cmocka_unit_test(two_ranks_start)};
    if (!has_mpi) return cmocka_run_group_tests(tests, NULL, NULL);
    setenv("ASAN_OPTIONS", "detect_leaks=0", 1); /* Open MPI leaks */
    execlp("mpirun", "mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "btl",
           "self,vader", "--mca", "pml", "ob1", "-np", "2", program, NULL);
    perror("mpirun");
    return 1;
}

int main(int count, char **arguments) {
    const char *rank = getenv("OMPI_COMM_WORLD_RANK");
    if (!rank) return start_ranks(arguments[0]);
    /* The first rank reports. The other's failures show in the exit status. */
    if (strcmp(rank, "0") != 0 && !(freopen("/dev/null", "w", stdout) && freopen("/dev/null", "w", stderr))) return 1;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(borders_are_resolved_or_refused),
        cmocka_unit_test(without_a_cut_the_tail_is_padding),
        cmocka_unit_test(an_own_loop_takes_the_golden_adamw_steps),
        cmocka_unit_test(ranks_that_bring_different_batches_are_all_refused),
        cmocka_unit_test(a_later_mesh_takes_the_communicators_of_an_earlier_one),
    };
    return cmocka_run_group_tests(tests, read_golden, free_golden);
}
