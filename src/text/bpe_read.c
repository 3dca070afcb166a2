/* The "model" of a tokenizer.json. */
#include "text/bpe.h"
#include "text/byte_level.h"
#include "text/fields.h"
#include "text/internal.h"
#include "text/utf8.h"

/* At most half of the slots are used. */
static size_t slots_for(size_t count) {
    size_t slots = 2;
    while (slots < 2 * count) slots *= 2;
    return slots;
}

static bool read_vocabulary(Arena *arena, Json *vocabulary, Bpe *bpe, Error *err) {
    if (!json_object_is_type(vocabulary, json_type_object)) return user_error(err, "\"vocab\" must be an object.");
    const int count = json_object_object_length(vocabulary);
    bpe->vocabulary = ARENA_ARRAY(arena, VocabularyEntry, count);
    bpe->place_slots = slots_for((size_t)count);
    bpe->places = ARENA_ARRAY(arena, int32_t, bpe->place_slots);
    json_object_iter token;
    json_object_object_foreachC(vocabulary, token) {
        int64_t id;
        if (!json_as_int(token.val, &id) || id < 0 || id >= MAX_VOCABULARY) {
            return user_error(err, "the id of \"%s\" must be from 0 to %d.", token.key, MAX_VOCABULARY - 1);
        }
        /* json-c ends a key at a NUL, so the token that is one NUL arrives empty. */
        const Bytes spelling = bytes_copy(arena, token.key[0] ? bytes_of(token.key) : (Bytes){"\0", 1});
        if (utf8_valid_length(spelling) < spelling.size) {
            return user_error(err, "the token with id %lld is not valid UTF-8.", (long long)id);
        }
        bpe->vocabulary[bpe->token_count++] = (VocabularyEntry){spelling, (int32_t)id};
        *bpe_place(bpe, spelling) = bpe->token_count;
        bpe->fingerprint += hash_bytes((uint64_t)id, spelling); /* a sum, since their order means nothing */
    }
    return true;
}

/* "left right", or ["left", "right"]. */
static bool read_pair(const Json *merge, Bytes *left, Bytes *right) {
    if (json_object_is_type(merge, json_type_array)) {
        *left = string_bytes(json_object_array_get_idx(merge, 0));
        *right = string_bytes(json_object_array_get_idx(merge, 1));
        return json_object_array_length(merge) == 2 && left->data && right->data;
    }
    const Bytes both = string_bytes(merge);
    const char *space = both.data ? memchr(both.data, ' ', both.size) : NULL;
    if (!space) return false;
    *left = bytes_between(both, 0, (size_t)(space - both.data));
    *right = bytes_between(both, left->size + 1, both.size);
    return true;
}

static bool add_merge(Bpe *bpe, const Json *json, int32_t rank, Buffer *scratch) {
    Bytes left;
    Bytes right;
    if (!read_pair(json, &left, &right)) return false;
    char *joined = buffer_reserve(scratch, left.size + right.size);
    memcpy(mempcpy(joined, left.data, left.size), right.data, right.size);
    const int32_t result = bpe_id(bpe, (Bytes){joined, left.size + right.size});
    const Merge merge = {bpe_id(bpe, left), bpe_id(bpe, right), rank, result};
    if (merge.left < 0 || merge.right < 0 || result < 0) return false;
    *bpe_merge(bpe, merge.left, merge.right) = merge;
    bpe->fingerprint = random_bits(bpe->fingerprint, (uint64_t)merge.left << 32 | (uint32_t)merge.right);
    return true;
}

static bool read_merges(Arena *arena, const Json *model, Bpe *bpe, Error *err) {
    const Json *merges;
    if (!field_list(model, "merges", &merges, err)) return false;
    const size_t count = json_object_array_length(merges);
    bpe->merge_slots = slots_for(count);
    bpe->merges = ARENA_ARRAY(arena, Merge, bpe->merge_slots);
    Buffer scratch = {0};
    size_t i = 0;
    while (i < count && add_merge(bpe, json_object_array_get_idx(merges, i), (int32_t)i + 1, &scratch)) i++;
    buffer_release(&scratch);
    return i == count || user_error(err, "merge %zu, %s, is not two tokens of the vocabulary that make a third.", i + 1,
                                    json_line(json_object_array_get_idx(merges, i)));
}

static bool is_plain_bpe(const Json *model, Error *err) {
    const char *type = json_get_string(model, "type");
    if (type && strcmp(type, "BPE") != 0) return user_error(err, "%s is not supported, only BPE.", type);
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t i = 0; i < COUNT(affixes); i++) {
        if (string_bytes(json_get(model, affixes[i])).size > 0) {
            return user_error(err, "\"%s\" is not supported.", affixes[i]);
        }
    }
    double dropout = 0;
    json_as_number(json_get(model, "dropout"), &dropout);
    return dropout == 0 || user_error(err, "\"dropout\" is %g, but only null and 0 are supported.", dropout);
}

bool bpe_read(Arena *arena, const Json *model, bool byte_level, Bpe *bpe, Error *err) {
    *bpe = (Bpe){.byte_level = byte_level, .unknown = -1};
    bool byte_fallback = false;
    const bool ok = is_plain_bpe(model, err) && field_switch(model, "ignore_merges", &bpe->ignore_merges, err) &&
                    field_switch(model, "fuse_unk", &bpe->fuse_unknown, err) &&
                    field_switch(model, "byte_fallback", &byte_fallback, err) &&
                    read_vocabulary(arena, json_get(model, "vocab"), bpe, err) && read_merges(arena, model, bpe, err);
    if (!ok) return false;

    const Bytes unknown = string_bytes(json_get(model, "unk_token"));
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
