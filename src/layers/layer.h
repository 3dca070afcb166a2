/* A kind of layer: one letter of the pattern. Every layer is x += f(norm(x)); the stack does the norm and the sum, and
 * a kind is its f. It has no backward pass, no device and no allocation. It declares whole parameters and is given this
 * rank's shares of them; under tensor parallelism its result is partial (graph/ops/collective.h). */
#pragma once

#include "graph/ops/batch.h"
#include "graph/ops/collective.h"
#include "graph/ops/norm.h"
#include "layers/limits.h"
#include "layers/settings.h"

typedef struct NormConfig {
    bool subtract_mean, zero_centred;
    float eps;
    ParamRole role;
} NormConfig;

/* What all the layers of a model have in common. */
typedef struct SharedConfig {
    int64_t hidden, vocabulary;
    NormConfig norm;
    bool qkv_bias, attention_output_bias, mlp_bias;
} SharedConfig;

/* Who a layer is. Things that belong to a layer are found by this, never by the order of calls. */
typedef struct LayerPlace {
    const char *name; /* of its scope: "decoder.layers.3" */
    int index;        /* among the symbols of the decoder, or of its MTP block */
    int count;        /* of the decoder's symbols */
    int rank_in_kind; /* among the decoder's layers of its own kind; -1 in an MTP block */
    int mtp_depth;    /* from 1; 0 in the decoder */
    int runs;         /* in one pass: 1, or for a repeated MTP block, the number of depths */
    int runs_of_kind; /* the same, summed over the model's layers of its kind */
    int mtp_depths;   /* that the model uses */
} LayerPlace;

/* What a layer is shown at the end of a training step. */
typedef struct Review {
    Arena *arena; /* lasts for this review */
    LayerPlace place;
    const Options *options;
    ParamStore *params;
    const BufferStore *buffers;
    bool updated; /* false: fp16 overflowed, and the step was skipped */
    int64_t real_tokens;
    Json *metrics;       /* the step's line */
    Json *layer_metrics; /* this layer's own entry in it; NULL without --log-layer-statistics */
} Review;

/* The layer's statistic or parameter, by its name under the layer's scope; NULL if there is none. */
const void *review_statistic(const Review *review, const char *name);
Param *review_param(const Review *review, const char *name);

/* Reports the statistics of the scan in the layer's child `scope`. */
void review_scan(const Review *review, const char *scope);

typedef struct LayerKind {
    char symbol;
    const char *title;
    const char *norm_prefix; /* its norm's parameters are this, then "weight" and "bias" */

    /* Reads and checks one layer's options. The result lives in the settings' arena. */
    const void *(*configure)(Settings *settings, const SharedConfig *shared, LayerPlace place);

    /* x: [tokens, hidden] -> [tokens, hidden] */
    Tensor *(*forward)(Scope *s, const void *config, Tensor *x, const Batch *batch);

    /* Optional: turns the step's statistics into metrics, and into any change of weights outside the optimiser. */
    bool (*review)(const void *config, const Review *review, Error *err);

    /* Optional: Megatron's count for the layer, where that is not the sum of its operations'. */
    Flops (*flops)(const void *config);

    /* Optional: says what the ranks must divide. Without it, tensor and context ranks are refused. */
    void (*check_layout)(const void *config, Limits *limits);

    bool hides_logits; /* it attends, but its largest logits are neither reported nor clipped */
} LayerKind;

/* Every kind; ends with NULL. */
extern const LayerKind *const layer_kinds[];

/* NULL if no kind has this symbol. */
const LayerKind *layer_kind(char symbol);

/* Declares a norm's parameters: `prefix` then "weight", and for LayerNorm "bias". */
NormWeights norm_weights(Scope *s, const char *prefix, int64_t size, NormConfig config);

/* Declares `name`.weight from a ParamSpec's fields, and with `biased` `name`.bias, and applies them to x. */
#define project(s, name, x, biased, ...) project_by(s, name, x, biased, &(ParamSpec){__VA_ARGS__})
Tensor *project_by(Scope *s, const char *name, Tensor *x, bool biased, const ParamSpec *weight);

/* Declares conv1d.weight, with x's sections, and with `biased` conv1d.bias, and applies the short convolution to x. */
Tensor *convolve(Scope *s, Tensor *x, int64_t taps, bool biased, const Batch *batch);
