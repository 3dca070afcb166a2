/* Self-checks of a model on its device. Each stage chooses the largest part of the model that it can afford, and
 * reports errors beside their limits. */
#pragma once

#include "check/subject.h"

typedef struct Finding {
    const char *claim;   /* "packed equals separate" */
    const char *measure; /* what `error` is of */
    double error, limit;
    const char *where; /* optional: the tensor or token that came nearest to its limit */
} Finding;

static inline bool finding_passes(const Finding *finding) {
    return finding->error <= finding->limit;
}

typedef struct Report {
    Arena *arena;
    const char *model, *weights, *tokens; /* what the stage chose */
    LIST(Finding) findings;
} Report;

void report_add(Report *report, Finding finding);

/* What a stage takes, but for the report, is freed with `arena`. It returns false only if it could not measure. */
typedef bool (*Stage)(Arena *arena, Subjects *subjects, Report *report, Error *err);

bool check_scores(Arena *arena, Subjects *subjects, Report *report, Error *err);    /* packing, causality, sampling */
bool check_gradients(Arena *arena, Subjects *subjects, Report *report, Error *err); /* the reference, and packing */
bool check_training(Arena *arena, Subjects *subjects, Report *report, Error *err);  /* a repeat and a resume */
bool check_export(Arena *arena, Subjects *subjects, Report *report, Error *err);

/* A new directory under $TMPDIR, which is removed with `arena`. */
const char *check_folder(Arena *arena, Error *err);
