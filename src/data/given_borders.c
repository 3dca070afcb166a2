#include "data/given_borders.h"

static bool check_sums(const char *name, const int32_t *sums, int32_t documents, int32_t tokens, Error *err) {
    if (sums[0] != 0) return user_error(err, "%s starts at %d, not 0.", name, sums[0]);
    for (int32_t d = 0; d < documents; d++) {
        if (sums[d + 1] < sums[d]) return user_error(err, "%s falls from %d to %d.", name, sums[d], sums[d + 1]);
    }
    return sums[documents] <= tokens ||
           user_error(err, "%s ends at %d, beyond the %d tokens.", name, sums[documents], tokens);
}

/* Callers who cut rows pad each document to a multiple of the ranks, so their padding need not all be at the tail. */
static bool check_unplaced_padding(const GivenBorders *borders, int32_t tokens, Error *err) {
    const int32_t end = borders->lengths[borders->documents];
    if (!borders->is_cut || borders->documents == 1 || end == tokens) return true;
    return user_error(
        err,
        "cu_seqlens has %d documents and ends at %d, but there are %d tokens, and with context ranks it is "
        "unknown where the padding lies.\nGive cu_seqlens_padded: where each document starts, and then %d.",
        borders->documents, end, tokens, tokens);
}

static bool check_borders(const GivenBorders *borders, int32_t tokens, Error *err) {
    const int32_t documents = borders->documents, *lengths = borders->lengths, *slots = borders->slots;
    if (documents < 1 || !lengths) return user_error(err, "a batch needs cu_seqlens for at least one document.");
    if (!check_sums("cu_seqlens", lengths, documents, tokens, err)) return false;
    if (!slots) return check_unplaced_padding(borders, tokens, err);
    if (!check_sums("cu_seqlens_padded", slots, documents, tokens, err)) return false;
    if (slots[documents] != tokens) {
        return user_error(err, "cu_seqlens_padded ends at %d, but there are %d tokens.", slots[documents], tokens);
    }
    for (int32_t d = 0; d < documents; d++) {
        const int32_t length = lengths[d + 1] - lengths[d], slot = slots[d + 1] - slots[d];
        if (length > slot)
            return user_error(err, "document %d has %d tokens, but its padded slot has %d.", d, length, slot);
    }
    return true;
}

static void pad_up_to(Row *row, int32_t end) {
    Row head = *row;
    head.length = end;
    row_pad(&head);
    row->segments = head.segments;
    row->real_tokens = end;
}

bool row_from_borders(Row *row, const int32_t *ids, const GivenBorders *borders, Error *err) {
    if (!check_borders(borders, row->length, err)) return false;
    row_clear(row);
    for (int32_t d = 0; d < borders->documents; d++) {
        if (borders->slots) pad_up_to(row, borders->slots[d]);
        const int32_t length = borders->lengths[d + 1] - borders->lengths[d];
        row_add(row, &(Record){.length = length, .ids = (int32_t *)ids + row->real_tokens});
    }
    row_pad(row);
    return true;
}
