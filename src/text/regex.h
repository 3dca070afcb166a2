/* Regular expressions that match exactly as those of the tokenizers package do.
 *
 * PCRE2 never sees Unicode. A pattern tells only a few dozen kinds of character apart, so each character of a text
 * becomes a one-byte symbol for its kind (ASCII stands for itself), and each class of the pattern a set of symbols.
 * PCRE2's version of Unicode then cannot matter, and every class is a test of one bit. */
#pragma once

#include "base/file.h"
#include "text/buffer.h"

typedef struct Regex Regex;

/* See pattern.h for the dialect. A pattern that may match nothing at all is refused. */
Regex *regex_compile(Arena *arena, const char *source, Error *err);

/* One symbol for each character of valid UTF-8: in `buffer`, or `text` itself. */
Bytes regex_symbols(const Regex *regex, Bytes text, Buffer *buffer);

/* The size of the text that these symbols stand for. */
size_t regex_text_size(const Regex *regex, Bytes symbols);

/* What one thread needs for matching. */
typedef struct Matcher Matcher;
Matcher *matcher_new(Arena *arena);

typedef struct Match {
    size_t start, end;
} Match;

/* The first match at or after `from`; it depends on no symbol before `from`. Without one, the match is empty and lies
 * at the end. False if the search ran out of time or memory. */
bool regex_find(const Regex *regex, Matcher *matcher, Bytes symbols, size_t from, Match *match);
