#include "text/pattern.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "text/unicode.h"
#include "text/utf8.h"

enum { NOT_CASELESS = -1, LONG_S = 0x17f, KELVIN_SIGN = 0x212a };

typedef struct Parser {
    Arena *arena;
    const char *at;
    int depth;          /* of open groups */
    int caseless_depth; /* outside the group that ignores case */
} Parser;

static bool take(Parser *p, const char *text) {
    if (!text_starts_with(p->at, text)) return false;
    p->at += strlen(text);
    return true;
}

static void add_range(Parser *p, CharacterSet *set, int32_t first, int32_t last) {
    LIST_PUSH(p->arena, set->ranges, (CodeRange){first, last});
}

/* The categories whose names start with `name`. */
static uint32_t categories_named(const char *name, size_t length) {
    static const char names[] = UNICODE_CATEGORY_NAMES;
    uint32_t categories = 0;
    for (size_t i = 0; names[i] && (length == 1 || length == 2); i += 2) {
        if (strncmp(names + i, name, length) == 0) categories |= 1U << (i / 2);
    }
    return categories;
}

/* Takes \s, \d, \p{..} or a complement of one, if that comes next. */
static bool take_class(Parser *p, CharacterSet *set) {
    if (take(p, "\\s")) {
        set->with |= UNICODE_SPACE;
    } else if (take(p, "\\S")) {
        set->without |= UNICODE_SPACE;
    } else if (take(p, "\\p{Numeric}")) {
        set->with |= UNICODE_NUMERIC;
    } else if (take(p, "\\d")) {
        set->categories |= categories_named("Nd", 2);
    } else if (take(p, "\\D")) {
        set->categories |= ~categories_named("Nd", 2);
    } else {
        if (!text_starts_with(p->at, "\\p{") && !text_starts_with(p->at, "\\P{")) return false;
        const char *name = p->at + strlen("\\p{");
        const size_t length = strcspn(name, "}");
        const uint32_t categories = categories_named(name, length);
        if (!categories || !name[length]) return false;
        set->categories |= p->at[1] == 'p' ? categories : ~categories;
        p->at = name + length + 1;
    }
    return true;
}

static int32_t take_hexadecimal(Parser *p, size_t fewest, size_t most) {
    const size_t length = (size_t)min_i64((int64_t)strspn(p->at, "0123456789abcdefABCDEF"), (int64_t)most);
    if (length < fewest) return -1;
    const long value = strtol(arena_strndup(p->arena, p->at, length), NULL, 16);
    p->at += length;
    return value < CODE_POINTS ? (int32_t)value : -1;
}

/* A character, plain or escaped; -1 if something else comes next. */
static int32_t take_character(Parser *p) {
    static const char letters[] = "tnvfr"; /* stand for the characters from 9 on */
    if (take(p, "\\u")) return take_hexadecimal(p, 4, 4);
    if (take(p, "\\x{")) {
        const int32_t value = take_hexadecimal(p, 1, 8);
        return take(p, "}") ? value : -1;
    }
    if (take(p, "\\x")) {
        const int32_t value = take_hexadecimal(p, 1, 2);
        return value < 0x80 ? value : -1; /* a larger one is a byte of a character */
    }
    const bool escaped = take(p, "\\");
    if (!*p->at) return -1;
    const int32_t character = utf8_read(p->at);
    p->at += utf8_length(*p->at);
    if (!escaped || character >= 0x80 || !isalnum(character)) return character;
    const char *letter = strchr(letters, character);
    return letter ? '\t' + (int32_t)(letter - letters) : -1;
}

/* What follows "[". Nested classes and intersections are refused. */
static bool take_bracket(Parser *p, CharacterSet *set) {
    set->negated = take(p, "^");
    if (*p->at == ']') return false;
    while (!take(p, "]")) {
        if (*p->at == '[' || text_starts_with(p->at, "&&")) return false;
        if (take_class(p, set)) continue;
        const int32_t first = take_character(p);
        const int32_t last = !text_starts_with(p->at, "-]") && take(p, "-") ? take_character(p) : first;
        if (first < 0 || last < first) return false;
        add_range(p, set, first, last);
    }
    return true;
}

/* Only sets of ASCII characters may ignore case, and no letters that one character folds to, as U+00DF does to "ss". */
static bool ignore_case(Parser *p, const char *source, CharacterSet *set) {
    static const char *const folded[] = {"ss", "st", "ff", "fi", "fl"};
    for (size_t i = 0; i < COUNT(folded); i++) {
        if (strncasecmp(source, folded[i], 2) == 0) return false;
    }
    if (set->negated || set->categories || set->with || set->without) return false;
    for (int64_t i = 0, count = set->ranges.count; i < count; i++) {
        const CodeRange range = set->ranges.items[i];
        if (range.last >= 0x80) return false;
        for (int c = range.first; c <= range.last; c++) {
            if (isalpha(c)) add_range(p, set, c ^ 0x20, c ^ 0x20);
            if (c == 's' || c == 'S') add_range(p, set, LONG_S, LONG_S);
            if (c == 'k' || c == 'K') add_range(p, set, KELVIN_SIGN, KELVIN_SIGN);
        }
    }
    return true;
}

static bool take_set(Parser *p, CharacterSet *set) {
    const char *source = p->at;
    if (take(p, "[")) {
        if (!take_bracket(p, set)) return false;
    } else if (take(p, ".")) {
        set->negated = true;
        add_range(p, set, '\n', '\n');
    } else if (!take_class(p, set)) {
        const int32_t character = take_character(p);
        if (character < 0) return false;
        add_range(p, set, character, character);
    }
    return p->caseless_depth == NOT_CASELESS || ignore_case(p, source, set);
}

/* What follows "(". */
static const char *take_group(Parser *p) {
    static const char *const kinds[] = {"(?:", "(?=", "(?!", "(?>"};
    p->depth++;
    for (size_t i = 0; i < COUNT(kinds); i++) {
        if (take(p, kinds[i] + 1)) return kinds[i];
    }
    if (take(p, "?i:") && p->caseless_depth == NOT_CASELESS) p->caseless_depth = p->depth - 1;
    return *p->at == '?' || *p->at == '*' ? NULL : "(?:";
}

/* {n}, {n,} or {n,m}. A "+" or "?" after it has another meaning in PCRE2. */
static const char *take_count(Parser *p) {
    const char *start = p->at++;
    const size_t digits = strspn(p->at, "0123456789");
    p->at += digits;
    if (take(p, ",")) p->at += strspn(p->at, "0123456789");
    if (digits == 0 || !take(p, "}") || *p->at == '+' || *p->at == '?') return NULL;
    return arena_strndup(p->arena, start, (size_t)(p->at - start));
}

static const char *take_syntax(Parser *p) {
    if (*p->at == '^') return NULL;
    if (*p->at == '{') return take_count(p);
    if (take(p, "(")) return take_group(p);
    if (take(p, "$")) return "(?=\\n|\\z)";
    if (*p->at == ')' && --p->depth == p->caseless_depth) p->caseless_depth = NOT_CASELESS;
    return arena_strndup(p->arena, p->at++, 1);
}

bool pattern_parse(Arena *arena, const char *source, Pattern *pattern, Error *err) {
    Parser p = {.arena = arena, .at = source, .caseless_depth = NOT_CASELESS};
    while (*p.at) {
        const char *start = p.at;
        const bool is_syntax = strchr("^$(){|?*+", *p.at) != NULL;
        PatternItem item = {.syntax = is_syntax ? take_syntax(&p) : NULL};
        if (is_syntax ? !item.syntax : !take_set(&p, &item.set)) {
            const Bytes quoted = {start, strnlen(start, 40)};
            return user_error(err, "the syntax at \"%.*s\" is not supported in a pattern.",
                              (int)utf8_valid_length(quoted), start);
        }
        LIST_PUSH(arena, *pattern, item);
    }
    return true;
}

const char *pattern_quote(Arena *arena, Bytes text) {
    const size_t most = sizeof "\\x{10ffff}";
    char *source = arena_alloc(arena, text.size * most + 1);
    char *end = source;
    for (size_t at = 0; at < text.size; at += (size_t)utf8_length(text.data[at])) {
        end += snprintf(end, most, "\\x{%x}", (unsigned)utf8_read(text.data + at));
    }
    return source;
}

bool character_set_has(const CharacterSet *set, int32_t code_point, unsigned properties) {
    bool found = (set->categories >> (properties & UNICODE_CATEGORY) & 1) || (set->with & properties) ||
                 (set->without & ~properties);
    for (int64_t i = 0; i < set->ranges.count && !found; i++) {
        found = code_point >= set->ranges.items[i].first && code_point <= set->ranges.items[i].last;
    }
    return found != set->negated;
}
