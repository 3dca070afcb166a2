/* The golden model qwen3_5 and its three documents, as a caller of the public API meets them. */
#pragma once

#include "base/json.h"
#include "braid.h"

#define MODEL "tests/data/models/qwen3_5"

enum { DOCUMENTS = 3, REAL = 45 + 3 + 140, SLOTS = 200 };
extern const int32_t real_sums[DOCUMENTS + 1];

typedef struct Golden {
    Arena *arena;
    const Json *expected;
    int32_t ids[REAL];
    float logprobs[REAL]; /* by place, 0 at a document's end */
} Golden;

/* The setup and teardown of a group of tests, whose state is a Golden. */
int read_golden(void **state);
int free_golden(void **state);

/* `more` is further flags, and ends with NULL. It may be NULL. */
braid_model *open_golden_model(bool trainable, const char *const *more);

/* The mean over the places that predict a token. */
double mean_of(const float *values);

typedef struct BorderCase {
    const char *why;
    int32_t tokens, lengths[DOCUMENTS + 1];
    int32_t slots[DOCUMENTS + 1]; /* all 0: not given */
    const char *refusal;          /* a part of the message; NULL: the golden scores are expected */
    bool first_alone;             /* the batch has only the first document */
} BorderCase;

void check_border_case(const Golden *golden, braid_model *model, const BorderCase *row);

/* Five steps of the caller's own loop, on a trainable model. */
void check_adamw_steps(const Golden *golden, braid_model *model);
