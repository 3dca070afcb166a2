/* Rows of random documents through one pass of a model, and the judging of their log-probabilities. */
#pragma once

#include "check/check.h"
#include "check/choices.h"

/* A limit is the floor for the activations' type plus NOISE_FACTOR times the noise that NUDGES nudges show. */
enum { NUDGES = 4, NOISE_FACTOR = 3 };

typedef struct CheckLimits {
    double logprob, most_logprob;     /* nats: the floor, and the limit however noisy the model is */
    double gradient, median_gradient; /* relative: the floor of each tensor, and the limit of the median tensor */
    double choices;                   /* the floor of the share that may differ */
} CheckLimits;

const CheckLimits *limits_of(const Model *model);

Record random_document(Arena *arena, const Model *model, int64_t length, uint64_t key);

/* A short document, one of a single token, and one of `length`; no border but the first lies on a tile's. */
enum { DOCUMENTS = 3 };
Row *random_row(Arena *arena, const Model *model, int64_t length, uint64_t key);
double row_capacity(int64_t length);

/* Of a forward pass over that capacity. */
double row_flops(const Subject *subject, int64_t length);

const char *row_text(Arena *arena, const Row *row);

typedef struct Probe {
    Arena *arena;
    Model *model;
    Pass *pass;
    Error *err;
    Choices *choices;      /* optional: see choices_follow */
    float loss_scale;      /* of a pass for training, which adds to the gradients */
    float auxiliary_scale; /* see Batch */
} Probe;

/* For rows of up to `tokens`. */
Probe probe_new(Arena *arena, Model *model, bool training, int64_t tokens, Error *err);

/* By depth, then by token of the row. */
typedef struct Scores {
    float *logprobs; /* NULL after a failure */
    int64_t depths, tokens;
} Scores;

Scores probe_run(const Probe *probe, const Row *row);
Scores probe_run_nudged(const Probe *probe, const Row *row, uint64_t trial);

/* Runs each document alone, with the dropout and the choices that it has in the row. */
Scores probe_run_apart(const Probe *probe, const Row *row);

/* Differences of log-probabilities; one that is not finite counts as infinite. */
typedef LIST(float) Gaps;
void gaps_add(Arena *arena, Gaps *gaps, const float *a, const float *b, int64_t count);
void gaps_add_scores(Arena *arena, Gaps *gaps, Scores a, Scores b);

/* The gap that this share of them do not exceed. It sorts them. */
double gaps_quantile(Gaps gaps, double share);

/* Adds the gaps between `plain`, the row's scores, and those under each nudge. */
bool probe_noise(const Probe *probe, const Row *row, Scores plain, Gaps *noise);

/* Reports the median gap and the worst, but for a `spared` share of the tokens. */
void report_gaps(Report *report, const char *claim, const Model *model, Gaps gaps, Gaps noise, double spared);
