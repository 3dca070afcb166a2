/* Versions of json-c differ on text beyond ASCII; json_parse must not. */
#include <string.h>
#include <utf8proc.h>

#include "base/json.h"
#include "support/check.h"

static void every_character_comes_through(void **state) {
    for (int32_t point = 0x80; point <= 0x10ffff; point++) {
        if (!utf8proc_codepoint_valid(point)) continue;
        char text[8] = "\"";
        const size_t length = (size_t)utf8proc_encode_char(point, (uint8_t *)text + 1);
        text[length + 1] = '"';
        Error err;
        Json *json = json_parse(text, length + 2, NULL, &err);
        const bool same = json && (size_t)json_object_get_string_len(json) == length &&
                          memcmp(json_object_get_string(json), text + 1, length) == 0;
        json_object_put(json);
        if (!same) fail_msg("U+%04X was refused or changed", (unsigned)point);
    }
}

static const struct {
    const char *why, *text;
    int64_t bad_line; /* 0: valid */
} cases[] = {
    {"in a key", "{\"é\": 1}"},
    {"after an escaped backslash", "[\"\\\\é\"]"},
    {"after a backslash", "[\"\\é\"]", 1},
    {"outside a string", "[\"é\",\né]", 2},
    {"Latin-1", "[\"é\",\n\n\"\xe9 \"]", 3},
    {"a trailing comma stays an error", "[\"é\",]", 1},
};

static void faults_are_found_on_their_line(void **state) {
    for (size_t i = 0; i < COUNT(cases); i++) {
        Error err;
        int64_t line;
        Json *json = json_parse(cases[i].text, strlen(cases[i].text), &line, &err);
        const int64_t found = json ? 0 : line;
        json_object_put(json);
        if (found != cases[i].bad_line) fail_msg("%s: found line %lld", cases[i].why, (long long)found);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_character_comes_through),
        cmocka_unit_test(faults_are_found_on_their_line),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
