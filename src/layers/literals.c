#include "layers/literals.h"

#include <ctype.h>
#include <string.h>

enum { MAX_MARKS = 8192, MAX_NESTING = 16, MAX_DIGITS = 9 };

/* An error sticks. */
typedef struct Reader {
    Arena *arena;
    const char *next;
    bool failed;
} Reader;

typedef LIST(bool) Marks;

static bool take(Reader *reader, char wanted) {
    reader->next += strspn(reader->next, " ");
    if (reader->failed || *reader->next != wanted) return false;
    if (wanted != '\0') reader->next++;
    return true;
}

static void expect(Reader *reader, char wanted) {
    if (!take(reader, wanted)) reader->failed = true;
}

static int64_t read_count(Reader *reader) {
    reader->next += strspn(reader->next, " ");
    int64_t count = 0;
    int digits = 0;
    for (; digits < MAX_DIGITS && isdigit((unsigned char)*reader->next); digits++) {
        count = 10 * count + (*reader->next++ - '0');
    }
    reader->failed |= digits == 0;
    return count;
}

static void append(Reader *reader, Marks *marks, Marks more, int64_t times) {
    reader->failed |= marks->count + more.count * times > MAX_MARKS;
    for (int64_t i = 0; i < more.count * times && !reader->failed; i++) {
        LIST_PUSH(reader->arena, *marks, more.items[i % more.count]);
    }
}

/* marks = term { "+" term };    term = ( "[" bit { "," bit } "]" | "(" marks ")" ) [ "*" count ] */
static Marks read_marks(Reader *reader, int nesting) {
    Marks marks = {0};
    do {
        Marks term = {0};
        if (nesting < MAX_NESTING && take(reader, '(')) {
            term = read_marks(reader, nesting + 1);
            expect(reader, ')');
        } else {
            expect(reader, '[');
            do {
                const int64_t bit = read_count(reader);
                reader->failed |= bit > 1;
                LIST_PUSH(reader->arena, term, bit == 1);
            } while (take(reader, ','));
            expect(reader, ']');
        }
        append(reader, &marks, term, take(reader, '*') ? read_count(reader) : 1);
    } while (take(reader, '+'));
    return marks;
}

bool frequency_marks(Settings *settings, const char *option, Period period, int64_t number) {
    const char *text = options_text(settings->options, option);
    Reader reader = {settings->arena, text};
    const bool periodic = text[0] >= '1' && text[0] <= '9';
    const int64_t length = periodic ? read_count(&reader) : 0;
    const Marks marks = periodic ? (Marks){0} : read_marks(&reader, 0);
    if (!settings_check(settings, take(&reader, '\0'),
                        "--%s is '%s', which is neither a number above 0 nor a list of 0 and 1.\n"
                        "Write it as 4, as '[1,1,1,0]' or as '([1]*3+[0])*2'.",
                        option, text)) {
        return false;
    }
    if (length > 0) return period == PERIOD_FIRST ? number % length == 0 : (number + 1) % length != 0;
    if (marks.items && number < marks.count) return marks.items[number];
    return settings_check(settings, false,
                          "--%s has %lld entries, but a layer needs entry %lld.\n"
                          "Give one for every symbol of the pattern, or for each of --num-layers.",
                          option, (long long)marks.count, (long long)number + 1);
}

bool read_pair(const char *text, int64_t *first, int64_t *second) {
    Reader reader = {.next = text};
    const bool bracketed = take(&reader, '(');
    *first = read_count(&reader);
    expect(&reader, ',');
    *second = read_count(&reader);
    if (bracketed) expect(&reader, ')');
    return take(&reader, '\0');
}
