/* braid's C API. Link with libbraid.
 *
 * Models and runs are described by the command line's own flags, as arrays of words; docs/flags.md lists them.
 * A function that can fail returns false or NULL and fills `error`. A model is used by one thread at a time. */
#ifndef BRAID_H
#define BRAID_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct braid_error {
    int status; /* 2: the caller's flags, files or arguments are wrong. 1: anything else. */
    char message[2048];
} braid_error;

/* "MAJOR.MINOR.PATCH" */
const char *braid_version(void);

/* Where notes and warnings go, a line at a time. By default, and with NULL, nowhere. */
void braid_set_log(void (*log)(bool is_warning, const char *line, void *context), void *context);

/* Does what `braid train` does with these flags. `observer`, unless NULL, is given each step's line of metrics.jsonl;
 * if it returns false, the run saves a checkpoint and stops. */
bool braid_train(const char *const *flags, int count, bool (*observer)(const char *metrics, void *context),
                 void *context, braid_error *error);

typedef struct braid_model braid_model;

/* Loads or makes the model that the flags describe. They may be those of `train` and of `generate`. With `trainable` it
 * gets gradients and an optimiser. */
braid_model *braid_open(const char *const *flags, int count, bool trainable, braid_error *error);

/* Takes NULL. */
void braid_close(braid_model *model);

int64_t braid_vocabulary_size(const braid_model *model);

/* Results that the model owns, valid until its next call that returns one. */
typedef struct braid_tokens {
    const int32_t *ids;
    const float *logprobs; /* from braid_generate only: the model's own, at temperature 1 */
    int64_t count;
} braid_tokens;

/* `text` is UTF-8. The tokens that the tokenizer puts around a text, such as a BOS, are added. */
bool braid_encode(braid_model *model, const char *text, size_t size, braid_tokens *tokens, braid_error *error);

/* Valid UTF-8 with a NUL after it, which the model owns likewise. `size` may be NULL. */
const char *braid_decode(braid_model *model, const int32_t *ids, int64_t count, size_t *size, braid_error *error);

/* Continues a prompt as the model's flags say: --max-new-tokens, --temperature, --top-k, --top-p, --ignore-eos. */
bool braid_generate(braid_model *model, const int32_t *prompt, int64_t count, uint64_t seed, braid_tokens *tokens,
                    braid_error *error);

/* Documents packed end to end. No state or attention crosses a border. */
typedef struct braid_batch {
    const int32_t *input_ids; /* [tokens] */
    int64_t tokens;
    int32_t documents;
    const int32_t *cu_seqlens; /* [documents + 1]: from 0, the running sum of the lengths. What is left is padding. */

    /* Optional, [documents + 1]: where each document starts, if padding lies between them. It must end at `tokens`. */
    const int32_t *cu_seqlens_padded;
} braid_batch;

/* Fills two arrays of [tokens], either of which may be NULL: at place t, the log-probability of token t + 1 and the
 * entropy of that prediction. Both are 0 at a document's last token and in padding. */
bool braid_score(braid_model *model, const braid_batch *batch, float *logprobs, float *entropies, braid_error *error);

/* As braid_score, for a trainable model, keeping what braid_backward needs. Dropout, auxiliary losses and multi-token
 * prediction are left out. */
bool braid_forward(braid_model *model, const braid_batch *batch, float *logprobs, float *entropies, braid_error *error);

/* Follows braid_forward directly. Takes the gradients of the caller's loss with respect to its two results, either of
 * which may be NULL, and adds to the weights' gradients. For mean cross-entropy over n tokens, d_logprobs is -1/n. */
bool braid_backward(braid_model *model, const float *d_logprobs, const float *d_entropies, braid_error *error);

/* Clips the gradients, updates the weights and clears the gradients. `*grad_norm`, unless NULL, is the norm before
 * clipping; if that is not finite the weights are left alone. */
bool braid_step(braid_model *model, double learning_rate, double *grad_norm, braid_error *error);

/* Writes a Hugging Face directory, which must be new or empty. */
bool braid_export(braid_model *model, const char *directory, braid_error *error);

#ifdef __cplusplus
}
#endif

#endif
