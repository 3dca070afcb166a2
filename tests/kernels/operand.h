/* The harness's own view of an operand: its place in a device's memory, and its values before and after a trial. */
#pragma once

#include "kernels/harness.h"

struct Operand {
    Spec spec;
    Matrix matrix; /* of DTYPE_U8 for a table or opaque bytes */
    size_t element_bytes;
    const Operand *primal;

    /* The memory that holds it and its guard bytes. NULL if it is some columns of the trial's huge memory. */
    char *block;
    size_t block_bytes;
    const char *image; /* what was uploaded: the whole block, or the rows one after another */

    const float *before; /* [rows, cols]; NULL unless it starts with values */
    float *after;
    bool *unwritten;
};

static inline int64_t operand_count(const Operand *o) {
    return o->matrix.rows * o->matrix.cols;
}

static inline bool operand_is_result(const Operand *o) {
    return o->spec.role == ROLE_OUTPUT || o->spec.role == ROLE_UPDATED;
}

static inline bool operand_is_by_token(const Trial *t, const Operand *o) {
    return !o->spec.array && o->matrix.rows == t->tokens;
}

/* Both require that there is one. */
const Operand *trial_operand_named(const Trial *t, const char *name);
const Operand *trial_operand_at(const Trial *t, const void *address);

/* Gives the operand memory, and uploads its poison and its values: `before`, or else `bytes` if there are any. */
void operand_place(Trial *t, Operand *o, const void *bytes);

/* Downloads a result, and fails the trial if any byte changed that should not have. */
void operand_collect(Trial *t, Operand *o);

/* On a host, makes every operand unreadable or readable again. */
void trial_hide_operands(const Trial *t, bool hidden);
void trial_release_memory(Trial *t);

/* False, having failed the trial, if the device reports a fault. */
bool trial_wait(Trial *t, const char *doing);

int64_t case_tokens(const Case *row);

/* The tokens of the documents that the row's `rewrite` touches. */
void case_rewritten_documents(const Case *row, int64_t *first, int64_t *end);

/* Each of these reports by failing `t`. */
void compare_with_oracle(Trial *t);
void compare_bits(Trial *t, const Trial *first);
void compare_slope(Trial *t, const Operand *gradient, const Trial *above, const Trial *below);
