/* A run of reinforcement learning: its settings (settings.c), its start (setup.c) and its loop (trainer.c). */
#pragma once

#include "rl/advantages.h"
#include "rl/passes.h"
#include "rl/rollout.h"
#include "train/run.h"

typedef struct Trainer {
    Run *run; /* its rows are prompts, and those of its schedule are responses */
    Judge *judge;
    Source source;
    LIST(Source) evaluations;
    int64_t rollouts, groups;    /* in the run, and in a rollout */
    int64_t round_size;          /* above 0: groups are filtered, and sampled so many at a time */
    int64_t steps, step_samples; /* of a rollout, and of a step */
    bool records_routes;         /* in the pass before the updates */
    PolicyLoss loss;
    AdvantageRule advantages;
    SamplePasses passes;
    MetricsFile *examples; /* optional: see examples.h */
    Model *reference;      /* NULL: there is no KL. It is the run's own model if that only has to drop its adapters. */
} Trainer;

/* Checks the flags and files, plans the memory, and loads the model or the checkpoint to resume. All of it lives as
 * long as `arena`. It writes resolved values into `options`. */
Trainer *trainer_open(Arena *arena, Options *options, Error *err);

/* Trains to the end, and then exports the model; or to --exit-interval. The observer ends a run after its rollout. */
bool trainer_run(Trainer *trainer, StepObserver observer, void *context, Error *err);

/* For trainer_open: all settings but those that depend on the device's memory. The model is open and not yet placed. */
bool trainer_resolve(Arena *arena, Trainer *trainer, Options *options, Error *err);
