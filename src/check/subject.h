/* What a check runs on: the user's model, or where that would take too long, a slice of it. */
#pragma once

#include "model/pass.h"

typedef struct Subject {
    Options *options; /* as for `train`, but nothing of data, schedule, files or layout */
    const char *title;
    Json *description;        /* of a slice; NULL for the whole model */
    const int *source_layers; /* of a slice: the model's number for each layer of its decoder */
    bool narrowed;            /* so the model's weights do not fit it */
    bool reaches_far;         /* short documents do not fill its windows */
    double parameters, hidden, layers;
    Flops flops;
} Subject;

/* The whole model, and then ever smaller slices. */
typedef struct Subjects {
    Arena *arena;
    Model *model; /* placed for measuring only */
    int64_t seq_length;
    LIST(Subject) list;
    int next_cut;

    const char *device_kind, *device_description;
    DType precision;
    double flops_per_second, fp32_flops_per_second, reference_flops_per_second; /* cautious guesses */
    double device_bytes, host_bytes;
} Subjects;

/* Reads the model that these flags of `train` would start or go on from, but not its weights. */
Subjects *subjects_open(Arena *arena, const Options *flags, Error *err);

typedef struct Cost {
    double seconds, device_bytes, host_bytes;
} Cost;

/* Of a stage, if its longest document has `length` tokens. Each stage guesses the seconds and the bytes that loading,
 * comparing and saving take for a parameter. */
typedef Cost (*CostOf)(const Subjects *subjects, const Subject *subject, int64_t length);

typedef struct Choice {
    Subject subject;
    int64_t length;
} Choice;

/* The largest subject that fits in memory and in `seconds`, or else the smallest; then the longest length that does. */
Choice subjects_choose(Subjects *subjects, CostOf cost, double seconds);

/* A copy of its options, for that device and precision. */
Options *subject_options(Arena *arena, const Subject *subject, const char *device_kind, DType precision);

/* Set an option, as a flag would, to a value that is known to be valid. */
void set_flag(Options *options, const char *name, const char *value);
void set_count(Options *options, const char *name, int64_t value);

/* Allocated, but without weights. */
Model *subject_place(Arena *arena, const Options *options, ParamNeeds needs, Error *err);
