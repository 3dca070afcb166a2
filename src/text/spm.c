/* A SentencePiece model as a pipeline, which gives the ids of the sentencepiece library. */
#include <math.h>

#include "base/input.h"
#include "text/fields.h"
#include "text/named_templates.h"
#include "text/pipeline.h"
#include "text/spm_file.h"
#include "text/utf8.h"

static const char model_name[] = "tokenizer.model", saved_class[] = "SentencePieceBackend";
static const float unknown_penalty = 10;

typedef LIST(AddedToken) Tokens;

static Tokens pieces_of_types(Arena *arena, const SpmFile *file, SpmPieceType type, SpmPieceType other) {
    Tokens tokens = {0};
    for (int32_t id = 0; id < file->pieces.count; id++) {
        const SpmPiece *piece = &file->pieces.items[id];
        if (piece->type == type || piece->type == other) LIST_PUSH(arena, tokens, (AddedToken){piece->text, id});
    }
    return tokens;
}

static const AddedTrie *trie_of(Arena *arena, Tokens tokens) {
    return tokens.count > 0 ? added_trie_new(arena, tokens.items, tokens.count) : NULL;
}

static int32_t control_id(const SpmFile *file, Bytes text) {
    for (int32_t id = 0; id < file->pieces.count; id++) {
        if (file->pieces.items[id].type == SPM_CONTROL && bytes_equal(file->pieces.items[id].text, text)) return id;
    }
    return -1;
}

/* Of <0x00> to <0xFF>; -1 for any other text. */
static int byte_of(Bytes text) {
    const bool spelled = text.size == strlen("<0xFF>") && bytes_start_with(text, bytes_of("<0x")) &&
                         strspn(text.data + strlen("<0x"), "0123456789ABCDEF") == 2;
    return spelled ? (int)strtol(text.data + 1, NULL, 16) : -1;
}

static bool read_vocabulary(Arena *arena, const SpmFile *file, Bpe *bpe, Error *err) {
    *bpe = (Bpe){.unknown = -1, .fuse_unknown = true};
    memset(bpe->fallback_ids, -1, sizeof bpe->fallback_ids);
    bpe_reserve_tokens(arena, bpe, (size_t)file->pieces.count);
    for (int32_t id = 0; id < file->pieces.count; id++) {
        const SpmPiece *piece = &file->pieces.items[id];
        const int byte = piece->type == SPM_BYTE && file->byte_fallback ? byte_of(piece->text) : -1;
        if (byte >= 0) bpe->fallback_ids[byte] = id;
        if (piece->type == SPM_UNKNOWN) bpe->unknown = id;
        if (piece->type == SPM_UNUSED && file->type == SPM_BPE)
            return user_error(err, "\"%s\" is marked unused, which is not supported in a BPE model.", piece->text.data);
        if (piece->type == SPM_NORMAL && !bpe_add_token(bpe, (VocabularyEntry){piece->text, id}))
            return user_error(err, "it has the piece \"%s\" twice.", piece->text.data);
    }
    for (int byte = 0; file->byte_fallback && byte <= UINT8_MAX; byte++) {
        if (bpe->fallback_ids[byte] < 0) return user_error(err, "it falls back on bytes, but lacks <0x%02X>.", byte);
    }
    return bpe->unknown >= 0 || user_error(err, "it has no piece for unknown text.");
}

/* Floats order as their bits do, the negative ones backwards. The best score gets the lowest rank, which is not 0. */
static uint32_t rank_of(float score) {
    score += 0.0F; /* -0 becomes 0 */
    uint32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return signbit(score) ? bits : INT32_MAX - bits;
}

/* Any two pieces that spell a third may merge. Those of equal score go from left to right. */
static void add_merges(Arena *arena, const SpmFile *file, Bpe *bpe) {
    Arena *scratch = arena_new();
    const Merges merges = bpe_possible_merges(scratch, bpe);
    bpe_reserve_merges(arena, bpe, (size_t)merges.count);
    for (int64_t i = 0; i < merges.count; i++) {
        Merge merge = merges.items[i];
        merge.rank = rank_of(file->pieces.items[merge.result].score);
        *bpe_merge(bpe, merge.left, merge.right) = merge;
    }
    arena_free(scratch);
}

/* The library merges characters that are no pieces themselves. Its trainer never makes a piece of such. */
static bool check_characters(const Bpe *bpe, Error *err) {
    for (int32_t i = 0; i < bpe->token_count; i++) {
        const Bytes text = bpe->vocabulary[i].spelling;
        for (size_t at = 0; at < text.size; at += (size_t)utf8_length(text.data[at])) {
            if (bpe_id(bpe, (Bytes){text.data + at, (size_t)utf8_length(text.data[at])}) >= 0) continue;
            return user_error(err, "the piece \"%s\" has a character that is no piece, which is not supported.",
                              text.data);
        }
    }
    return true;
}

static const Unigram *unigram_new(Arena *arena, const SpmFile *file) {
    float *scores = ARENA_ARRAY(arena, float, file->pieces.count), lowest = 0;
    for (int32_t id = 0; id < file->pieces.count; id++) {
        const SpmPiece *piece = &file->pieces.items[id];
        scores[id] = piece->type == SPM_USER_DEFINED ? (float)(0.1 * (double)(piece->text.size - 1)) : piece->score;
        if (piece->type == SPM_NORMAL) lowest = fminf(lowest, piece->score);
    }
    const Tokens pieces = pieces_of_types(arena, file, SPM_NORMAL, SPM_USER_DEFINED);
    const Unigram unigram = {added_trie_new(arena, pieces.items, pieces.count), scores, lowest - unknown_penalty};
    return arena_copy(arena, &unigram, sizeof unigram);
}

static void add_cut(Pipeline *pipeline, const AddedTrie *trie) {
    if (trie) pipeline->stages[pipeline->stage_count++] = (Stage){.cuts = true, .cutter.added = trie};
}

static bool build_pipeline(Arena *arena, SpmFile *file, Pipeline *pipeline, Error *err) {
    pipeline->workspaces = workspace_pool_new(arena);
    if (!read_vocabulary(arena, file, &pipeline->bpe, err)) return false;
    file->normalizer.kept = trie_of(arena, pieces_of_types(arena, file, SPM_USER_DEFINED, SPM_USER_DEFINED));
    pipeline->stages[pipeline->stage_count++].rewrite =
        (Rewrite){REWRITE_SENTENCEPIECE, .normalizer = &file->normalizer};
    if (file->type == SPM_UNIGRAM) {
        pipeline->unigram = unigram_new(arena, file);
        return true;
    }
    add_cut(pipeline, file->normalizer.kept);
    add_merges(arena, file, &pipeline->bpe);
    return check_characters(&pipeline->bpe, err) && pipeline_cut_into_words(arena, pipeline, err);
}

/* A chat template spells control pieces such as </s>, which plain text never gives. */
static const Pipeline *with_control_pieces(Arena *arena, const SpmFile *file, const Pipeline *plain) {
    Pipeline *pipeline = arena_copy(arena, plain, sizeof *plain);
    pipeline->stage_count = 0;
    add_cut(pipeline, trie_of(arena, pieces_of_types(arena, file, SPM_CONTROL, SPM_UNKNOWN)));
    for (int i = 0; i < plain->stage_count; i++) pipeline->stages[pipeline->stage_count++] = plain->stages[i];
    return pipeline;
}

static const Bytes *list_token_bytes(Arena *arena, const SpmFile *file) {
    Bytes *tokens = ARENA_ARRAY(arena, Bytes, file->pieces.count);
    for (int32_t id = 0; id < file->pieces.count; id++) {
        const SpmPiece *piece = &file->pieces.items[id];
        const int byte = piece->type == SPM_BYTE ? byte_of(piece->text) : -1;
        tokens[id] = byte >= 0 ? bytes_copy(arena, (Bytes){&(char){(char)byte}, 1}) : unmark_spaces(arena, piece->text);
    }
    return tokens;
}

static Bytes make_config(Arena *arena, const SpmFile *file, int32_t unknown) {
    Json *config = json_owned(arena, json_object_new_object());
    json_set_text(config, "tokenizer_class", saved_class);
    const struct {
        const char *role;
        int32_t id;
    } tokens[] = {{"bos_token", control_id(file, file->start_piece)},
                  {"eos_token", control_id(file, file->end_piece)},
                  {"pad_token", control_id(file, file->pad_piece)},
                  {"unk_token", unknown}};
    for (size_t i = 0; i < COUNT(tokens); i++) {
        if (tokens[i].id < 0) continue;
        json_set_text(config, tokens[i].role, file->pieces.items[tokens[i].id].text.data);
    }
    return bytes_of(arena_printf(arena, "%s\n", json_line(config)));
}

bool directory_has_sentencepiece(Arena *arena, const char *directory) {
    Error ignored;
    const Json *config = json_read_object(arena, path_join(arena, directory, "tokenizer_config.json"), &ignored);
    const char *name = json_get_string(config, "tokenizer_class");
    return name && strcmp(name, saved_class) == 0 && path_exists(path_join(arena, directory, model_name));
}

Tokenizer *tokenizer_sentencepiece(Arena *arena, const char *path, Error *err) {
    const char *directory = path_is_directory(path) ? path : NULL;
    if (directory) path = path_join(arena, directory, model_name);
    Bytes bytes;
    if (!input_map(arena, path, &bytes, err)) return NULL;
    SpmFile *file = ARENA_NEW(arena, SpmFile);
    Pipeline *pipeline = ARENA_NEW(arena, Pipeline);
    if (!spm_file_parse(arena, bytes, file, err) || !build_pipeline(arena, file, pipeline, err)) {
        error_prefix(err, "%s", path);
        return NULL;
    }
    Tokenizer *tokenizer = ARENA_NEW(arena, Tokenizer);
    *tokenizer = (Tokenizer){.size = (int32_t)file->pieces.count,
                             .end_token = control_id(file, file->end_piece),
                             .pad_token = control_id(file, file->pad_piece),
                             .fingerprint = hash_bytes(0, bytes),
                             .token_bytes = list_token_bytes(arena, file),
                             .encode = encode_by_pipeline,
                             .pipeline = pipeline,
                             .chat_pipeline = with_control_pieces(arena, file, pipeline)};
    tokenizer_keep_file(arena, tokenizer, model_name, bytes);
    tokenizer_keep_file(arena, tokenizer, "tokenizer_config.json", make_config(arena, file, pipeline->bpe.unknown));

    if (!directory) return tokenizer;
    tokenizer->named_templates = named_templates_read(arena, directory, err);
    if (!tokenizer->named_templates) return NULL;
    static const char template_name[] = "chat_template.jinja";
    const char *template_path = path_join(arena, directory, template_name);
    if (!path_exists(template_path)) return tokenizer;
    if (!input_text(arena, template_path, MAX_TEXT_FILE_BYTES, &bytes, err)) return NULL;
    tokenizer_keep_file(arena, tokenizer, template_name, bytes);
    return tokenizer;
}
