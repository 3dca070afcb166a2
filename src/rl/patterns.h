/* Regular expressions on valid UTF-8, in Perl's dialect, for the rewards. */
#pragma once

#include "base/file.h"

/* Holds the results, and each pattern once it has been compiled. Starts as {arena}. */
typedef struct Patterns {
    Arena *arena;
    LIST(struct CompiledPattern) compiled;
} Patterns;

/* The replacement may name groups as $1 or ${1}. */
typedef struct Rewrite {
    const char *pattern, *replacement;
} Rewrite;

/* Refuses a user's pattern that is not well formed. The functions below take only those that are. */
bool pattern_check(const char *pattern, Error *err);

/* The first group of the first match, or the match if it has no group. NULL if there is none within PCRE2's limits. */
const char *pattern_find(Patterns *patterns, const char *pattern, const char *text);

/* The same for the last of the matches that do not overlap. */
const char *pattern_find_last(Patterns *patterns, const char *pattern, const char *text);

/* Applies each rule in turn, to all its matches. */
const char *patterns_rewrite(Patterns *patterns, const Rewrite *rules, size_t count, const char *text);
#define REWRITE(patterns, rules, text) patterns_rewrite(patterns, rules, COUNT(rules), text)

const char *text_trimmed(Patterns *patterns, const char *text);
const char *text_in_lower_case(Arena *arena, const char *text);

/* What follows the last `marker`, or NULL. */
const char *text_after_last(const char *text, const char *marker);
