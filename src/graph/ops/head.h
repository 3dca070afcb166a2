/* The output layer with its softmax. It walks the tokens in blocks, so logits never exist for all of them at once. */
#pragma once

#include "graph/graph.h"

/* Each is fp32 [1, tokens]. */
typedef struct TokenScores {
    Tensor *logprob; /* of the label */
    Tensor *entropy;
} TokenScores;

/* The general form, with logits that are fp32 and multiplied by `scale`. Its adjoint takes any gradients of both
 * results, and computes the logits again. */
TokenScores token_scores(Scope *s, Tensor *x, Tensor *weight, Tensor *labels, float scale);

/* The fast case, for a loss that is linear in the log-probabilities, as cross-entropy is. Their gradient `d_logprob` is
 * known beforehand, so each block of logits is used for both passes while it exists. This starts the backward pass.
 * Returns the log-probabilities. */
Tensor *cross_entropy(Scope *s, Tensor *x, Tensor *weight, Tensor *labels, Tensor *d_logprob);
