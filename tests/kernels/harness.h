/* Runs tables of kernel cases on every back end and precision, against the float64 reference.
 *
 * A case is a row of a table and a function that declares operands by name and launches kernels on them. The harness
 * calls that function once for each trial: on the reference, on the back end, and on the back end again with other
 * poison and other threads (or, on a GPU, through a recording), which must give the same bits. An operand's values
 * follow from its name, so every trial sees the same ones. Where the back end is the reference itself, each gradient
 * is checked by finite differences too, except in a sanitised build.
 *
 * Cases run in a child process, which is replaced after a crash, a hang or a device's fault, so that one run reports
 * on every case. (In gdb: set follow-fork-mode child.)
 *
 *     BRAID_TEST_BACKEND     reference, cpu, baseline, cuda or portable; several may be given, with commas
 *     BRAID_TEST_PRECISION   fp32, bf16 or fp16; likewise
 *     BRAID_TEST_CASE        run only the cases whose "suite: name" contains this
 *     BRAID_TEST_PART        I/N, as in 2/8: run only every Nth case of a suite, from the Ith on
 *     BRAID_TEST_SMALL       leave out the large cases, and those in huge memory
 *     BRAID_TEST_SLOW        a sanitiser slows the GPU, so its cases get as long as the host's, and are not repeated
 *     BRAID_TEST_VERBOSE     print every error figure */
#pragma once

#include "base/arena.h"
#include "kernels/kernels.h"

enum { MAX_DOCUMENTS = 8 };

/* Where the back end's operands lie. The bytes around and between their rows are poison, and must stay so. */
typedef enum Layout {
    LAYOUT_STRIDED, /* rows aligned to 16 bytes, with a gap that differs from operand to operand */
    LAYOUT_DENSE,
    LAYOUT_MISALIGNED,      /* odd strides, and a start that is aligned to one element only */
    LAYOUT_EACH_MISALIGNED, /* a trial for each operand, in which it alone is misaligned */
    LAYOUT_HUGE,            /* the last eighth of the tokens lie more than 2^31 elements from the first */
} Layout;

/* What all rows have. It is the first member of each. */
typedef struct Case {
    const char *name;
    Layout layout;
    bool large;  /* for a real GPU only */
    bool frozen; /* parameters have no gradients */
    bool kinked; /* values lie on a kink, where finite differences say nothing */

    /* The batch: these documents, `repeat` times over. Kernels without borders use only the number of tokens. */
    int32_t lengths[MAX_DOCUMENTS], repeat;
    int32_t longest; /* 0: that of the longest document */
    int32_t slot_count;
    int32_t slots[MAX_DOCUMENTS], past[MAX_DOCUMENTS]; /* read if there are slots */

    /* With `steps`, the reference sees whole documents, all of one length, and the back end sees pieces: a prompt for
     * each (`prompt` tokens for the first, and more for the others), decoding steps of all together, then the rest. */
    int32_t prompt, steps;

    /* A further trial changes the inputs of tokens [first, end). No bit may change in the outputs of earlier tokens,
     * or in the outputs and gradients of other documents. */
    struct {
        int32_t first, end;
    } rewrite;
} Case;

typedef struct Operand Operand;

/* One call of a case's function. That function reads the first group of members only. */
typedef struct Trial {
    const Case *row;
    Arena *arena;
    Device *device;
    DType precision;
    int64_t tokens;

    const char *label;
    const struct Trial *oracle; /* the trial on the reference; NULL if this is it */
    Layout layout;
    int64_t misaligned_operand; /* under LAYOUT_EACH_MISALIGNED */
    unsigned char poison;
    bool recorded, rewritten;
    const char *nudged; /* the input that is moved for a finite difference */
    float nudge;
    LIST(Operand *) operands;
    char *huge_memory[2]; /* under LAYOUT_HUGE, for 16-bit and for 32-bit operands */
    int64_t huge_columns_used;
    bool failed, device_lost;
} Trial;

typedef enum Role {
    ROLE_INPUT,   /* must not change */
    ROLE_OUTPUT,  /* starts as poison */
    ROLE_UPDATED, /* starts with values */
    ROLE_OPAQUE,  /* bytes that start as poison, of which only the surroundings are checked */
    ROLE_TABLE,   /* bytes that must not change */
} Role;

/* The harness holds every value as a float, so integers must be below 2^24. */
typedef enum Storage { STORED_AS_PRECISION, STORED_FP32, STORED_FP64, STORED_INT32 } Storage;
typedef enum Accuracy { ACCURATE_TO_PRECISION, ACCURATE_TO_FP32, ACCURATE_EXACTLY } Accuracy;

typedef struct Spec {
    const char *name;
    Role role;
    int64_t rows, cols;
    Storage storage;
    bool array;  /* has no stride */
    bool absent; /* an option that this row leaves out: the operand is NULL */

    /* Values: those given, else `fill`'s, else normal ones (a spread of 0 means 1). Then rounded to the precision. */
    const float *values;
    float (*fill)(const Case *row, uint64_t key, int64_t r, int64_t c);
    float mean, spread;
    bool on_grid; /* odd multiples of 1/32, which keeps them clear of a clamp */

    /* A gradient takes its shape and storage from the operand at this address, and is absent if that is. */
    bool is_gradient;
    const void *primal;
    bool overwrites_primal; /* starts as a copy of it, for a kernel that works in place */

    Accuracy accuracy;
    bool partial;          /* what the reference leaves unwritten must stay unwritten */
    const float *expected; /* in place of the reference's result */
    const void *same_as;   /* in place of it too: the result at this address, in the same trial */
    bool unchecked;        /* it serves only as that */

    /* For a result that is nearly 0 by cancellation: its size counts as at least a share of this operand's. */
    const void *floor_of;
    float floor_share;
} Spec;

Matrix trial_operand(Trial *t, const Spec *spec);

#define OPERAND(t, ...) trial_operand(t, &(Spec){__VA_ARGS__})
#define INPUT(t, name, rows, ...) OPERAND(t, name, ROLE_INPUT, rows, __VA_ARGS__)
#define OUTPUT(t, name, rows, ...) OPERAND(t, name, ROLE_OUTPUT, rows, __VA_ARGS__)
#define UPDATED(t, name, rows, ...) OPERAND(t, name, ROLE_UPDATED, rows, __VA_ARGS__)
#define FLOATS(t, name, role, ...) ((float *)OPERAND(t, name, role, __VA_ARGS__, STORED_FP32_ARRAY).data)
#define STORED_FP32_ARRAY .storage = STORED_FP32, .array = true
#define INTEGERS(t, name, role, ...) ((int32_t *)OPERAND(t, name, role, __VA_ARGS__, EXACT_INT32, .array = true).data)
#define EXACT_INT32 .storage = STORED_INT32, .accuracy = ACCURATE_EXACTLY
#define PARAMETER(t, name, ...) FLOATS(t, name, ROLE_INPUT, 1, __VA_ARGS__)

/* The gradient that arrives at an output; that of an input; and that of a parameter, which is added to. */
#define UPSTREAM(t, name, ...) OPERAND(t, name, ROLE_INPUT, .is_gradient = true, .primal = __VA_ARGS__)
#define GRADIENT(t, name, ...) OPERAND(t, name, ROLE_OUTPUT, .is_gradient = true, .primal = __VA_ARGS__)
#define PARAMETER_GRADIENT(t, name, ...)                                                                               \
    ((float *)OPERAND(t, name, ROLE_UPDATED, .absent = (t)->row->frozen, .spread = 0.25F, .is_gradient = true,         \
                      .primal = __VA_ARGS__)                                                                           \
         .data)

/* A backward kernel's second copy of the forward's output `y`. */
#define OUTPUT_AGAIN(t, name, y) OUTPUT(t, name, (y).rows, (y).cols, .accuracy = ACCURATE_EXACTLY, .same_as = (y).data)

const void *trial_table(Trial *t, const char *name, const void *host, size_t bytes);
void *trial_opaque(Trial *t, const char *name, size_t bytes);

/* One id for each token, below `limit`. The first is limit - 1 and the second 0. */
const int32_t *trial_ids(Trial *t, const char *name, int32_t limit);
DropoutSite trial_dropout(Trial *t, float rate);
void *trial_scan_kept(Trial *t, const Scan *scan);

/* A part of the batch that one launch takes. Start from zeros, and loop while trial_next_piece. */
typedef struct Piece {
    Borders borders;
    int64_t first_row, row_step;
    int32_t next;
} Piece;

bool trial_next_piece(Trial *t, Piece *piece);
Matrix piece_rows(const Piece *piece, Matrix m);
Borders trial_borders(Trial *t); /* of the whole batch */

/* Measures the kernel's scratch, then runs it and waits. */
typedef struct Call {
    const char *kernel;
    Launch launch;
    size_t measured;
    int stage;
} Call;

bool trial_advance(Trial *t, Call *call, bool kernel_exists);

#define LAUNCH(t, name, operands)                                                                                      \
    for (Call call = {.kernel = #name}; trial_advance(t, &call, (t)->device->kernels->name != NULL);)                  \
    (t)->device->kernels->name(&call.launch, operands)

void trial_fail(Trial *t, const char *format, ...) PRINTF_LIKE(2);

typedef struct Suite {
    const char *name;
    void (*run)(Trial *t, const void *row);
    const void *rows;
    size_t row_bytes, row_count;
    bool fp32_only;
} Suite;

#define ROWS(table) .rows = (table), .row_bytes = sizeof((table)[0]), .row_count = COUNT(table)

/* The whole of a test program's `main`. */
int run_suites(const Suite *suites, size_t count);
