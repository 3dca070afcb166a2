#include "data/encode.h"

#include <omp.h>
#include <string.h>

#include "data/conversation.h"
#include "data/given_ids.h"
#include "data/json_items.h"

/* The work on one piece. */
typedef struct Encoder {
    const Encoding *encoding;
    const Piece *piece;
    Arena *arena;
    FragmentList *fragments;
} Encoder;

Encoding encoding_from_options(const Options *options, Vocabulary vocabulary) {
    static const char *default_keys[] = {"text"};
    Encoding encoding = {.vocabulary = vocabulary, .keys = options_list(options, "json-keys")};
    encoding.specials = !options_switch(options, "tokenizer-hf-no-include-special-tokens");
    encoding.threads = options_has(options, "threads") ? (int)options_int(options, "threads") : omp_get_max_threads();
    encoding.keys_only = encoding.keys.count > 0;
    if (!encoding.keys_only) encoding.keys = (StringList){.items = default_keys, .count = 1};
    return encoding;
}

const char *place_of(Arena *arena, const char *path, int64_t line) {
    return line == 0 ? path : arena_printf(arena, "%s:%lld", path, (long long)line);
}

/* Adds a whole document, which the caller may then amend. */
static Fragment *add_fragment(const Encoder *e, TokenList ids) {
    const Fragment fragment = {.ids = ids.items,
                               .length = ids.count,
                               .file = e->piece->file,
                               .line = e->piece->is_json ? e->piece->line : 0,
                               .ends_sequence = true,
                               .ends_document = true};
    LIST_PUSH(e->arena, *e->fragments, fragment);
    return &e->fragments->items[e->fragments->count - 1];
}

static void add_end_token(const Encoder *e, TokenList *ids) {
    const int32_t end = tokenizer_end_token(e->encoding->vocabulary.tokenizer);
    if (end >= 0) LIST_PUSH(e->arena, *ids, end);
}

static bool encode_bytes(const Encoder *e, Bytes text, bool specials, TokenList *ids, Error *err) {
    const Tokenizer *tokenizer = e->encoding->vocabulary.tokenizer;
    if (tokenizer) return tokenizer_encode(tokenizer, e->arena, text, specials, ids, err);
    return user_error(err, "this record is text, but the model has no tokenizer.\n"
                           "Pass --tokenizer-model, or give \"input_ids\".");
}

static bool encode_string(const Encoder *e, const char *key, Json *value, bool specials, TokenList *ids, Error *err) {
    const Bytes text = json_bytes(value);
    if (!text.data) return user_error(err, "\"%s\" must be a string, but holds %.60s.", key, json_line(value));
    if (e->encoding->chat) return chat_prompt_of_text(e->encoding->vocabulary.tokenizer, e->arena, text, ids, err);
    return encode_bytes(e, text, specials, ids, err);
}

typedef enum Side { BEFORE_TEXT, AFTER_TEXT } Side;

/* Appends what the tokenizer puts on one side of a text, as seen around a text that every tokenizer takes. */
static bool add_specials(const Encoder *e, Side side, TokenList *ids, Error *err) {
    if (!e->encoding->specials) return true;
    const Bytes probe = {"0", 1};
    TokenList bare = {0}, whole = {0};
    if (!encode_bytes(e, probe, false, &bare, err) || !encode_bytes(e, probe, true, &whole, err)) return false;
    int64_t start = 0;
    while (start + bare.count < whole.count && (bare.count == 0 || whole.items[start] != bare.items[0])) start++;
    const int64_t from = side == BEFORE_TEXT ? 0 : start + bare.count, to = side == BEFORE_TEXT ? start : whole.count;
    for (int64_t i = from; i < to; i++) LIST_PUSH(e->arena, *ids, whole.items[i]);
    return true;
}

static bool encode_stretch(const Encoder *e, Error *err) {
    if (e->encoding->chat)
        return user_error(err, "--chat takes JSON records, not a text file.\nWrite {\"prompt\": TEXT} lines.");
    const Piece *piece = e->piece;
    TokenList ids = {0};
    if (piece->first && !add_specials(e, BEFORE_TEXT, &ids, err)) return false;
    if (!encode_bytes(e, piece->text, false, &ids, err)) return false;
    if (piece->last && !add_specials(e, AFTER_TEXT, &ids, err)) return false;
    if (piece->last && e->encoding->end_texts && ids.count > 0) add_end_token(e, &ids);
    REQUIRE(ids.count >= piece->context_tokens);

    Fragment *fragment = add_fragment(e, ids);
    if (piece->context_tokens > 0) fragment->ids += piece->context_tokens;
    fragment->length -= piece->context_tokens;
    fragment->ends_sequence = fragment->ends_document = piece->last;
    return true;
}

/* A string, or a list of them. The end token joins the last that has any tokens. */
static bool encode_text(const Encoder *e, int64_t key, Json *value, Error *err) {
    const bool is_list = json_object_is_type(value, json_type_array);
    const size_t count = is_list ? json_object_array_length(value) : 1;
    TokenList last = {0};
    for (size_t i = 0; i < count; i++) {
        Json *text = is_list ? json_object_array_get_idx(value, i) : value;
        TokenList ids = {0};
        if (!encode_string(e, e->encoding->keys.items[key], text, e->encoding->specials, &ids, err)) return false;
        if (ids.count == 0) continue;
        if (last.count > 0) {
            Fragment *fragment = add_fragment(e, last);
            fragment->key = key;
            fragment->ends_document = false;
        }
        last = ids;
    }
    if (e->encoding->end_texts && last.count > 0) add_end_token(e, &last);
    add_fragment(e, last)->key = key;
    return true;
}

static bool report_missing_key(const Encoder *e, Json *record, const char *key, Error *err) {
    const char *found = "";
    json_object_object_foreach(record, name, value) {
        if (strlen(found) > 200) break;
        found = arena_printf(e->arena, "%s%s\"%s\"%s", found, *found ? ", " : "", name, value ? "" : " (null)");
    }
    const char *others =
        e->encoding->keys_only ? "" : ", \"messages\", \"input_ids\", or \"prompt\" and \"completion\"";
    if (e->encoding->prompts && !e->encoding->keys_only) others = ", \"messages\", \"input_ids\" or \"prompt\"";
    return user_error(err, "this record has no \"%s\"%s; its keys are: %s.\nName the key of the text with --json-keys.",
                      key, others, *found ? found : "none");
}

static bool encode_texts(const Encoder *e, Json *record, Error *err) {
    for (int64_t key = 0; key < e->encoding->keys.count; key++) {
        Json *value = json_get(record, e->encoding->keys.items[key]);
        if (!value) return report_missing_key(e, record, e->encoding->keys.items[key], err);
        if (!encode_text(e, key, value, err)) return false;
    }
    return true;
}

static bool encode_chat(const Encoder *e, Json *record, Error *err) {
    const Tokenizer *tokenizer = e->encoding->vocabulary.tokenizer;
    Conversation conversation;
    TokenList ids = {0};
    uint8_t *mask = NULL;
    const bool ok = conversation_from_record(e->arena, record, e->encoding->prompts, &conversation, err) &&
                    (e->encoding->prompts ? chat_prompt(tokenizer, e->arena, &conversation, NULL, &ids, err)
                                          : chat_document(tokenizer, e->arena, &conversation, &ids, &mask, err));
    if (!ok) return false;
    Fragment *fragment = add_fragment(e, ids);
    fragment->loss_mask = mask;
    fragment->ignored[IGNORED_SYSTEM] = conversation_ignores_system(record);
    return true;
}

/* ShareGPT and Alpaca sets often carry a "text" that is formatted already. It serves a model without a template. */
static bool encode_chat_or_text(const Encoder *e, Json *record, Error *err) {
    const bool as_text = json_get(record, "text") && !chat_has_template(e->encoding->vocabulary.tokenizer);
    return as_text ? encode_texts(e, record, err) : encode_chat(e, record, err);
}

static bool holds_list(Json *record, const char *key) {
    return json_object_is_type(json_get(record, key), json_type_array);
}

static bool encode_prompt(const Encoder *e, Json *record, Error *err) {
    if (holds_list(record, "prompt")) return encode_chat(e, record, err);
    TokenList ids = {0};
    if (!encode_string(e, "prompt", json_get(record, "prompt"), e->encoding->specials, &ids, err)) return false;
    add_fragment(e, ids);
    return true;
}

/* The two texts are tokenised apart, so that the prompt has the ids that it will have when the model is prompted. */
static bool encode_completion(const Encoder *e, Json *record, Error *err) {
    Json *prompt = json_get(record, "prompt"), *completion = json_get(record, "completion");
    if (!prompt) return user_error(err, "this record has a \"completion\" but no \"prompt\".");
    if (holds_list(record, "prompt") || holds_list(record, "completion")) return encode_chat(e, record, err);
    TokenList ids = {0};
    if (!add_specials(e, BEFORE_TEXT, &ids, err) || !encode_string(e, "prompt", prompt, false, &ids, err)) return false;
    const int64_t prompt_length = ids.count;
    if (!encode_string(e, "completion", completion, false, &ids, err)) return false;
    add_end_token(e, &ids);
    uint8_t *mask = ARENA_ARRAY(e->arena, uint8_t, ids.count);
    memset(mask + prompt_length, 1, (size_t)(ids.count - prompt_length));
    add_fragment(e, ids)->loss_mask = mask;
    return true;
}

static bool encode_ids(const Encoder *e, Json *record, Error *err) {
    return given_ids_read(e->arena, e->encoding, record, add_fragment(e, (TokenList){0}), err);
}

static bool encode_routed_ids(const Encoder *e, Json *record, Error *err) {
    if (!json_get(record, "input_ids")) {
        return user_error(err, "this record has \"routed_experts\" but no \"input_ids\" for them to refer to.");
    }
    return encode_ids(e, record, err);
}

static bool refuse_routes(const Encoder *e, Json *record, Error *err) {
    return user_error(err,
                      "a prompt's \"routed_experts\" cannot be replayed.\nRemove the key to let the routers choose.");
}

static bool refuse_lone_mask(const Encoder *e, Json *record, Error *err) {
    return user_error(err, "this record has a \"loss_mask\" but no \"input_ids\" for it to refer to.");
}

typedef bool (*RecordEncoder)(const Encoder *e, Json *record, Error *err);

/* The first kind whose key a record has decides; with none, the record is a text. */
static const struct {
    const char *key;
    RecordEncoder as_document, as_prompt; /* NULL: the key decides nothing */
} record_kinds[] = {
    {"routed_experts", encode_routed_ids, refuse_routes},
    {"input_ids", encode_ids, encode_ids},
    {"loss_mask", refuse_lone_mask, NULL},
    {"messages", encode_chat, encode_chat},
    {"completion", encode_completion, NULL},
    {"prompt", NULL, encode_prompt},
    {"conversations", encode_chat_or_text, encode_chat_or_text},
    {"conversation", encode_chat_or_text, encode_chat_or_text},
    {"instruction", encode_chat_or_text, encode_chat_or_text},
};

static RecordEncoder choose_encoder(const Encoding *encoding, const Json *record) {
    for (size_t i = 0; i < COUNT(record_kinds) && !encoding->keys_only; i++) {
        const RecordEncoder encoder = encoding->prompts ? record_kinds[i].as_prompt : record_kinds[i].as_document;
        if (encoder && json_get(record, record_kinds[i].key)) return encoder;
    }
    return encode_texts;
}

static bool encode_json(const Encoder *e, Error *err) {
    Json *record = json_item_parse(e->piece->text, err);
    if (!record) return false;
    const bool ok = choose_encoder(e->encoding, record)(e, record, err);
    json_object_put(record);
    return ok;
}

/* A search spares most records the parser. An escape may spell a letter of a key. */
static bool may_have_revised_key(Bytes text) {
    static const char *const signs[] = {"input_ids", "\"system\"", "\\u005", "\\u006", "\\u007"};
    for (size_t i = 0; i < COUNT(signs); i++) {
        if (memmem(text.data, text.size, signs[i], strlen(signs[i]))) return true;
    }
    return false;
}

bool piece_has_revised_key(const Piece *piece) {
    if (!piece->text.data || !piece->is_json || !may_have_revised_key(piece->text)) return false;
    Error ignored;
    Json *record = json_item_parse(piece->text, &ignored), *system = json_get(record, "system");
    const bool revised = given_ids_have_foreign_mask(record) || (system && !json_bytes(system).data);
    json_object_put(record);
    return revised;
}

static bool check_vocabulary(const Fragment *fragment, int64_t size, Error *err) {
    for (int64_t i = 0; i < fragment->length; i++) {
        if (fragment->ids[i] < size) continue;
        return user_error(err,
                          "the tokenizer gives the id %d, but the model's vocabulary has %lld ids.\n"
                          "Use the tokenizer that the model was made for.",
                          fragment->ids[i], (long long)size);
    }
    return true;
}

bool encode_piece(const Encoding *encoding, Arena *arena, const Piece *piece, FragmentList *fragments, Error *err) {
    const Encoder e = {.encoding = encoding, .piece = piece, .arena = arena, .fragments = fragments};
    if (!(piece->is_json ? encode_json(&e, err) : encode_stretch(&e, err))) return false;
    for (int64_t i = 0; i < fragments->count; i++) {
        if (!check_vocabulary(&fragments->items[i], encoding->vocabulary.size, err)) return false;
    }
    return true;
}
