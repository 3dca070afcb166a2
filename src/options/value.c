#include "options/value.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct Interval {
    double low, high;
    bool open_low, open_high;
} Interval;

static Interval interval_of(const char *range) {
    Interval interval = {.open_low = range[0] == '('};
    char *end;
    interval.low = strtod(range + 1, &end);
    REQUIRE(*end == ',');
    interval.high = strtod(end + 1, &end);
    REQUIRE(*end == ')' || *end == ']');
    interval.open_high = *end == ')';
    return interval;
}

const char *range_in_words(Arena *arena, const char *range) {
    const Interval in = interval_of(range);
    StringList parts = {0};
    if (isfinite(in.low)) {
        LIST_PUSH(arena, parts, arena_printf(arena, "%s %.15g", in.open_low ? "above" : "at least", in.low));
    }
    if (isfinite(in.high)) {
        LIST_PUSH(arena, parts, arena_printf(arena, "%s %.15g", in.open_high ? "below" : "at most", in.high));
    }
    return words_joined(arena, parts, " and ");
}

static bool check_range(Arena *arena, const Option *option, const char *text, double number, Error *err) {
    if (!option->range) return true;
    const Interval in = interval_of(option->range);
    const bool high_enough = in.open_low ? number > in.low : number >= in.low;
    const bool low_enough = in.open_high ? number < in.high : number <= in.high;
    if (high_enough && low_enough) return true;
    return user_error(err, "--%s is %s, but must be %s.", option->name, text, range_in_words(arena, option->range));
}

/* Decimal and finite only: strtod alone would also take "nan", "0x10" and leading spaces. */
static bool read_number(const char *text, double *number) {
    char *end;
    *number = strtod(text, &end);
    return end != text && *end == '\0' && text[strspn(text, "0123456789+-.eE")] == '\0' && isfinite(*number);
}

/* Also takes forms such as 1e6 and 2.5e3, as far as a double holds every whole number. */
static bool read_integer(const char *text, double number, int64_t *integer) {
    char *end;
    errno = 0;
    *integer = strtoll(text, &end, 10);
    if (*end == '\0') return errno == 0;
    if (fabs(number) > 0x1p53 || number != floor(number)) return false;
    *integer = (int64_t)number;
    return true;
}

static bool parse_word(Arena *arena, const Option *option, const char *text, Value *value, Error *err) {
    const char *name = option->name;
    switch (option->type) {
    case OPTION_SWITCH:
        value->integer = words_include("true True TRUE yes on 1", text);
        if (value->integer || words_include("false False FALSE no off 0", text)) return true;
        return user_error(err, "--%s is a switch: it takes true or false, not '%s'.", name, text);
    case OPTION_INT:
        if (!read_number(text, &value->number) || !read_integer(text, value->number, &value->integer)) {
            return user_error(err, "--%s takes a whole number, not '%s'.", name, text);
        }
        return check_range(arena, option, text, value->number, err);
    case OPTION_NUMBER:
        if (!read_number(text, &value->number)) return user_error(err, "--%s takes a number, not '%s'.", name, text);
        return check_range(arena, option, text, value->number, err);
    default:
        if (!option->choices || words_include(option->choices, text)) return true;
        return user_error(err, "--%s cannot be '%s'.\nChoose from: %s.", name, text,
                          words_joined(arena, words_of(arena, option->choices), ", "));
    }
}

bool value_parse(Arena *arena, const Option *option, StringList words, Value *value, Error *err) {
    if (option->type != OPTION_LIST && words.count != 1) {
        return user_error(err, "--%s takes one value, but has %lld.", option->name, (long long)words.count);
    }
    *value = (Value){0};
    for (int64_t i = 0; i < words.count; i++) {
        if (!parse_word(arena, option, words.items[i], value, err)) return false;
        LIST_PUSH(arena, value->words, arena_strdup(arena, words.items[i]));
    }
    return true;
}

bool value_equal(const Option *option, const Value *a, const Value *b) {
    if (option->type == OPTION_SWITCH || option->type == OPTION_INT) return a->integer == b->integer;
    /* A configuration may hold the nearest float to what the user types. */
    if (option->type == OPTION_NUMBER) return (float)a->number == (float)b->number;
    if (a->words.count != b->words.count) return false;
    for (int64_t i = 0; i < a->words.count; i++) {
        if (strcmp(a->words.items[i], b->words.items[i]) != 0) return false;
    }
    return true;
}

Json *value_to_json(const Option *option, const Value *value) {
    if (option->type == OPTION_SWITCH) return json_object_new_boolean(value->integer != 0);
    if (option->type == OPTION_INT) return json_object_new_int64(value->integer);
    if (option->type == OPTION_NUMBER) return json_new_double(value->number);
    if (option->type == OPTION_TEXT) return json_object_new_string(value->words.items[0]);
    Json *array = json_object_new_array();
    for (int64_t i = 0; i < value->words.count; i++) {
        json_object_array_add(array, json_object_new_string(value->words.items[i]));
    }
    return array;
}
