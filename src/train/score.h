/* Log-probabilities of a stream of records, packed in their order, and optionally the gradient of their mean loss. */
#pragma once

#include "data/records.h"
#include "model/pass.h"

typedef struct ScoreSummary {
    Loss losses[MAX_PREDICTIONS]; /* by depth */
    double grad_norm;
} ScoreSummary;

/* Is given the log-probabilities of a record's tokens from the second on. */
typedef void (*ScoreObserver)(const float *logprobs, int64_t count, void *context);

/* With `gradient`, the model must have gradients, all zero; they become those of the main loss. A record longer
 * than
 * --seq-length is refused only if the user gave that flag. */
bool score_records(Model *model, const Options *options, RecordReader *reader, bool gradient, ScoreObserver observer,
                   void *context, ScoreSummary *summary, Error *err);
