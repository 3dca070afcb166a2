#include "data/row_rules.h"

#include <string.h>

bool row_rules_read(Arena *arena, const Options *options, const Tokenizer *tokenizer, bool sft, RowRules *rules,
                    Error *err) {
    *rules = (RowRules){.end_token = tokenizer ? tokenizer_end_token(tokenizer) : -1,
                        .pad_token = tokenizer && !sft ? tokenizer_pad_token(tokenizer) : -1,
                        .starts = ARENA_ARRAY(arena, int32_t, options_int(options, "seq-length") + 1)};
    const struct {
        const char *flag;
        bool *rule;
    } flags[] = {{"eod-mask-loss", &rules->mask_loss},
                 {"reset-position-ids", &rules->reset_positions},
                 {"reset-attention-mask", &rules->reset_attention}};
    for (size_t i = 0; i < COUNT(flags); i++) {
        *flags[i].rule = options_switch(options, flags[i].flag);
        if (!*flags[i].rule || rules->end_token >= 0) continue;
        return user_error(err,
                          "--%s needs a token that ends a document, but there is none.\n"
                          "Pass a --tokenizer-model that has an eos_token.",
                          flags[i].flag);
    }
    return true;
}

static void apply_end_token(const RowRules *rules, Row *row) {
    int32_t segments = 0;
    for (int32_t s = 0; s < row->segments; s++) {
        const int32_t end = row->starts[s + 1];
        int32_t origin = rules->starts[segments++] = row->starts[s];
        for (int32_t i = origin; i < end && i < row->real_tokens; i++) {
            row->positions[i] = i - origin;
            if (row->input_ids[i] != rules->end_token) continue;
            if (rules->mask_loss) row->loss_mask[i] = 0;
            if (rules->reset_positions) origin = i + 1;
            if (rules->reset_attention && i + 1 < end) rules->starts[segments++] = i + 1;
        }
    }
    memcpy(row->starts, rules->starts, (size_t)segments * sizeof *row->starts);
    row->starts[segments] = row->length;
    row->segments = segments;
}

void row_rules_apply(const RowRules *rules, Row *row) {
    apply_end_token(rules, row);
    for (int32_t i = 0; i < row->real_tokens; i++) {
        if (row->input_ids[i] == rules->pad_token) row->input_ids[i] = 0;
        if (row->labels[i] == rules->pad_token) row->labels[i] = row->loss_mask[i] = 0;
    }
}
