#include <string.h>

#include "options/help.h"
#include "options/presets.h"
#include "options/value.h"
#include "support/check.h"

typedef struct Case {
    const char *why;
    const char *flags; /* parted by spaces */
    const char *yaml;
    size_t yaml_size; /* where it has zero bytes */
    Command command;  /* 0: train */
    const char *name, *json;
    const char *refusal;
} Case;

static const Case cases[] = {
    {"a default", "", .name = "seed", .json = "1234"},
    {"no value", "", .name = "model", .json = "null"},
    {"an equals sign", "--seed=7", .name = "seed", .json = "7"},
    {"the last flag counts", "--seed 1 --seed 2", .name = "seed", .json = "2"},
    {"underscores", "--hidden_size 8", .name = "hidden-size", .json = "8"},
    {"an older spelling", "--hybrid-override-pattern G-", .name = "hybrid-layer-pattern", .json = "\"G-\""},
    {"a whole number with an exponent", "--seed 2.5e6", .name = "seed", .json = "2500000"},
    {"all 63 bits", "--seed 9223372036854775807", .name = "seed", .json = "9223372036854775807"},
    {"a pattern of dashes", "--hybrid-layer-pattern --*-", .name = "hybrid-layer-pattern", .json = "\"--*-\""},
    {"a pattern after one dash", "--hybrid-layer-pattern -G", .name = "hybrid-layer-pattern", .json = "\"-G\""},
    {"a list ends at a flag", "--data-path 0.3 a b --seed 1", .name = "data-path", .json = "[\"0.3\",\"a\",\"b\"]"},
    {"plan takes train's flags", "--lr 0.5", .command = COMMAND_PLAN, .name = "lr", .json = "0.5"},
    {"a fraction", "--seed 1.5", .refusal = "--seed takes a whole number, not '1.5'"},
    {"an overflow", "--seed 9223372036854775808", .refusal = "whole number"},
    {"an empty number", "--lr=", .refusal = "takes a number"},
    {"not a number", "--lr nan", .refusal = "takes a number"},
    {"a negative number is a value", "--lr -1e-3", .refusal = "--lr is -1e-3, but must be at least 0"},
    {"above the range", "--threads 5000", .refusal = "at least 1 and at most 4096"},
    {"a wrong choice", "--device tpu", .refusal = "auto, cpu, cuda"},
    {"a missing value", "--seed --bf16", .refusal = "--seed needs a value"},
    {"a misspelling", "--hiden-size 8", .refusal = "Did you mean --hidden-size?"},
    {"nothing near", "--zzzzzzzz", .refusal = "--help"},
    {"one dash", "-seed 1", .refusal = "two dashes"},
    {"an unquoted phrase", "--seed 1 2", .refusal = "'2', after '1', belongs to no flag"},
    {"another command's flag", "--lr 1", .command = COMMAND_SCORE, .refusal = "braid score has no use for --lr"},
    {"two precisions", "--fp32 --bf16", .refusal = "exclude each other"},
    {"an unknown preset", "--preset old", .refusal = "modern"},
    {"a missing run file", "absent.yaml", .refusal = "there is no run file absent.yaml"},
    {"two run files", "b.yaml", "seed: 1", .refusal = "two run files"},

    {"a run file", "", "hidden_size: 8\n", .name = "hidden-size", .json = "8"},
    {"an empty run file", "", "# nothing\n", .name = "seed", .json = "1234"},
    {"null sets nothing", "", "seed: null", .name = "seed", .json = "1234"},
    {"a flag wins", "--seed 2", "seed: 1", .name = "seed", .json = "2"},
    {"a flag wins over an older spelling", "--position-embedding-type none", "use-rotary-position-embeddings: true",
     .name = "position-embedding-type", .json = "\"none\""},
    {"a flag wins over an older method", "--recompute-method uniform", "activations-checkpoint-method: block",
     .name = "recompute-method", .json = "\"uniform\""},
    {"an older flag wins", "--use-rotary-position-embeddings", "position-embedding-type: none",
     .name = "position-embedding-type", .json = "\"rope\""},
    {"a flag replaces a list", "--data-path c", "data-path: [a, b]", .name = "data-path", .json = "[\"c\"]"},
    {"a list of one", "", "data-path: my texts", .name = "data-path", .json = "[\"my texts\"]"},
    {"a switch turned off", "--bf16=false", "bf16: true", .name = "bf16", .json = "false"},
    {"a flag turns its rival off", "--fp32", "bf16: true", .name = "bf16", .json = "false"},
    {"a file wins over its preset", "", "preset: modern\nseq-length: 3", .name = "seq-length", .json = "3"},
    {"score reads a training run's file", "", "lr: 1\nseed: 3", .command = COMMAND_SCORE, .name = "seed", .json = "3"},
    {"a byte-order mark and CRLF", "", "\xef\xbb\xbflr: 1\r\nseed: 3\r\n", .name = "seed", .json = "3"},
    {"UTF-16", "", "\xff\xfel\0r\0:\0 \0002\0", 12, .name = "lr", .json = "2.0"},
    {"Latin-1", "", "model: caf\xe9 x", .refusal = "UTF-8"},
    {"an unknown key", "", "lr: 1\nsead: 3", .refusal = "run.yaml:2: there is no option --sead"},
    {"a bad value", "--seed 1", "\n\nseed: x", .refusal = "run.yaml:3: --seed takes a whole number"},
    {"an unused value is checked", "", "lr: x", .command = COMMAND_SCORE, .refusal = "takes a number"},
    {"a key of another command", "", "prompt: x", .refusal = "run.yaml:1: braid train has no use for --prompt"},
    {"a repeated key", "", "hidden-size: 1\nhidden_size: 2", .refusal = "run.yaml:2: hidden-size was already set"},
    {"a key in a second document", "", "seed: 1\n---\nseed: 2", .refusal = "already set on line 1"},
    {"a star that scans as an alias", "", "hybrid-layer-pattern: *-", .refusal = "Quote it"},
    {"a star that does not scan", "", "hybrid-layer-pattern: *-*-", .refusal = "Quote it"},
    {"a key without a value", "", "seed:", .refusal = "seed has no value"},
    {"nesting", "", "model:\n  seed: 1", .refusal = "flat"},
    {"a list inside itself", "", "data-path: &a [*a]", .refusal = "flat"},
    {"no mapping", "", "seed=1", .refusal = "not a run file"},
    {"broken syntax", "", "seed: 1\nmodel: a: b", .refusal = "run.yaml:2: this is not valid YAML"},
};

static const char *value_of(Arena *arena, const Options *options, const char *name) {
    return json_line(json_owned(arena, options_value_json(options, name)));
}

static void check_case(Arena *arena, const Case *c) {
    Error err = {0};
    StringList words = words_of(arena, c->flags);
    if (c->yaml) {
        const char *path = path_join(arena, temporary_directory(arena), "run.yaml");
        assert_ok(file_write(path, c->yaml, c->yaml_size ? c->yaml_size : strlen(c->yaml), &err), &err);
        words = words_of(arena, arena_printf(arena, "%s %s", path, c->flags));
    }
    Options *options = options_new(arena);
    const bool ok =
        options_parse(options, c->command ? c->command : COMMAND_TRAIN, (int)words.count, words.items, &err);
    const char *found = ok && c->name ? value_of(arena, options, c->name) : err.message;
    const bool right =
        c->refusal ? !ok && err.kind == ERROR_USER && strstr(found, c->refusal) : ok && strcmp(found, c->json) == 0;
    if (!right) fail_msg("%s: expected %s, found %s", c->why, c->refusal ? c->refusal : c->json, found);
}

static void flags_and_run_files_are_read_or_refused(void **arena) {
    for (size_t i = 0; i < COUNT(cases); i++) check_case(*arena, &cases[i]);
}

static void a_prompt_may_start_with_a_dash(void **arena) {
    const char *const arguments[] = {"--prompt", "-a list item"};
    Options *options = options_new(*arena);
    Error err;
    assert_ok(options_parse(options, COMMAND_GENERATE, 2, arguments, &err), &err);
    assert_string_equal(options_text(options, "prompt"), "-a list item");
}

static void a_model_binds_its_shape_alone(void **arena) {
    Options *options = options_new(*arena);
    Error err;
    assert_ok(options_set(options, "hidden-size", "64", SOURCE_FLAG, &err), &err);
    assert_ok(options_set(options, "hidden-size", "64.0", SOURCE_MODEL, &err), &err);
    assert_refused(options_set(options, "hidden-size", "32", SOURCE_MODEL, &err), &err, "64, but the model's is 32");

    assert_ok(options_set(options, "vocab-size", "10", SOURCE_PRESET, &err), &err);
    assert_ok(options_set(options, "vocab-size", "20", SOURCE_MODEL, &err), &err);
    options_derive_int(options, "vocab-size", 30);
    assert_int_equal(options_int(options, "vocab-size"), 20);
    assert_false(options_given(options, "vocab-size"));

    assert_ok(options_set(options, "seed", "1", SOURCE_RUN_FILE, &err), &err);
    assert_ok(options_set(options, "seed", "2", SOURCE_MODEL, &err), &err);
    assert_int_equal(options_int(options, "seed"), 1);
}

static void values_survive_a_copy_and_json(void **arena) {
    Arena *brief = arena_new();
    Options *original = options_new(brief);
    Error err;
    assert_ok(options_set(original, "data-path", "a", SOURCE_FLAG, &err), &err);
    assert_ok(options_set(original, "data-path", "b", SOURCE_FLAG, &err), &err);
    options_derive_number(original, "lr", 1.0 / 3);
    const Options *copy = options_copy(*arena, original);
    arena_free(brief);

    Json *saved = json_owned(*arena, options_to_json(copy, 0));
    Options *loaded = options_new(*arena);
    json_object_object_foreach(saved, name, value) {
        assert_ok(options_set_json(loaded, name, value, SOURCE_RUN_FILE, &err), &err);
    }
    assert_string_equal(value_of(*arena, loaded, "data-path"), "[\"a\",\"b\"]");
    assert_near("lr", options_number(loaded, "lr"), 1.0 / 3, 0);
    assert_refused(options_set_json(loaded, "seed", saved, SOURCE_MODEL, &err), &err, "--seed cannot be {");

    const Json *data = json_owned(*arena, options_to_json(copy, TRAIT_DATA));
    assert_non_null(json_get(data, "data-path"));
    assert_null(json_get(data, "lr"));
}

static void every_declaration_is_sound(void **arena) {
    const OptionTable table = option_table(*arena);
    Error err;
    for (int64_t i = 0; i < table.count; i++) {
        const Option *option = &table.items[i];
        StringList spellings = words_of(*arena, option->aliases);
        LIST_PUSH(*arena, spellings, option->name);
        for (int64_t j = 0; j < spellings.count; j++) {
            if (option_find(&table, spellings.items[j], &err) != option) fail_msg("--%s is taken", spellings.items[j]);
        }
        if (!option->help || !option->commands) fail_msg("--%s lacks its help or its commands", option->name);
        if (option->range) assert_string_not_equal(range_in_words(*arena, option->range), "");
        const StringList rivals = words_of(*arena, option->excludes);
        for (int64_t j = 0; j < rivals.count; j++) assert_ok(option_find(&table, rivals.items[j], &err), &err);
    }
}

static void every_preset_loads(void **arena) {
    assert_non_null(presets[0].name);
    for (const Preset *preset = presets; preset->name; preset++) {
        const char *const arguments[] = {"--preset", preset->name};
        Options *options = options_new(*arena);
        Error err;
        assert_ok(options_parse(options, COMMAND_TRAIN, 2, arguments, &err), &err);
        assert_int_equal(options_source(options, "seq-length"), SOURCE_PRESET);
    }
}

static void help_lists_a_commands_own_flags(void **arena) {
    enum { ROOM = 1 << 20 };
    char *help = arena_alloc(*arena, ROOM), *reference = arena_alloc(*arena, ROOM);
    FILE *stream = fmemopen(help, ROOM, "w");
    options_write_help(stream, COMMAND_GENERATE);
    fclose(stream);
    assert_non_null(strstr(help, "--temperature X"));
    assert_non_null(strstr(help, "[1234]"));
    assert_null(strstr(help, "--train-iters"));

    stream = fmemopen(reference, ROOM, "w");
    options_write_reference(stream);
    fclose(stream);
    const OptionTable table = option_table(*arena);
    for (int64_t i = 0; i < table.count && !table.items[i].group; i++) {
        assert_non_null(strstr(reference, arena_printf(*arena, "| `--%s", table.items[i].name)));
    }
}

int main(void) {
    Arena *arena = arena_new();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(flags_and_run_files_are_read_or_refused, arena),
        cmocka_unit_test_prestate(a_prompt_may_start_with_a_dash, arena),
        cmocka_unit_test_prestate(a_model_binds_its_shape_alone, arena),
        cmocka_unit_test_prestate(values_survive_a_copy_and_json, arena),
        cmocka_unit_test_prestate(every_declaration_is_sound, arena),
        cmocka_unit_test_prestate(every_preset_loads, arena),
        cmocka_unit_test_prestate(help_lists_a_commands_own_flags, arena),
    };
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    arena_free(arena);
    return failures;
}
