/* Writing a model as a torch_dist checkpoint that Megatron-LM loads with --finetune. */
#pragma once

#include "formats/pickle_write.h"
#include "model/model.h"

/* Which of Megatron's models is to load it, and so what the tensors are called. */
typedef struct MegatronTarget {
    bool gpt;         /* else the hybrid model */
    bool stacked;     /* a GPT model whose blocks are alike has them on a first axis */
    bool norm_in_mlp; /* without Transformer Engine, a GPT model names the norm before experts as that of an MLP */
    const char *mtp_module; /* the name of an MTP depth's inner module */
} MegatronTarget;

/* Reads --megatron-model and --mtp-spelling. The directory appears whole or not at all. */
bool model_export_megatron(Model *model, const Options *options, const char *directory, Error *err);

/* Refuses a model that is not made of a GPT model's blocks. */
bool check_fits_gpt(const ModelConfig *config, bool *blocks_alike, Error *err);

/* Writes the Namespace that describes the model. It logs the flags that Megatron needs, and warns of what Megatron has
 * no flag for. `dtype` is that of most weights. */
void pickle_megatron_args(Pickler *p, const ModelConfig *config, MegatronTarget target, const char *dtype);
