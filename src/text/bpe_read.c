/* The "model" of a tokenizer.json. */
#include "text/bpe.h"
#include "text/byte_level.h"
#include "text/fields.h"
#include "text/internal.h"
#include "text/scan.h"
#include "text/utf8.h"

/* At most half of the slots are used. */
static size_t slots_for(size_t count) {
    size_t slots = 2;
    while (slots < 2 * count) slots *= 2;
    return slots;
}

void bpe_reserve_tokens(Arena *arena, Bpe *bpe, size_t count) {
    bpe->vocabulary = ARENA_ARRAY(arena, VocabularyEntry, count);
    bpe->place_slots = slots_for(count);
    bpe->places = ARENA_ARRAY(arena, int32_t, bpe->place_slots);
}

void bpe_reserve_merges(Arena *arena, Bpe *bpe, size_t count) {
    bpe->merge_slots = slots_for(count);
    bpe->merges = ARENA_ARRAY(arena, Merge, bpe->merge_slots);
}

bool bpe_add_token(Bpe *bpe, VocabularyEntry entry) {
    int32_t *place = bpe_place(bpe, entry.spelling);
    if (*place > 0) return false;
    bpe->vocabulary[bpe->token_count++] = entry;
    *place = bpe->token_count;
    bpe->fingerprint += hash_bytes((uint64_t)entry.id, entry.spelling); /* a sum, since their order means nothing */
    return true;
}

Merges bpe_possible_merges(Arena *arena, const Bpe *bpe) {
    Merges merges = {0};
    for (int32_t i = 0; i < bpe->token_count; i++) {
        const Bytes whole = bpe->vocabulary[i].spelling;
        for (size_t cut = 1; cut < whole.size; cut++) {
            const int32_t left = utf8_continues(whole.data[cut]) ? -1 : bpe_id(bpe, bytes_between(whole, 0, cut));
            const int32_t right = left < 0 ? -1 : bpe_id(bpe, bytes_between(whole, cut, whole.size));
            if (right >= 0) LIST_PUSH(arena, merges, (Merge){left, right, .result = bpe->vocabulary[i].id});
        }
    }
    return merges;
}

bool bpe_read_vocabulary(Arena *arena, Bytes text, Bpe *bpe, Error *err) {
    bpe_reserve_tokens(arena, bpe, scan_count(text));
    if (!scan_mark(&text, '{')) return user_error(err, "\"vocab\" must be an object.");
    while (!scan_mark(&text, '}')) {
        VocabularyEntry entry;
        const bool separated = bpe->token_count == 0 || scan_mark(&text, ',');
        if (!separated || !scan_string(arena, &text, &entry.spelling) || !scan_mark(&text, ':')) {
            return user_error(err, "\"vocab\" is not valid JSON in UTF-8 after %d tokens.", bpe->token_count);
        }
        entry.spelling = bytes_copy(arena, entry.spelling);
        if (!scan_number(&text, MAX_VOCABULARY, &entry.id)) {
            return user_error(err, "the id of \"%s\" must be from 0 to %d.", entry.spelling.data, MAX_VOCABULARY - 1);
        }
        if (!bpe_add_token(bpe, entry)) return user_error(err, "\"vocab\" has \"%s\" twice.", entry.spelling.data);
    }
    return true;
}

/* "left right", or ["left", "right"]. */
static bool scan_pair(Arena *arena, Bytes *text, Bytes *left, Bytes *right) {
    if (scan_mark(text, '[')) {
        return scan_string(arena, text, left) && scan_mark(text, ',') && scan_string(arena, text, right) &&
               scan_mark(text, ']');
    }
    Bytes both;
    const char *space = scan_string(arena, text, &both) ? memchr(both.data, ' ', both.size) : NULL;
    if (!space) return false;
    *left = bytes_between(both, 0, (size_t)(space - both.data));
    *right = bytes_between(both, left->size + 1, both.size);
    return true;
}

static bool add_merge(Bpe *bpe, Bytes left, Bytes right, int32_t rank, Buffer *scratch) {
    char *joined = buffer_reserve(scratch, left.size + right.size);
    memcpy(mempcpy(joined, left.data, left.size), right.data, right.size);
    const int32_t result = bpe_id(bpe, (Bytes){joined, left.size + right.size});
    const Merge merge = {bpe_id(bpe, left), bpe_id(bpe, right), (uint32_t)rank, result};
    if (merge.left < 0 || merge.right < 0 || result < 0) return false;
    *bpe_merge(bpe, merge.left, merge.right) = merge;
    bpe->fingerprint = random_bits(bpe->fingerprint, (uint64_t)merge.left << 32 | (uint32_t)merge.right);
    return true;
}

static bool read_merges(Arena *arena, Bytes text, Bpe *bpe, Error *err) {
    bpe_reserve_merges(arena, bpe, scan_count(text));
    if (!scan_mark(&text, '[')) return user_error(err, "\"merges\" must be a list.");
    Buffer scratch = {0};
    int32_t rank = 0;
    bool ok = true;
    while (ok && !scan_mark(&text, ']')) {
        Bytes left;
        Bytes right;
        rank++;
        ok = (rank == 1 || scan_mark(&text, ',')) && scan_pair(arena, &text, &left, &right) &&
             add_merge(bpe, left, right, rank, &scratch);
    }
    buffer_release(&scratch);
    return ok || user_error(err, "merge %d is not two tokens of the vocabulary that make a third.", rank);
}

static bool is_plain_bpe(const Json *model, Error *err) {
    const char *type = json_get_string(model, "type");
    if (type && strcmp(type, "BPE") != 0) return user_error(err, "%s is not supported, only BPE.", type);
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t i = 0; i < COUNT(affixes); i++) {
        if (json_bytes(json_get(model, affixes[i])).size > 0) {
            return user_error(err, "\"%s\" is not supported.", affixes[i]);
        }
    }
    double dropout = 0;
    json_as_number(json_get(model, "dropout"), &dropout);
    return dropout == 0 || user_error(err, "\"dropout\" is %g, but only null and 0 are supported.", dropout);
}

bool bpe_read(Arena *arena, const TokenizerFile *file, bool byte_level, Bpe *bpe, Error *err) {
    const Json *model = json_get(file->json, "model");
    *bpe = (Bpe){.byte_level = byte_level, .unknown = -1};
    bool byte_fallback = false;
    const bool ok = is_plain_bpe(model, err) && field_switch(model, "ignore_merges", &bpe->ignore_merges, err) &&
                    field_switch(model, "fuse_unk", &bpe->fuse_unknown, err) &&
                    field_switch(model, "byte_fallback", &byte_fallback, err) &&
                    bpe_read_vocabulary(arena, file->vocabulary, bpe, err) &&
                    read_merges(arena, file->merges, bpe, err);
    if (!ok) return false;

    const Bytes unknown = json_bytes(json_get(model, "unk_token"));
    if (unknown.data) bpe->unknown = bpe_id(bpe, unknown);
    bool has_every_byte = true;
    for (int byte = 0; byte <= UINT8_MAX; byte++) {
        char text[sizeof "<0xFF>"];
        bpe->byte_ids[byte] = bpe_id(bpe, (Bytes){text, (size_t)utf8_write(text, byte_to_character((uint8_t)byte))});
        snprintf(text, sizeof text, "<0x%02X>", byte);
        bpe->fallback_ids[byte] = byte_fallback ? bpe_id(bpe, bytes_of(text)) : -1;
        has_every_byte &= (byte_level ? bpe->byte_ids : bpe->fallback_ids)[byte] >= 0;
    }
    if (unknown.data && bpe->unknown < 0 && !has_every_byte) {
        return user_error(err, "\"unk_token\" is \"%s\", which the vocabulary lacks.", unknown.data);
    }
    const int32_t settings[] = {byte_level, bpe->ignore_merges, bpe->fuse_unknown, byte_fallback, bpe->unknown};
    bpe->fingerprint = hash_bytes(bpe->fingerprint, (Bytes){(const char *)settings, sizeof settings});
    return true;
}
