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

/* Long calls on this thread poll `asked` between their steps, and fail once it returns true. With NULL they do not. */
void braid_set_interrupt(bool (*asked)(void *context), void *context);

/* Does what `braid train` does with these flags. `observer`, unless NULL, is given each step's line of metrics.jsonl;
 * if it returns false, the run saves a checkpoint and stops. */
bool braid_train(const char *const *flags, int count, bool (*observer)(const char *metrics, void *context),
                 void *context, braid_error *error);

/* Under mpirun, braid_train and braid_open join the other processes, and this says which one the caller is. Tensor and
 * context ranks make the same calls with the same whole batches, and all get the whole results. Data ranks
 * have tokens of their own, and braid_step sums their gradients. */
typedef struct braid_place {
    int32_t rank, ranks;
} braid_place;

braid_place braid_rank(void);

typedef struct braid_model braid_model;

/* Loads or makes the model that the flags describe. They may be those of `train`, `generate` and `rl`. With
 * `trainable` it gets gradients and an optimiser. */
braid_model *braid_open(const char *const *flags, int count, bool trainable, braid_error *error);

/* Takes NULL. */
void braid_close(braid_model *model);

int64_t braid_vocabulary_size(const braid_model *model);

/* The shape of one token's routes: the decoder's mixtures of experts, and the experts that it takes in each. */
typedef struct braid_route_shape {
    int32_t layers, top_k;
} braid_route_shape;

braid_route_shape braid_routes(const braid_model *model);

/* Results that the model owns, valid until its next call that returns one. */
typedef struct braid_tokens {
    const int32_t *ids;
    const float *logprobs; /* from braid_generate only: the model's own, at temperature 1 */
    int64_t count;
} braid_tokens;

/* `text` is UTF-8. The tokens that the tokenizer puts around a text, such as a BOS, are added. */
bool braid_encode(braid_model *model, const char *text, size_t size, braid_tokens *tokens, braid_error *error);

/* The same without those, for a text that goes on from other tokens. */
bool braid_encode_bare(braid_model *model, const char *text, size_t size, braid_tokens *tokens, braid_error *error);

/* Applies the chat template to `record`, a line of chat data: {"messages": [...]}, and perhaps "tools" and
 * "chat_template_kwargs". With a NULL `loss_mask` the tokens end with the generation prompt. Otherwise they are the
 * whole conversation, and `*loss_mask` gets a byte for each, which the model owns: 1 if the assistant wrote it. */
bool braid_encode_chat(braid_model *model, const char *record, braid_tokens *tokens, const uint8_t **loss_mask,
                       braid_error *error);

/* Valid UTF-8 with a NUL after it, which the model owns likewise. `size` may be NULL. */
const char *braid_decode(braid_model *model, const int32_t *ids, int64_t count, size_t *size, braid_error *error);

/* Continues a prompt as the model's flags say: --max-new-tokens, --temperature, --top-k, --top-p, --ignore-eos. */
bool braid_generate(braid_model *model, const int32_t *prompt, int64_t count, uint64_t seed, braid_tokens *tokens,
                    braid_error *error);

/* Flags for one call, over those that the model was opened with. Where one is taken, NULL means none. */
typedef struct braid_flags {
    const char *const *words;
    int count;
} braid_flags;

typedef struct braid_completion {
    braid_tokens tokens; /* those added, with the one that finished it */
    const char *finish;  /* "end", "stop" or "length" */
    const char *text;    /* UTF-8 without what finished it, or a NUL after it; NULL without a tokenizer */
    size_t text_size;
    const int32_t *routed_experts; /* with --return-routed-experts: [prompt and added tokens - 1, layers, top_k] */
} braid_completion;

/* Continues each prompt `samples` times, in one batch. Returns [count * samples], prompt by prompt, which the model
 * owns. The flags may be those of `generate` that steer sampling. With --rollout-temperature in place of --temperature,
 * the log-probabilities are at that temperature too. Without --seed among them, each call draws anew. */
const braid_completion *braid_sample(braid_model *model, const braid_tokens *prompts, int64_t count, int64_t samples,
                                     const braid_flags *flags, braid_error *error);

/* A document, and what a loss needs to know of it. Entry t of an array is about token t. Nothing predicts the first
 * token, so its entries are not read, and its results are 0. All pointers but `ids` may be NULL. */
typedef struct braid_document {
    const int32_t *ids;
    int64_t count;
    const uint8_t *loss_mask; /* whether a token is learnt; NULL: all are */

    /* [count - 1, layers, top_k], to replay. A choice of only -1 is left to the router. */
    const int32_t *routed_experts;

    const float *advantages;
    const float *old_logprobs; /* before the first update on these documents; NULL: those of the model as it is */
    const float *sampler_logprobs, *reference_logprobs;
    const float *d_logprobs, *d_entropies; /* the gradient of the caller's own loss */

    float *logprobs, *entropies; /* results */
    int32_t *chosen_experts;     /* a result of braid_score_documents, shaped as `routed_experts` */
} braid_document;

/* Fills the documents' results, packing them into micro-batches. `without_adapters` scores with the model under its
 * adapters. The flags may be --rollout-temperature and --max-tokens-per-gpu. */
bool braid_score_documents(braid_model *model, const braid_document *documents, int64_t count, bool without_adapters,
                           const braid_flags *flags, braid_error *error);

/* Scores the documents likewise, and adds `weight` times the gradient of a loss over their learnt tokens:
 *     "cross_entropy"   the mean of -logprob
 *     "grpo", "gspo"    the policy loss of `braid rl`, whose flags it takes; it needs `advantages`
 *     NULL              the caller's own, from `d_logprobs` and `d_entropies`
 * Returns the metrics as a JSON object, which the model owns. Dropout, auxiliary losses and multi-token prediction are
 * left out. A call that is interrupted clears all gradients, since it has added a part of its own. */
const char *braid_forward_backward(braid_model *model, const braid_document *documents, int64_t count, const char *loss,
                                   double weight, const braid_flags *flags, braid_error *error);

/* Documents packed end to end. No state or attention crosses a border. */
typedef struct braid_batch {
    const int32_t *input_ids; /* [tokens] */
    int64_t tokens;
    int32_t documents;
    const int32_t *cu_seqlens; /* [documents + 1]: from 0, the running sum of the lengths. What is left is padding. */

    /* Optional, [documents + 1]: where each document starts, if padding lies between them. It must end at `tokens`.
     * Context ranks need it whenever there are several documents and any padding. */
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

/* Writes a Hugging Face directory, which must be new or empty. Adapters are merged into it. */
bool braid_export(braid_model *model, const char *directory, braid_error *error);

/* Writes the adapters alone, as PEFT does. */
bool braid_export_adapter(braid_model *model, const char *directory, braid_error *error);

#ifdef __cplusplus
}
#endif

#endif
