/* The shapes that are timed, and for each kind of kernel the function that sets one up and times it. */
#pragma once

#include "timing.h"

typedef enum Batch {
    BATCH_EVEN,   /* 8 documents of 4096 */
    BATCH_RAGGED, /* the same 32768 tokens as 34 documents of 66 to 3567 */
    BATCH_LONG,   /* and as one */
    BATCH_HALF,   /* 4 documents of 4096 */
    BATCH_SLICE,  /* 4096 tokens, as many as have their logits at one time */
    BATCH_SMALL,  /* 8 documents of 512, which is what a host is given */
} Batch;

typedef enum Mixer { MIXER_GDN, MIXER_KDA, MIXER_MAMBA } Mixer;

typedef struct Problem {
    const char *name;
    void (*time)(Timing *t, const struct Problem *p);
    Batch batch;
    int64_t width, out_width;
    int heads, key_heads, key_dim, value_dim;
    Mixer mixer;
    int experts, top_k;
    bool gated;
    bool adds; /* to the experts' gradients, where a step's first micro-batch overwrites them */
    struct {
        const char *name;
        double forward_ms, both_ms;
    } peer;
} Problem;

extern const Problem problems[];
extern const size_t problem_count;

/* Sets the tokens and borders of `t`. */
void use_batch(Timing *t, Batch batch);

/* The backward pass of a product is two more of the same size. */
void count_flops(Timing *t, double forward);

/* As often as words in a text: the chance of an id falls with its rank. */
const int32_t *random_ids(Timing *t, int64_t limit);

void time_scan(Timing *t, const Problem *p);
void time_gates(Timing *t, const Problem *p);
void time_conv(Timing *t, const Problem *p);
void time_attention(Timing *t, const Problem *p);
void time_rope(Timing *t, const Problem *p);
void time_linear(Timing *t, const Problem *p);
void time_linear_swiglu(Timing *t, const Problem *p);
void time_linear_loss(Timing *t, const Problem *p);
void time_norm(Timing *t, const Problem *p);
void time_gated_norm(Timing *t, const Problem *p);
void time_swiglu(Timing *t, const Problem *p);
void time_sum(Timing *t, const Problem *p);
void time_embed(Timing *t, const Problem *p);
void time_loss(Timing *t, const Problem *p);
void time_router(Timing *t, const Problem *p);
void time_experts(Timing *t, const Problem *p);
void time_sum_squares(Timing *t, const Problem *p);
void time_adamw(Timing *t, const Problem *p);
