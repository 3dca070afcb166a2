/* The model compiled for one purpose and one capacity, with the tensors through which the host talks to it. */
#pragma once

#include "data/row.h"
#include "model/model.h"

typedef enum PassKind {
    PASS_SCORE,         /* log-probabilities and entropies */
    PASS_CROSS_ENTROPY, /* log-probabilities, and the gradient of their weighted sum */
    PASS_GRADIENT,      /* as PASS_SCORE; then BACKWARD takes the caller's gradients of both */
    PASS_SAMPLE,        /* with caches: tokens drawn from the logits of some others */
} PassKind;

typedef enum MtpUse {
    MTP_UNUSED,
    MTP_SCORED,
    MTP_TRAINED, /* with PASS_CROSS_ENTROPY or PASS_GRADIENT */
} MtpUse;

typedef struct PassSpec {
    PassKind kind;
    BatchShape shape;
    MtpUse mtp;
    float temperature;     /* PASS_SCORE and PASS_GRADIENT: divides the logits of the next token; 0 means 1 */
    bool without_adapters; /* the model under them, as RL's reference policy */
    int chunk;             /* which of this stage's pipeline segments: see train/pipeline.h */
} PassSpec;

/* One prediction of the model: the next token, or at a depth of MTP, one further. Each has a value for every token of
 * the whole batch, on every context rank, or is NULL if the pass has no use for it. */
typedef struct Prediction {
    Tensor *ids, *labels, *d_logprob, *d_entropy; /* inputs */
    Tensor *logprob, *entropy;
} Prediction;

/* The tensors of PASS_SAMPLE. There are as many rows of logits, and draws, as the lesser of tokens and slots; but a
 * prefill has a draw for each slot. */
typedef struct Drawing {
    Tensor *last_tokens; /* [1, rows of logits]: the token of the batch that gives each */
    Tensor *draws;       /* a Draw in each row */
    Tensor *sources;     /* [1, slots], in a prefill: see CopySlots */
    Tensor *tokens, *logprobs;
} Drawing;

struct Pass {
    PassSpec spec;
    Program *program;
    const Batch *batch;
    Prediction predictions[MAX_PREDICTIONS]; /* by depth */
    int prediction_count;                    /* 1, with only the ids, in a segment before the last */
    Border border;
    Flops flops; /* of the whole model, however it is laid out */
    Drawing drawing;

    /* Host memory in which a batch is put together. */
    Row *row;
    void *borders;
    int32_t *is_real, *slots;
    float *weights;
};

/* Compiles a pass, or returns the one compiled before. It needs no device memory until it is fed. */
Pass *model_pass(Model *model, const PassSpec *spec);

/* Builds the pass as one process would, only to count. */
Flops model_flops(const Model *model, const PassSpec *spec);

/* The capacity to compile for `tokens`: a little more, so that few passes serve all sizes. */
int64_t pass_capacity(int64_t tokens);

/* A pass, not for training and without caches, that has room for any documents of `tokens` in all. */
Pass *model_pass_for_tokens(Model *model, PassKind kind, MtpUse mtp, int64_t tokens);

/* What, beside the rows, a run of a pass depends on. */
typedef struct Feed {
    const Row *const *rows; /* laid end to end; what is left of the capacity becomes padding */
    int count;
    /* PASS_CROSS_ENTROPY: the loss is the sum over depths of this times the sum of -logprob over learnt tokens. */
    float loss_scales[MAX_PREDICTIONS];
    float auxiliary_scale;       /* see Batch */
    int64_t first_token;         /* keys dropout: the tokens of the run before these */
    const int32_t *past, *slots; /* with caches: for each segment, see Document. The rows must fill the capacity. */
} Feed;

/* Loads the pass and queues the upload of a batch. program_run then runs it. */
bool pass_feed(Model *model, Pass *pass, const Feed *feed, Error *err);

/* Waits for a run, and fills [tokens, route width] with the experts that its first `tokens` took. The
 * layers of other segments are left as they are. */
bool pass_read_routes(const Model *model, const Pass *pass, int32_t *routes, int64_t tokens, Error *err);

/* Queues the download of the first `tokens` log-probabilities of each depth, `stride` apart. */
void pass_download_logprobs(const Pass *pass, float *logprobs, int64_t tokens, int64_t stride);
