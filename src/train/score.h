/* Log-probabilities of a stream of records, packed in their order, and optionally the gradient of their mean loss. */
#pragma once

#include "data/records.h"
#include "model/pass.h"

typedef struct ScoreSummary {
    Loss losses[MAX_PREDICTIONS]; /* by depth */
    double grad_norm;
} ScoreSummary;

typedef struct ScoredRecord {
    int64_t tokens;
    const float *logprobs; /* of its tokens from the second on */
    const int32_t *routes; /* with --return-routed-experts: [tokens, route width] */
} ScoredRecord;

typedef void (*ScoreObserver)(const ScoredRecord *record, void *context);

/* With `gradient`, the model must have gradients, all zero; they become those of the main loss. A record longer than
 * --seq-length is refused only if the user gave that flag. */
bool score_records(Model *model, const Options *options, RecordReader *reader, bool gradient, ScoreObserver observer,
                   void *context, ScoreSummary *summary, Error *err);
