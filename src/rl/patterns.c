#include "rl/patterns.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <string.h>
#include <utf8proc.h>

typedef struct CompiledPattern {
    const char *source;
    pcre2_code *code;
    pcre2_match_data *match;
} CompiledPattern;

static void release_code(void *code) {
    pcre2_code_free(code);
}

static void release_match(void *match) {
    pcre2_match_data_free(match);
}

static pcre2_code *compile(const char *pattern, Error *err) {
    int problem;
    PCRE2_SIZE place;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED,
                                     PCRE2_UTF | PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C, &problem, &place, NULL);
    if (code) return code;
    PCRE2_UCHAR message[256];
    pcre2_get_error_message(problem, message, sizeof message);
    error_set(err, ERROR_USER, "'%.200s' is no regular expression: %s, at byte %zu.", pattern, (char *)message, place);
    return NULL;
}

bool pattern_check(const char *pattern, Error *err) {
    pcre2_code *code = compile(pattern, err);
    const bool ok = code != NULL;
    pcre2_code_free(code);
    return ok;
}

static CompiledPattern compiled(Patterns *patterns, const char *source) {
    for (int64_t i = 0; i < patterns->compiled.count; i++) {
        if (patterns->compiled.items[i].source == source) return patterns->compiled.items[i];
    }
    Error err;
    pcre2_code *code = compile(source, &err);
    REQUIRE(code);
    const CompiledPattern pattern = {source, code, pcre2_match_data_create_from_pattern(code, NULL)};
    REQUIRE(pattern.match);
    arena_defer(patterns->arena, release_code, pattern.code);
    arena_defer(patterns->arena, release_match, pattern.match);
    LIST_PUSH(patterns->arena, patterns->compiled, pattern);
    return pattern;
}

static const char *find(Patterns *patterns, const char *source, const char *text, bool last) {
    const CompiledPattern pattern = compiled(patterns, source);
    const PCRE2_SIZE *ends = pcre2_get_ovector_pointer(pattern.match);
    const size_t length = strlen(text);
    const char *found = NULL;
    size_t from = 0;
    for (int groups;
         (groups = pcre2_match(pattern.code, (PCRE2_SPTR)text, length, from, 0, pattern.match, NULL)) > 0;) {
        const PCRE2_SIZE *group = groups > 1 ? ends + 2 : ends;
        const bool is_set = group[0] != PCRE2_UNSET && group[0] <= group[1];
        found = is_set ? arena_strndup(patterns->arena, text + group[0], group[1] - group[0]) : "";
        if (!last || ends[1] <= from) break;
        from = ends[1];
    }
    return found;
}

const char *pattern_find(Patterns *patterns, const char *pattern, const char *text) {
    return find(patterns, pattern, text, false);
}

const char *pattern_find_last(Patterns *patterns, const char *pattern, const char *text) {
    return find(patterns, pattern, text, true);
}

/* A text that is beyond PCRE2's limits stays as it is. */
static const char *rewrite(Patterns *patterns, Rewrite rule, const char *text) {
    const CompiledPattern pattern = compiled(patterns, rule.pattern);
    const uint32_t how = PCRE2_SUBSTITUTE_GLOBAL | PCRE2_SUBSTITUTE_OVERFLOW_LENGTH | PCRE2_SUBSTITUTE_UNSET_EMPTY;
    const size_t length = strlen(text);
    for (PCRE2_SIZE size = length + 1;;) {
        char *result = arena_alloc(patterns->arena, size);
        const int status =
            pcre2_substitute(pattern.code, (PCRE2_SPTR)text, length, 0, how, pattern.match, NULL,
                             (PCRE2_SPTR)rule.replacement, PCRE2_ZERO_TERMINATED, (PCRE2_UCHAR *)result, &size);
        if (status != PCRE2_ERROR_NOMEMORY || size == PCRE2_UNSET) return status >= 0 ? result : text;
    }
}

const char *patterns_rewrite(Patterns *patterns, const Rewrite *rules, size_t count, const char *text) {
    for (size_t i = 0; i < count; i++) text = rewrite(patterns, rules[i], text);
    return text;
}

const char *text_trimmed(Patterns *patterns, const char *text) {
    return rewrite(patterns, (Rewrite){"^\\s+|(?<!\\s)\\s++\\z", ""}, text);
}

const char *text_in_lower_case(Arena *arena, const char *text) {
    utf8proc_uint8_t *lower = arena_alloc(arena, 2 * strlen(text) + 1), *end = lower;
    while (*text) {
        utf8proc_int32_t character;
        const utf8proc_ssize_t size = utf8proc_iterate((const utf8proc_uint8_t *)text, -1, &character);
        if (size > 0) end += utf8proc_encode_char(utf8proc_tolower(character), end);
        text += size > 0 ? size : 1;
    }
    return (const char *)lower;
}

const char *text_after_last(const char *text, const char *marker) {
    const char *after = NULL;
    for (const char *found; (found = strstr(after ? after : text, marker));) after = found + strlen(marker);
    return after;
}
