/* A row's documents: as one batch, or as prompts and decoding steps. */
#include "kernels/operand.h"

/* Each document's prompt is this much longer than the one before, so that a step's documents have different pasts. */
enum { PROMPT_STAGGER = 7 };

static int32_t listed_documents(const Case *row) {
    int32_t count = 0;
    while (count < MAX_DOCUMENTS && row->lengths[count] > 0) count++;
    return count;
}

static int32_t document_count(const Case *row) {
    return listed_documents(row) * (row->repeat > 0 ? row->repeat : 1);
}

static int32_t document_length(const Case *row, int32_t document) {
    return row->lengths[document % listed_documents(row)];
}

int64_t case_tokens(const Case *row) {
    int64_t tokens = 0;
    for (int32_t d = 0; d < document_count(row); d++) tokens += document_length(row, d);
    return tokens;
}

void case_rewritten_documents(const Case *row, int64_t *first, int64_t *end) {
    *first = *end = 0;
    for (int32_t d = 0; *end < row->rewrite.end; d++) {
        if (*end <= row->rewrite.first) *first = *end;
        *end += document_length(row, d);
    }
}

static Borders upload_borders(Trial *t, const int32_t *starts, int32_t count, const int32_t *past,
                              const int32_t *slots) {
    const int64_t tokens = starts[count];
    int64_t longest = t->row->longest;
    for (int32_t d = 0; d < count; d++) longest = max_i64(longest, starts[d + 1] - starts[d]);
    void *block = arena_alloc(t->arena, borders_bytes(tokens));
    memset(block, t->poison, borders_bytes(tokens)); /* entries past the counts mean nothing */
    borders_fill(block, tokens, starts, count, past, slots);
    return borders_view(trial_table(t, "borders", block, borders_bytes(tokens)), tokens, longest);
}

Borders trial_borders(Trial *t) {
    const Case *row = t->row;
    const int32_t count = document_count(row);
    int32_t *starts = ARENA_ARRAY(t->arena, int32_t, count + 1);
    for (int32_t d = 0; d < count; d++) starts[d + 1] = starts[d] + document_length(row, d);
    if (row->slot_count == 0) return upload_borders(t, starts, count, NULL, NULL);
    REQUIRE(count <= MAX_DOCUMENTS);
    return upload_borders(t, starts, count, row->past, row->slots);
}

static int32_t prompt_length(const Case *row, int32_t document) {
    return row->prompt + document * PROMPT_STAGGER;
}

/* Tokens [first, end) of one document. False if there are none. */
static bool document_piece(Trial *t, Piece *piece, int32_t document, int32_t first, int32_t end) {
    REQUIRE(first <= end);
    if (first == end) return false;
    piece->borders = upload_borders(t, (int32_t[]){0, end - first}, 1, &first, &t->row->slots[document]);
    piece->first_row = (int64_t)document * t->row->lengths[0] + first;
    piece->row_step = 1;
    return true;
}

static void step_piece(Trial *t, Piece *piece, int32_t step) {
    const int32_t count = document_count(t->row);
    int32_t starts[MAX_DOCUMENTS + 1] = {0}, past[MAX_DOCUMENTS];
    for (int32_t d = 0; d < count; d++) {
        starts[d + 1] = d + 1;
        past[d] = prompt_length(t->row, d) + step;
    }
    piece->borders = upload_borders(t, starts, count, past, t->row->slots);
    piece->first_row = t->row->prompt + step;
    piece->row_step = t->row->lengths[0] + PROMPT_STAGGER;
}

bool trial_next_piece(Trial *t, Piece *piece) {
    const Case *row = t->row;
    if (row->steps == 0 || !t->oracle) {
        if (piece->next > 0) return false;
        *piece = (Piece){.borders = trial_borders(t), .row_step = 1, .next = 1};
        return true;
    }
    const int32_t count = document_count(row);
    while (piece->next < 2 * count + row->steps) {
        const int32_t index = piece->next++;
        if (index < count) {
            if (document_piece(t, piece, index, 0, prompt_length(row, index))) return true;
        } else if (index < count + row->steps) {
            step_piece(t, piece, index - count);
            return true;
        } else {
            const int32_t d = index - count - row->steps;
            if (document_piece(t, piece, d, prompt_length(row, d) + row->steps, row->lengths[0])) return true;
        }
    }
    return false;
}

Matrix piece_rows(const Piece *piece, Matrix m) {
    m = matrix_rows(m, piece->first_row, piece->borders.tokens);
    m.stride *= piece->row_step;
    return m;
}
