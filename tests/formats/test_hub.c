#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/interrupt.h"
#include "formats/hub.h"
#include "formats/mock_hub.h"
#include "support/check.h"

#define WEIGHTS "0123456789abcdefghijklmnopqrstuvwxyz"
#define INDEX(second) "{\"weight_map\": {\"a\": \"1.safetensors\", \"b\": \"" second "\"}}"

/* By sha256sum and git hash-object. */
#define WEIGHTS_SHA256 "74e7e5bb9d22d6db26bf76946d40fff3ea9f0346b884fd0694920fccfad15e33"
#define CONFIG_SHA1 "9e26dfeeb6e641a33dae4961196235bdb965b21b"
#define EMPTY_SHA1 "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"

static const MockFile summed[] = {{"config.json", "{}", CONFIG_SHA1},
                                  {"merges.txt", "", EMPTY_SHA1},
                                  {"model.safetensors", WEIGHTS, WEIGHTS_SHA256},
                                  {0}};
static const MockFile altered_config[] = {{"config.json", "[]", CONFIG_SHA1}, {0}};
static const MockFile single[] = {
    {"config.json", "{}"}, {"tokenizer.json", "{ }"}, {"model.safetensors", WEIGHTS}, {0}};
static const MockFile sharded[] = {{"config.json", "{}"},
                                   {"model.safetensors.index.json", INDEX("2.safetensors")},
                                   {"1.safetensors", "one"},
                                   {"2.safetensors", "two"},
                                   {0}};
static const MockFile lost_shard[] = {
    {"config.json", "{}"}, {"model.safetensors.index.json", INDEX("2.safetensors")}, {"1.safetensors", "one"}, {0}};
static const MockFile escaping[] = {
    {"config.json", "{}"}, {"model.safetensors.index.json", INDEX("../2.safetensors")}, {"1.safetensors", "one"}, {0}};
static const MockFile pickled[] = {{"config.json", "{}"}, {"pytorch_model.bin", "x"}, {0}};
static const MockFile adapter[] = {{"adapter_config.json", "{}"}, {"adapter_model.safetensors", "x"}, {0}};
static const MockFile tokenizer_alone[] = {{"tokenizer.json", "{}"}, {0}};
static const MockFile with_templates[] = {{"tokenizer.json", "{}"},
                                          {"additional_chat_templates/tool_use.jinja", "T", "etag-tools"},
                                          {"additional_chat_templates/rag.jinja", "R", "etag-rag"},
                                          {"additional_chat_templates/a b.jinja", "S", "etag-space"},
                                          {0}};

typedef struct Fixture {
    Arena *arena;
    MockHub *hub;
    const char *home;
    Error err;
} Fixture;

static Fixture start(MockBehaviour behaviour) {
    Fixture f = {arena_new()};
    f.hub = mock_hub_start(f.arena, behaviour);
    f.home = temporary_directory(f.arena);
    clearenv();
    setenv("HOME", f.home, 1);
    setenv("HF_ENDPOINT", f.hub->endpoint, 1);
    setenv("HF_HUB_ETAG_TIMEOUT", "1500000000", 1);
    return f;
}

static const char *resolve(Fixture *f, const char *name, HubFiles files) {
    const char *directory = hub_resolve(f->arena, name, files, &f->err);
    assert_ok(directory, &f->err);
    return directory;
}

static const char *content_of(Fixture *f, const char *directory, const char *name) {
    Bytes bytes = {0};
    assert_ok(file_map(f->arena, path_join(f->arena, directory, name), &bytes, &f->err), &f->err);
    return arena_strndup(f->arena, bytes.data, bytes.size);
}

static const char *cache_of(Fixture *f) {
    return path_join(f->arena, f->home, ".cache/huggingface/hub/models--owner--model");
}

static const struct {
    const char *why;
    MockBehaviour behaviour;
    const char *failure; /* NULL: every file arrives */
    const char *name;    /* NULL: owner/model */
} cases[] = {
    {"one file", {single}},
    {"shards", {sharded}},
    {"an adapter", {adapter}},
    {"a revision with slashes", {single}, .name = "owner/model@refs/pr/1"},
    {"a commit", {single}, .name = "owner/model@" MOCK_COMMIT},
    {"a busy server", {single, .busy_answers = 2}},
    {"more breaks than attempts, each after progress", {single, .weight_bytes = 7}},
    {"breaks without ranges", {single, .weight_bytes = 7, .ignores_ranges = true}, "downloading model.safetensors"},
    {"more bytes than announced", {single, .announced_surplus = -1}, "more than the 35 bytes"},
    {"fewer bytes than announced", {single, .announced_surplus = 1}, "36 of 37 bytes"},
    {"both kinds of checksum, and an empty file", {summed}},
    {"a checksum over a resumed download", {summed, .weight_bytes = 7}},
    {"damage that a second try mends", {summed, .damaged_bodies = 1}},
    {"damage before a break", {summed, .weight_bytes = 7, .damaged_bodies = 1}},
    {"lasting damage", {summed, .damaged_bodies = 2}, "should be " WEIGHTS_SHA256},
    {"a small file with other bytes of the right size", {altered_config}, "config.json: it arrived damaged"},
    {"a missing shard", {lost_shard}, "2.safetensors is missing"},
    {"no safetensors", {pickled}, "Only safetensors"},
    {"a shard outside the snapshot", {escaping}, "not a safetensors file beside it"},
    {"an ETag outside the cache", {single, .etag = "../../x"}, "no valid commit and ETag"},
    {"a commit outside the cache", {single, .commit = "../../x"}, "no valid commit and ETag"},
    {"a redirect to a local file", {single, .redirect = "file:///absent"}, "not an http or https address"},
    {"a gated model", {single, .token = "secret"}, "set HF_TOKEN"},
    {"a mistyped path like a hub name", {single}, "runs/dmeo: no such file, and not a hub model", "runs/dmeo"},
};

static void downloads_arrive_whole_or_fail(void **state) {
    for (size_t i = 0; i < COUNT(cases); i++) {
        Fixture f = start(cases[i].behaviour);
        const char *name = cases[i].name ? cases[i].name : "owner/model", *failure = cases[i].failure;
        const char *directory = hub_resolve(f.arena, name, HUB_WITH_WEIGHTS, &f.err);
        if (failure ? directory || !strstr(f.err.message, failure) : !directory) {
            fail_msg("%s: found %s", cases[i].why, directory ? directory : f.err.message);
        }
        for (const MockFile *file = cases[i].behaviour.files; directory && file->name; file++) {
            assert_string_equal(content_of(&f, directory, file->name), file->content);
        }
        if (failure) assert_false(path_exists(path_join(f.arena, cache_of(&f), "refs/main")));
        arena_free(f.arena);
    }
}

static void paths_never_reach_the_server(void **state) {
    static const char *const absent[] = {"absent", "./a/b", "/a/b", "a/b/c", "a/b/", "a/config.json", "a/b@../x", ""};
    Fixture f = start((MockBehaviour){single});
    assert_string_equal(resolve(&f, "tests/formats", HUB_WITH_WEIGHTS), "tests/formats");
    for (size_t i = 0; i < COUNT(absent); i++) {
        const bool found = hub_resolve(f.arena, absent[i], HUB_SMALL_FILES, &f.err);
        assert_refused(found, &f.err, "no such file, and not a hub model");
    }
    assert_int_equal(f.hub->requests, 0);
    arena_free(f.arena);
}

static void the_cache_has_the_standard_layout_and_is_reused(void **state) {
    Fixture f = start((MockBehaviour){single});
    const char *directory = resolve(&f, "owner/model", HUB_SMALL_FILES);
    assert_string_equal(directory, path_join(f.arena, cache_of(&f), "snapshots/" MOCK_COMMIT));
    assert_string_equal(content_of(&f, cache_of(&f), "refs/main"), MOCK_COMMIT);
    char target[256] = {0};
    assert_true(readlink(path_join(f.arena, directory, "config.json"), target, sizeof target - 1) > 0);
    assert_string_equal(target, "../../blobs/etag-config.json");
    assert_int_equal(f.hub->weight_bytes_sent, 0);

    resolve(&f, "owner/model", HUB_WITH_WEIGHTS);
    f.hub->behaviour.commit = "ffffffffffffffffffffffffffffffffffffffff";
    assert_string_equal(content_of(&f, resolve(&f, "owner/model", HUB_WITH_WEIGHTS), "model.safetensors"), WEIGHTS);
    assert_string_equal(content_of(&f, cache_of(&f), "refs/main"), f.hub->behaviour.commit);
    assert_int_equal(f.hub->downloads, 3);
    arena_free(f.arena);
}

static void named_chat_templates_arrive(void **state) {
    for (int mirror = 0; mirror <= 1; mirror++) {
        Fixture f = start((MockBehaviour){with_templates, .lists_nothing = mirror});
        const char *folder =
            path_join(f.arena, resolve(&f, "owner/model", HUB_SMALL_FILES), "additional_chat_templates");
        assert_string_equal(content_of(&f, folder, "tool_use.jinja"), "T");
        if (!mirror) assert_string_equal(content_of(&f, folder, "rag.jinja"), "R");
        assert_int_equal(f.hub->downloads, mirror ? 2 : 3);
        arena_free(f.arena);
    }
}

static void an_interrupted_download_goes_on(void **state) {
    for (int ignores_ranges = 0; ignores_ranges <= 1; ignores_ranges++) {
        Fixture f = start((MockBehaviour){single, .ignores_ranges = ignores_ranges});
        make_file(f.arena, path_join(f.arena, cache_of(&f), "blobs/etag-model.safetensors.incomplete"),
                  bytes_of("0123456789"));
        assert_string_equal(content_of(&f, resolve(&f, "owner/model", HUB_WITH_WEIGHTS), "model.safetensors"), WEIGHTS);
        assert_int_equal(f.hub->weight_bytes_sent, ignores_ranges ? 36 : 26);
        arena_free(f.arena);
    }
}

static bool asks_once(void *polls) {
    return ++*(int *)polls == 1;
}

static void the_caller_can_end_a_download(void **state) {
    Fixture f = start((MockBehaviour){tokenizer_alone});
    int polls = 0;
    interrupt_set_poll(asks_once, &polls);
    const char *directory = hub_resolve(f.arena, "owner/model", HUB_SMALL_FILES, &f.err);
    interrupt_set_poll(NULL, NULL);
    assert_null(directory);
    assert_non_null(strstr(f.err.message, "interrupted"));
    assert_int_equal(polls, 1);
    arena_free(f.arena);
}

static void only_a_complete_snapshot_serves_without_the_hub(void **state) {
    Fixture f = start((MockBehaviour){sharded});
    const char *directory = resolve(&f, "owner/model", HUB_WITH_WEIGHTS);
    const int requests = f.hub->requests;
    setenv("HF_HUB_OFFLINE", "True", 1);
    assert_string_equal(resolve(&f, "owner/model", HUB_WITH_WEIGHTS), directory);
    assert_refused(hub_resolve(f.arena, "owner/other", HUB_SMALL_FILES, &f.err), &f.err, "HF_HUB_OFFLINE");
    assert_int_equal(f.hub->requests, requests);

    unsetenv("HF_HUB_OFFLINE");
    mock_hub_stop(f.hub);
    assert_string_equal(resolve(&f, "owner/model", HUB_WITH_WEIGHTS), directory);
    unlink(path_join(f.arena, cache_of(&f), "blobs/etag-2.safetensors"));
    assert_refused(hub_resolve(f.arena, "owner/model", HUB_WITH_WEIGHTS, &f.err), &f.err, "2.safetensors is missing");
    arena_free(f.arena);
}

static void damaged_bytes_never_stay_in_the_cache(void **state) {
    Fixture f = start((MockBehaviour){summed, .damaged_bodies = 2});
    const char *blob = path_join(f.arena, cache_of(&f), "blobs/" WEIGHTS_SHA256);
    const char *leftover = arena_printf(f.arena, "%s.incomplete", blob);
    assert_null(hub_resolve(f.arena, "owner/model", HUB_WITH_WEIGHTS, &f.err));
    assert_false(path_exists(blob) || path_exists(leftover));
    make_file(f.arena, leftover, bytes_of("not its start"));
    assert_string_equal(content_of(&f, resolve(&f, "owner/model", HUB_WITH_WEIGHTS), "model.safetensors"), WEIGHTS);
    arena_free(f.arena);
}

static void the_token_goes_to_the_hub_alone(void **state) {
    Fixture f = start((MockBehaviour){single, .token = "from-file"});
    make_file(f.arena, path_join(f.arena, f.home, ".cache/huggingface/token"), bytes_of("from-file\n"));
    resolve(&f, "owner/model", HUB_SMALL_FILES);
    f.hub->behaviour.token = "from-variable";
    setenv("HF_TOKEN", "from-variable", 1);
    resolve(&f, "owner/model", HUB_WITH_WEIGHTS);
    assert_int_equal(f.hub->weight_bytes_sent, 36);
    assert_false(f.hub->token_left_the_hub);
    arena_free(f.arena);
}

static void each_variable_wins_over_the_one_before(void **state) {
    static const char *const places[][2] = {{"XDG_CACHE_HOME", "huggingface/hub/"},
                                            {"HF_HOME", "hub/"},
                                            {"HUGGINGFACE_HUB_CACHE", ""},
                                            {"HF_HUB_CACHE", ""}};
    Fixture f = start((MockBehaviour){tokenizer_alone});
    for (size_t i = 0; i < COUNT(places); i++) {
        setenv(places[i][0], arena_printf(f.arena, "~/%zu", i), 1);
        const char *expected =
            arena_printf(f.arena, "%s/%zu/%smodels--owner--model/snapshots/" MOCK_COMMIT, f.home, i, places[i][1]);
        assert_string_equal(resolve(&f, "owner/model", HUB_SMALL_FILES), expected);
    }
    setenv("HF_HUB_DOWNLOAD_TIMEOUT", "soon", 1);
    assert_refused(hub_resolve(f.arena, "owner/model", HUB_SMALL_FILES, &f.err), &f.err, "HF_HUB_DOWNLOAD_TIMEOUT");
    arena_free(f.arena);
}

static void a_proxy_carries_the_requests(void **state) {
    Fixture f = start((MockBehaviour){tokenizer_alone});
    MockHub *proxy = mock_hub_start(f.arena, (MockBehaviour){tokenizer_alone});
    setenv("HTTP_PROXY", proxy->endpoint, 1);
    resolve(&f, "owner/model", HUB_SMALL_FILES);
    assert_int_equal(proxy->downloads, 1);
    assert_int_equal(f.hub->requests, 0);
    arena_free(f.arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(downloads_arrive_whole_or_fail),
        cmocka_unit_test(paths_never_reach_the_server),
        cmocka_unit_test(the_cache_has_the_standard_layout_and_is_reused),
        cmocka_unit_test(named_chat_templates_arrive),
        cmocka_unit_test(an_interrupted_download_goes_on),
        cmocka_unit_test(the_caller_can_end_a_download),
        cmocka_unit_test(only_a_complete_snapshot_serves_without_the_hub),
        cmocka_unit_test(damaged_bytes_never_stay_in_the_cache),
        cmocka_unit_test(the_token_goes_to_the_hub_alone),
        cmocka_unit_test(each_variable_wins_over_the_one_before),
        cmocka_unit_test(a_proxy_carries_the_requests),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
