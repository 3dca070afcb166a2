#include "text/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <string.h>

#include "text/pattern.h"
#include "text/unicode.h"
#include "text/utf8.h"

enum { ASCII = 128, SYMBOLS = 256, MAX_PATTERN_BYTES = 16384, LEAST_STEPS = 10000000, STEPS_PER_SYMBOL = 64 };

struct Regex {
    pcre2_code *code;
    bool compiled_to_machine_code;
    uint8_t text_size[SYMBOLS]; /* in UTF-8: the characters of one symbol are equally long */
    uint8_t symbol_of[CODE_POINTS];
};

struct Matcher {
    pcre2_match_data *data;
    pcre2_match_context *context;
    const size_t *offsets;
};

/* For each symbol, which items of the pattern match it. */
typedef struct Alphabet {
    const bool *matches[SYMBOLS];
    int count;
} Alphabet;

/* The first code point after `first` that the pattern or UTF-8 may treat differently. */
static int32_t next_edge(const Pattern *pattern, int32_t first) {
    if (first < ASCII) return first + 1;
    int64_t edge = unicode_range_of(first)[1].first;
    if (first < 0x10000) edge = min_i64(edge, first < 0x800 ? 0x800 : 0x10000);
    for (int64_t i = 0; i < pattern->count; i++) {
        const CharacterSet *set = &pattern->items[i].set;
        for (int64_t r = 0; r < set->ranges.count; r++) {
            const CodeRange range = set->ranges.items[r];
            if (range.last >= first) edge = min_i64(edge, range.first > first ? range.first : range.last + 1);
        }
    }
    return (int32_t)edge;
}

static bool assign_symbols(Arena *arena, const Pattern *pattern, Regex *regex, Alphabet *alphabet) {
    const size_t items = (size_t)pattern->count;
    bool *matches = ARENA_ARRAY(arena, bool, items);
    for (int32_t first = 0, end = 0; first < CODE_POINTS; first = end) {
        end = next_edge(pattern, first);
        const unsigned properties = unicode_range_of(first)->properties;
        for (size_t i = 0; i < items; i++) matches[i] = character_set_has(&pattern->items[i].set, first, properties);
        char spelling[4];
        const int size = utf8_write(spelling, first);

        int symbol = first < ASCII ? first : ASCII;
        while (symbol < alphabet->count &&
               (regex->text_size[symbol] != size || memcmp(alphabet->matches[symbol], matches, items) != 0)) {
            symbol++;
        }
        if (symbol == SYMBOLS) return false;
        if (symbol == alphabet->count) {
            alphabet->matches[alphabet->count++] = arena_copy(arena, matches, items);
            regex->text_size[symbol] = (uint8_t)size;
        }
        memset(regex->symbol_of + first, symbol, (size_t)(end - first));
    }
    return true;
}

static const char *pattern_over_symbols(Arena *arena, const Pattern *pattern, const Alphabet *alphabet) {
    const size_t escape_size = sizeof "\\xff";
    char *source = arena_alloc(arena, (size_t)pattern->count * SYMBOLS * escape_size + MAX_PATTERN_BYTES);
    char *end = source;
    for (int64_t i = 0; i < pattern->count; i++) {
        if (pattern->items[i].syntax) {
            end = stpcpy(end, pattern->items[i].syntax);
            continue;
        }
        *end++ = '[';
        for (int symbol = 0; symbol < alphabet->count; symbol++) {
            if (alphabet->matches[symbol][i]) end += snprintf(end, escape_size, "\\x%02x", (uint8_t)symbol);
        }
        end = stpcpy(end, end[-1] == '[' ? "^\\x00-\\xff]" : "]");
    }
    return source;
}

static void release_code(void *code) {
    pcre2_code_free(code);
}

static bool compile(Arena *scratch, const char *source, Regex *regex, Error *err) {
    if (strlen(source) > MAX_PATTERN_BYTES) {
        return user_error(err, "a pattern of %zu bytes is above the limit of %d.", strlen(source), MAX_PATTERN_BYTES);
    }
    Pattern pattern = {0};
    if (!pattern_parse(scratch, source, &pattern, err)) return false;
    Alphabet alphabet = {0};
    if (!assign_symbols(scratch, &pattern, regex, &alphabet)) {
        return user_error(err, "the pattern tells more than %d kinds of character apart.", SYMBOLS);
    }
    int status;
    size_t offset;
    const char *translated = pattern_over_symbols(scratch, &pattern, &alphabet);
    regex->code = pcre2_compile((PCRE2_SPTR)translated, PCRE2_ZERO_TERMINATED, 0, &status, &offset, NULL);
    if (!regex->code) {
        PCRE2_UCHAR cause[256];
        pcre2_get_error_message(status, cause, sizeof cause);
        return user_error(err, "the pattern \"%s\" is not valid: %s.", source, (const char *)cause);
    }
    uint32_t matches_nothing;
    pcre2_pattern_info(regex->code, PCRE2_INFO_MATCHEMPTY, &matches_nothing);
    if (matches_nothing) return user_error(err, "the pattern \"%s\" may match an empty text.", source);
    regex->compiled_to_machine_code = pcre2_jit_compile(regex->code, PCRE2_JIT_COMPLETE) == 0;
    return true;
}

Regex *regex_compile(Arena *arena, const char *source, Error *err) {
    Regex *regex = ARENA_NEW(arena, Regex);
    Arena *scratch = arena_new();
    const bool ok = compile(scratch, source, regex, err);
    arena_free(scratch);
    arena_defer(arena, release_code, regex->code);
    return ok ? regex : NULL;
}

Bytes regex_symbols(const Regex *regex, Bytes text, Buffer *buffer) {
    if (ascii_length(text) == text.size) return text;
    char *symbols = buffer_reserve(buffer, text.size);
    char *end = symbols;
    for (size_t at = 0; at < text.size;) {
        if (utf8_length(text.data[at]) == 1) {
            const size_t length = ascii_length(bytes_between(text, at, text.size));
            end = mempcpy(end, text.data + at, length);
            at += length;
        } else {
            *end++ = (char)regex->symbol_of[utf8_read(text.data + at)];
            at += (size_t)utf8_length(text.data[at]);
        }
    }
    return (Bytes){symbols, (size_t)(end - symbols)};
}

size_t regex_text_size(const Regex *regex, Bytes symbols) {
    size_t size = 0;
    for (size_t i = 0; i < symbols.size; i++) size += regex->text_size[(uint8_t)symbols.data[i]];
    return size;
}

static void release_matcher(void *resource) {
    Matcher *matcher = resource;
    pcre2_match_data_free(matcher->data);
    pcre2_match_context_free(matcher->context);
}

Matcher *matcher_new(Arena *arena) {
    Matcher *matcher = ARENA_NEW(arena, Matcher);
    matcher->data = pcre2_match_data_create(1, NULL);
    matcher->context = pcre2_match_context_create(NULL);
    REQUIRE(matcher->data && matcher->context);
    matcher->offsets = pcre2_get_ovector_pointer(matcher->data);
    arena_defer(arena, release_matcher, matcher);
    return matcher;
}

bool regex_find(const Regex *regex, Matcher *matcher, Bytes symbols, size_t from, Match *match) {
    PCRE2_SPTR subject = (PCRE2_SPTR)symbols.data;
    /* A long run of spaces takes a step for each, but a pattern that backtracks without end must give up soon. */
    pcre2_set_match_limit(matcher->context,
                          (uint32_t)min_i64(LEAST_STEPS + STEPS_PER_SYMBOL * (int64_t)symbols.size, UINT32_MAX));
    int status = PCRE2_ERROR_JIT_STACKLIMIT;
    if (regex->compiled_to_machine_code) {
        status = pcre2_jit_match(regex->code, subject, symbols.size, from, 0, matcher->data, matcher->context);
    }
    if (status == PCRE2_ERROR_JIT_STACKLIMIT) { /* the interpreter keeps its stack on the heap */
        status = pcre2_match(regex->code, subject, symbols.size, from, PCRE2_NO_JIT, matcher->data, matcher->context);
    }
    *match = status >= 0 ? (Match){matcher->offsets[0], matcher->offsets[1]} : (Match){symbols.size, symbols.size};
    return status >= 0 || status == PCRE2_ERROR_NOMATCH;
}
