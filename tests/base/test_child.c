/* A child that is slow, dies, stops reading or floods its pipes never hangs or kills its parent. */
#include <math.h>

#include "base/child.h"
#include "support/check.h"
#include "text/utf8.h"

static Child *start_shell(Arena *arena, const char *command) {
    Error err;
    const char *const arguments[] = {"sh", "-c", command, NULL}, *const settings[] = {"HOME=elsewhere", NULL};
    Child *child = child_start(arena, "the child", arguments, settings, &err);
    assert_ok(child, &err);
    return child;
}

static void assert_receives(Child *child, const char *expected) {
    Error err;
    Bytes line;
    assert_ok(child_receive(child, INFINITY, &line, &err), &err);
    assert_string_equal(line.data, expected);
}

static void far_more_than_a_pipe_holds_may_be_sent_at_once(void **state) {
    enum { LINES = 20000 };
    Arena *arena = arena_new();
    Child *child = start_shell(arena, "cat");
    for (int i = 0; i < LINES; i++) child_send(child, bytes_of(arena_printf(arena, "%100d", i)));
    for (int i = 0; i < LINES; i++) assert_receives(child, arena_printf(arena, "%100d", i));
    arena_free(arena);
}

static void settings_replace_the_environments_and_a_last_line_needs_no_end(void **state) {
    Arena *arena = arena_new();
    assert_receives(start_shell(arena, "printf %s \"$HOME\""), "elsewhere");
    arena_free(arena);
}

static void failures_are_reported_in_time(void **state) {
    static const struct {
        const char *command;
        double seconds;
        const char *message;
    } cases[] = {
        {"exit 3", 60, "exited with status 3"}, /* with input unread, which raises SIGPIPE */
        {"kill -9 $$", 60, "signal 9"},
        {"sleep 100 & exit 4", 60, "exited with status 4"}, /* its own child keeps the pipe open */
        {"sleep 100", 0.05, "no answer in 0.05 seconds"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        const double start = seconds_now();
        Arena *arena = arena_new();
        Child *child = start_shell(arena, cases[i].command);
        child_send(child, (Bytes){arena_alloc(arena, 1 << 20), 1 << 20});
        Error err;
        Bytes line;
        assert_refused(child_receive(child, cases[i].seconds, &line, &err), &err, cases[i].message);
        arena_free(arena);
        assert_true(seconds_now() - start < 30);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(far_more_than_a_pipe_holds_may_be_sent_at_once),
                                       cmocka_unit_test(settings_replace_the_environments_and_a_last_line_needs_no_end),
                                       cmocka_unit_test(failures_are_reported_in_time)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
