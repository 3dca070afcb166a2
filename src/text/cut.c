#include "text/cut.h"

#include "text/unicode.h"
#include "text/utf8.h"

static bool has_before(Bytes text, size_t at, UnicodeProperty property) {
    return at > 0 && unicode_has(utf8_read(text.data + utf8_previous(text.data, at)), property);
}

static bool has_after(Bytes text, size_t at, UnicodeProperty property) {
    return at < text.size && unicode_has(utf8_read(text.data + at), property);
}

/* Moves `*search` past the next token that counts, or to the end. */
static const AddedToken *find_token(const AddedTrie *trie, Bytes text, size_t *search) {
    for (size_t start = *search; start < text.size; start++) {
        if (!trie->roots[(uint8_t)text.data[start]]) continue;
        const AddedToken *token = added_trie_longest(trie, bytes_between(text, start, text.size));
        if (!token) continue;
        *search = start + token->content.size;
        if (!token->single_word) return token;
        if (!has_before(text, start, UNICODE_WORD) && !has_after(text, *search, UNICODE_WORD)) return token;
        start = *search - 1;
    }
    *search = text.size;
    return NULL;
}

/* As in the tokenizers package, the search goes on inside the spaces that a token strips from its right. */
static Piece next_added(const AddedTrie *trie, Bytes text, Cursor *cursor) {
    const size_t done = cursor->done;
    const AddedToken *token = find_token(trie, text, &cursor->search);
    if (!token) {
        cursor->done = text.size;
        return (Piece){bytes_between(text, done, text.size), -1};
    }
    size_t end = cursor->search;
    size_t start = (size_t)max_i64((int64_t)(end - token->content.size), (int64_t)done);
    while (token->strips_left && start > done && has_before(text, start, UNICODE_SPACE)) {
        start = utf8_previous(text.data, start);
    }
    if (token->strips_right && end < done) end = done;
    while (token->strips_right && has_after(text, end, UNICODE_SPACE)) end += (size_t)utf8_length(text.data[end]);
    cursor->done = end;
    const bool stripped_away = token->strips_left && end <= start;
    return (Piece){bytes_between(text, done, start), stripped_away ? -1 : token->id};
}

/* A match, or the gap before one. */
typedef struct Span {
    size_t end;
    bool matches;
} Span;

static inline bool find_span(const Cutting *cutting, Matcher *matcher, size_t start, Span *span) {
    Match match;
    const bool ok = regex_find(cutting->cutter->regex, matcher, cutting->searched, start, &match);
    const bool matches = match.start == start;
    *span = (Span){matches ? match.end : match.start, matches != cutting->cutter->invert};
    return ok;
}

/* Whether a span that matches, or one that does not, is joined to the next. */
static bool joins(SplitBehavior behavior, bool matches, bool next_matches) {
    if (behavior == SPLIT_MERGED_WITH_PREVIOUS) return !matches && next_matches;
    if (behavior == SPLIT_MERGED_WITH_NEXT) return matches && !next_matches;
    return matches == next_matches;
}

static inline Cursor advance(const Cutting *cutting, Cursor cursor, size_t search) {
    if (cutting->searched.size == cutting->text.size) return (Cursor){search, search};
    const Bytes passed = bytes_between(cutting->searched, cursor.search, search);
    return (Cursor){cursor.done + regex_text_size(cutting->cutter->regex, passed), search};
}

bool cutting_next(const Cutting *cutting, Matcher *matcher, Cursor *cursor, Piece *piece) {
    const Cutter *cutter = cutting->cutter;
    if (cutter->added) {
        *piece = next_added(cutter->added, cutting->text, cursor);
        return true;
    }
    Span span;
    bool ok = find_span(cutting, matcher, cursor->search, &span);
    const bool may_join = cutter->behavior != SPLIT_ISOLATED && cutter->behavior != SPLIT_REMOVED;
    while (ok && may_join && span.end < cutting->searched.size) {
        Span next;
        ok = find_span(cutting, matcher, span.end, &next);
        if (!joins(cutter->behavior, span.matches, next.matches)) break;
        span = next;
    }
    const size_t start = cursor->done;
    *cursor = advance(cutting, *cursor, span.end);
    const bool removed = cutter->behavior == SPLIT_REMOVED && span.matches;
    *piece = (Piece){bytes_between(cutting->text, start, removed ? start : cursor->done), -1};
    return ok;
}

Cutting cutting_start(const Cutter *cutter, Bytes text, Buffer *buffer) {
    return (Cutting){cutter, text, cutter->regex ? regex_symbols(cutter->regex, text, buffer) : text};
}

Cursor cutting_skip(const Cutting *cutting, Cursor cursor, size_t distance) {
    const Bytes searched = cutting->searched;
    size_t search = (size_t)min_i64((int64_t)(cursor.search + distance), (int64_t)searched.size);
    while (cutting->cutter->added && search < searched.size && utf8_continues(searched.data[search])) search++;
    return advance(cutting, cursor, search);
}
