#include "text/spm_file.h"

#include <math.h>

#include "formats/protobuf.h"
#include "text/internal.h"
#include "text/utf8.h"

/* The numbers of the fields, by message. */
enum { MODEL_PIECE = 1, MODEL_TRAINER = 2, MODEL_NORMALIZER = 3 };
enum { PIECE_TEXT = 1, PIECE_SCORE = 2, PIECE_TYPE = 3 };
enum { TRAINER_TYPE = 3, TRAINER_SUFFIX = 24, TRAINER_FALLBACK = 35, TRAINER_BOS = 46, TRAINER_EOS, TRAINER_PAD };
enum { NORMALIZER_MAP = 2, NORMALIZER_PREFIX, NORMALIZER_SQUEEZE, NORMALIZER_MARK };

static bool read_piece(Arena *arena, Bytes message, SpmFile *file) {
    SpmPiece piece = {.type = SPM_NORMAL};
    while (message.size > 0) {
        ProtobufField field;
        if (!protobuf_take(&message, &field)) return false;
        if (field.number == PIECE_TEXT) piece.text = bytes_copy(arena, field.bytes);
        if (field.number == PIECE_TYPE) piece.type = (SpmPieceType)field.value;
        if (field.number == PIECE_SCORE && field.bytes.size == sizeof piece.score)
            memcpy(&piece.score, field.bytes.data, sizeof piece.score);
    }
    LIST_PUSH(arena, file->pieces, piece);
    return piece.text.size > 0 && utf8_valid_length(piece.text) == piece.text.size && isfinite(piece.score) &&
           piece.type >= SPM_NORMAL && piece.type <= SPM_BYTE && file->pieces.count <= MAX_VOCABULARY;
}

static bool read_trainer(Bytes message, SpmFile *file) {
    while (message.size > 0) {
        ProtobufField field;
        if (!protobuf_take(&message, &field)) return false;
        if (field.number == TRAINER_TYPE) file->type = (SpmModelType)field.value;
        if (field.number == TRAINER_SUFFIX) file->normalizer.space_follows = field.value != 0;
        if (field.number == TRAINER_FALLBACK) file->byte_fallback = field.value != 0;
        if (field.number == TRAINER_BOS && field.bytes.size > 0) file->start_piece = field.bytes;
        if (field.number == TRAINER_EOS && field.bytes.size > 0) file->end_piece = field.bytes;
        if (field.number == TRAINER_PAD && field.bytes.size > 0) file->pad_piece = field.bytes;
    }
    return true;
}

static bool read_normalizer(Bytes message, SpmNormalizer *normalizer) {
    while (message.size > 0) {
        ProtobufField field;
        if (!protobuf_take(&message, &field)) return false;
        if (field.number == NORMALIZER_MAP && !spm_normalizer_set_map(normalizer, field.bytes)) return false;
        if (field.number == NORMALIZER_PREFIX) normalizer->adds_space = field.value != 0;
        if (field.number == NORMALIZER_SQUEEZE) normalizer->squeezes_spaces = field.value != 0;
        if (field.number == NORMALIZER_MARK) normalizer->marks_spaces = field.value != 0;
    }
    return true;
}

bool spm_file_parse(Arena *arena, Bytes bytes, SpmFile *file, Error *err) {
    *file = (SpmFile){.type = SPM_UNIGRAM,
                      .start_piece = bytes_of("<s>"),
                      .end_piece = bytes_of("</s>"),
                      .pad_piece = bytes_of("<pad>"),
                      .normalizer = {.adds_space = true, .squeezes_spaces = true, .marks_spaces = true}};
    bool ok = true, has_trainer = false;
    while (ok && bytes.size > 0) {
        ProtobufField field = {0};
        ok = protobuf_take(&bytes, &field);
        if (ok && field.number == MODEL_PIECE) ok = read_piece(arena, field.bytes, file);
        if (ok && field.number == MODEL_TRAINER) ok = has_trainer = read_trainer(field.bytes, file);
        if (ok && field.number == MODEL_NORMALIZER) ok = read_normalizer(field.bytes, &file->normalizer);
    }
    if (!ok || !has_trainer || file->pieces.count == 0) {
        return user_error(err, "this is not a whole SentencePiece model.\n"
                               "Copy it again, or pass the --tokenizer-type that it is of.");
    }
    return file->type == SPM_UNIGRAM || file->type == SPM_BPE ||
           user_error(err, "this SentencePiece model is of words or characters; only unigram and BPE are supported.");
}
