/* braid peek: the first rows that a run would train on. */
#include <unistd.h>

#include "base/environment.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/output.h"
#include "train/run_data.h"

/* What surrounds the tokens that are learnt. */
typedef struct Marks {
    const char *open, *close, *legend;
} Marks;

static const Marks colour_marks = {"\033[32m", "\033[0m", "green"};
static const Marks plain_marks = {"⟦", "⟧", "inside ⟦ ⟧"};

static int32_t real_segments(const Row *row) {
    return row->segments - (row->real_tokens < row->length);
}

static Json *row_json(const Row *row) {
    Json *json = json_object_new_object(), *mask = json_object_new_array();
    for (int32_t i = 0; i < row->length; i++) json_object_array_add(mask, json_object_new_int(row->loss_mask[i]));
    json_object_object_add(json, "input_ids", json_new_ids(row->input_ids, row->length));
    json_object_object_add(json, "labels", json_new_ids(row->labels, row->length));
    json_object_object_add(json, "loss_mask", mask);
    json_object_object_add(json, "position_ids", json_new_ids(row->positions, row->length));
    json_object_object_add(json, "cu_seqlens", json_new_ids(row->starts, real_segments(row) + 1));
    return json;
}

/* Control characters are spelled out, so that data cannot steer the terminal and a byte 0 can be seen. */
static void print_visibly(Bytes text) {
    for (size_t i = 0; i < text.size; i++) {
        const unsigned char c = (unsigned char)text.data[i];
        if ((c < ' ' && c != '\n' && c != '\t') || c == 0x7f) {
            printf("\\x%02x", c);
        } else {
            putchar(c);
        }
    }
}

/* A token is learnt if it is the learnt label of the place before it. Ids that have no text are printed as numbers. */
static void print_segment(const Tokenizer *tokenizer, const Row *row, int32_t start, int32_t end, const Marks *marks) {
    Arena *arena = arena_new();
    TextDecoder decoder = {0};
    bool inside = false;
    const int32_t stop = end + row->loss_mask[end - 1]; /* in pretraining, the last label lies beyond the segment */
    for (int32_t i = start; i < stop; i++) {
        const bool learnt = i > start && row->loss_mask[i - 1];
        if (learnt != inside) fputs(learnt ? marks->open : marks->close, stdout);
        inside = learnt;
        const int32_t id = i < end ? row->input_ids[i] : row->labels[i - 1];
        if (tokenizer && tokenizer_token_bytes(tokenizer, id).size > 0) {
            print_visibly(tokenizer_decode(tokenizer, arena, &decoder, &id, 1, i + 1 == stop));
        } else {
            printf(" %d", id);
        }
    }
    puts(inside ? marks->close : "");
    arena_free(arena);
}

static void print_text(const Tokenizer *tokenizer, const Row *row, int64_t index, const Marks *marks) {
    int32_t learnt = 0;
    for (int32_t i = 0; i < row->length; i++) learnt += row->loss_mask[i];
    printf("=== row %lld: %d tokens, %d learnt (%s), %d of padding\n", (long long)index, row->real_tokens, learnt,
           marks->legend, row->length - row->real_tokens);
    for (int32_t s = 0; s < real_segments(row); s++) {
        if (s > 0) puts("---");
        print_segment(tokenizer, row, row->starts[s], row->starts[s + 1], marks);
    }
}

bool command_peek(Arena *arena, Options *options, Error *err) {
    RunData data;
    if (!run_data_open(arena, options, &data, err)) return false;
    const int64_t wanted = options_int(options, "rows"), rows = min_i64(wanted, data.train_rows);
    if (rows < wanted && options_given(options, "rows")) log_info("This run has only %lld rows.", (long long)rows);
    const Marks *marks = isatty(STDOUT_FILENO) && !environment_text("NO_COLOR") ? &colour_marks : &plain_marks;
    Row *row = row_new(arena, data.seq_length);
    for (int64_t index = 0; index < rows && !ferror(stdout); index++) {
        if (!dataset_row(data.dataset, PART_TRAIN, index, row, err)) return false;
        if (options_switch(options, "json")) {
            print_json(row_json(row));
        } else {
            print_text(data.tokenizer, row, index, marks);
        }
    }
    return true;
}
