/* What Megatron's end-of-document flags and pad id do to a finished row. */
#pragma once

#include "data/records.h"

typedef struct RowRules {
    int32_t end_token, pad_token; /* -1: none */
    bool mask_loss;               /* the token after an end token is not learnt */
    bool reset_positions;         /* it has position 0 */
    bool reset_attention;         /* it starts a segment */
    int32_t *starts;              /* scratch */
} RowRules;

/* `tokenizer` may be NULL. Packed documents keep their pad ids: their masks say what is learnt. */
bool row_rules_read(Arena *arena, const Options *options, const Tokenizer *tokenizer, bool sft, RowRules *rules,
                    Error *err);

/* Also numbers the positions of the real tokens. */
void row_rules_apply(const RowRules *rules, Row *row);
