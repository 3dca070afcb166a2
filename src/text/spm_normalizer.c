#include "text/spm_normalizer.h"

#include "text/utf8.h"

bool spm_normalizer_set_map(SpmNormalizer *normalizer, Bytes map) {
    uint32_t trie_bytes;
    if (map.size <= sizeof trie_bytes) return map.size == 0;
    memcpy(&trie_bytes, map.data, sizeof trie_bytes);
    map = bytes_between(map, sizeof trie_bytes, map.size);
    if (trie_bytes >= map.size || trie_bytes % sizeof(uint32_t) != 0) return false;
    normalizer->trie = bytes_between(map, 0, trie_bytes);
    const Bytes strings = normalizer->replacements = bytes_between(map, trie_bytes, map.size);
    return strings.data[strings.size - 1] == '\0' && utf8_valid_length(strings) == strings.size;
}

/* A unit of the double array: a leaf is its top bit and a value. Any other has its byte in bits 0 to 7, whether a key
 * ends there in bit 8, and above bit 9 what leads to its children, shifted by 8 more if bit 9 is set. */
static const uint32_t leaf_bit = 1U << 31, key_ends_bit = 1U << 8, far_bit = 1U << 9;

static uint32_t unit_at(Bytes trie, size_t index) {
    uint32_t unit = UINT32_MAX; /* a leaf that no byte matches, and whose value is no offset */
    if (index < trie.size / sizeof unit) memcpy(&unit, trie.data + index * sizeof unit, sizeof unit);
    return unit;
}

static size_t children_of(uint32_t unit) {
    return (size_t)(unit >> 10) << (unit & far_bit ? 8 : 0);
}

/* Takes the longest start of `*rest` that has a rule, or else one character, and returns what it becomes. */
static Bytes take_normalized(const SpmNormalizer *n, Bytes *rest) {
    const Bytes text = *rest;
    const AddedToken *kept = n->kept ? added_trie_longest(n->kept, text) : NULL;
    size_t taken = kept ? kept->content.size : (size_t)utf8_length(text.data[0]);
    Bytes result = bytes_between(text, 0, taken);
    size_t node = children_of(unit_at(n->trie, 0));
    for (size_t at = 0; !kept && at < text.size; at++) {
        node ^= (uint8_t)text.data[at];
        const uint32_t unit = unit_at(n->trie, node);
        if ((unit & (leaf_bit | 0xff)) != (uint8_t)text.data[at]) break;
        node ^= children_of(unit);
        if (!(unit & key_ends_bit) || (at + 1 < text.size && utf8_continues(text.data[at + 1]))) continue;
        const size_t offset = unit_at(n->trie, node) & ~leaf_bit;
        if (offset >= n->replacements.size || utf8_continues(n->replacements.data[offset])) continue;
        result = bytes_of(n->replacements.data + offset);
        taken = at + 1;
    }
    *rest = bytes_between(text, taken, text.size);
    return result;
}

static size_t append(Buffer *buffer, size_t size, Bytes text, Bytes space) {
    char *start = buffer_reserve(buffer, size + text.size * space.size), *end = start + size;
    for (size_t i = 0; i < text.size; i++) {
        if (text.data[i] == ' ') {
            end = mempcpy(end, space.data, space.size);
        } else {
            *end++ = text.data[i];
        }
    }
    return (size_t)(end - start);
}

Bytes spm_normalize(const SpmNormalizer *n, Bytes text, Buffer *buffer) {
    const Bytes blank = bytes_of(" "), space = n->marks_spaces ? bytes_of(SPACE_MARK) : blank;
    for (Bytes rest = text; n->squeezes_spaces && rest.size > 0 && bytes_equal(take_normalized(n, &rest), blank);)
        text = rest;
    if (text.size == 0) return text;

    size_t size = n->adds_space && !n->space_follows ? append(buffer, 0, blank, space) : 0;
    for (bool after_space = true; text.size > 0;) {
        Bytes next = take_normalized(n, &text);
        while (n->squeezes_spaces && after_space && bytes_start_with(next, blank))
            next = bytes_between(next, 1, next.size);
        size = append(buffer, size, next, space);
        if (next.size > 0) after_space = next.data[next.size - 1] == ' ';
    }
    while (n->squeezes_spaces && size >= space.size &&
           memcmp((const char *)buffer->data + size - space.size, space.data, space.size) == 0) {
        size -= space.size;
    }
    if (n->adds_space && n->space_follows) size = append(buffer, size, blank, space);
    return (Bytes){buffer->data, size};
}
