/* The two tokenizers that need no file: bytes, and decimal ids. */
#include <ctype.h>
#include <string.h>

#include "base/random.h"
#include "text/byte_level.h"
#include "text/internal.h"
#include "text/utf8.h"

enum { BYTE_VALUES = 256, QUOTED_BYTES = 24 };

static bool encode_bytes(const Tokenizer *tokenizer, Arena *arena, Bytes text, bool add_special, TokenList *ids,
                         Error *err) {
    int32_t *out = tokens_reserve(arena, ids, (int64_t)text.size);
    for (size_t i = 0; i < text.size; i++) out[i] = (uint8_t)text.data[i];
    ids->count += (int64_t)text.size;
    return true;
}

/* transformers looks for a special token's spelling in the text before anything else. So the end token is spelled
 * NUL, the byte that it stands for: under its byte-level spelling, U+0100, it would swallow that letter too. */
static const char bytes_file_head[] =
    "{\n"
    "  \"version\": \"1.0\",\n"
    "  \"added_tokens\": [{\"id\": 0, \"content\": \"\\u0000\", \"special\": true, \"normalized\": false,\n"
    "                    \"single_word\": false, \"lstrip\": false, \"rstrip\": false}],\n"
    "  \"pre_tokenizer\": {\"type\": \"ByteLevel\", \"add_prefix_space\": false, \"trim_offsets\": false,\n"
    "                    \"use_regex\": false},\n"
    "  \"decoder\": {\"type\": \"ByteLevel\", \"add_prefix_space\": false, \"trim_offsets\": false},\n"
    "  \"model\": {\"type\": \"BPE\", \"merges\": [], \"vocab\": {\n"
    "    \"\\u0000\": 0";
static const char bytes_config[] = "{\"tokenizer_class\": \"PreTrainedTokenizerFast\", \"eos_token\": \"\\u0000\", "
                                   "\"clean_up_tokenization_spaces\": false}\n";

Bytes bytes_tokenizer_file(Arena *arena) {
    const size_t line_size = sizeof ",\n    \"\\u0100\": 255";
    char *text = arena_alloc(arena, sizeof bytes_file_head + BYTE_VALUES * line_size);
    char *end = stpcpy(text, bytes_file_head);
    for (int id = 1; id < BYTE_VALUES; id++) {
        end += snprintf(end, line_size, ",\n    \"\\u%04x\": %d", byte_to_character((uint8_t)id), id);
    }
    stpcpy(end, "\n  }}\n}\n");
    return bytes_of(text);
}

static bool save_bytes(const Tokenizer *tokenizer, const char *directory, Error *err) {
    Arena *arena = arena_new();
    const Bytes file = bytes_tokenizer_file(arena);
    const char *config_path = path_join(arena, directory, "tokenizer_config.json");
    const bool ok = file_write(path_join(arena, directory, "tokenizer.json"), file.data, file.size, err) &&
                    file_write(config_path, bytes_config, strlen(bytes_config), err);
    arena_free(arena);
    return ok;
}

Tokenizer *tokenizer_bytes(Arena *arena) {
    char *values = arena_alloc(arena, BYTE_VALUES);
    Bytes *token_bytes = ARENA_ARRAY(arena, Bytes, BYTE_VALUES);
    for (int i = 0; i < BYTE_VALUES; i++) {
        values[i] = (char)i;
        token_bytes[i] = (Bytes){values + i, 1};
    }
    Tokenizer *tokenizer = ARENA_NEW(arena, Tokenizer);
    *tokenizer = (Tokenizer){.size = BYTE_VALUES,
                             .end_token = 0,
                             .pad_token = -1,
                             .fingerprint = random_key(0, "bytes"),
                             .token_bytes = token_bytes,
                             .encode = encode_bytes,
                             .save = save_bytes};
    return tokenizer;
}

/* -1 unless the word is a decimal number below `size`. */
static int32_t parse_id(Bytes word, int32_t size) {
    int32_t id = 0;
    for (size_t i = 0; i < word.size; i++) {
        if (!isdigit((uint8_t)word.data[i])) return -1;
        id = 10 * id + (word.data[i] - '0');
        if (id >= size) return -1;
    }
    return id;
}

static bool encode_decimal(const Tokenizer *tokenizer, Arena *arena, Bytes text, bool add_special, TokenList *ids,
                           Error *err) {
    for (size_t start = 0, end = 0; start < text.size; start = end + 1) {
        end = start;
        while (end < text.size && !isspace((uint8_t)text.data[end])) end++;
        if (end == start) continue;
        const int32_t id = parse_id(bytes_between(text, start, end), tokenizer->size);
        if (id < 0) {
            const Bytes quoted = {text.data + start, (size_t)min_i64((int64_t)(end - start), QUOTED_BYTES)};
            return user_error(err,
                              "\"%.*s\" at byte %zu is not an id from 0 to %d, and NullTokenizer reads nothing else.\n"
                              "Mend the text or --vocab-size, or pass another tokenizer with --tokenizer-model.",
                              (int)utf8_valid_length(quoted), quoted.data, start, tokenizer->size - 1);
        }
        LIST_PUSH(arena, *ids, id);
    }
    return true;
}

Tokenizer *tokenizer_null(Arena *arena, int32_t size, int32_t end_token) {
    REQUIRE(size > 0 && size <= MAX_VOCABULARY);
    Bytes *token_bytes = ARENA_ARRAY(arena, Bytes, size);
    for (int32_t id = 0; id < size; id++) {
        const char *text = arena_printf(arena, " %d", id);
        token_bytes[id] = (Bytes){text, strlen(text)};
    }
    Tokenizer *tokenizer = ARENA_NEW(arena, Tokenizer);
    *tokenizer = (Tokenizer){.size = size,
                             .end_token = end_token,
                             .pad_token = -1,
                             .fingerprint = random_key((uint64_t)size, "null"),
                             .token_bytes = token_bytes,
                             .encode = encode_decimal};
    return tokenizer;
}
