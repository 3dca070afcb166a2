/* What the files of this folder share. */
#pragma once

#include "model/lora/lora.h"
#include "model/lora/modules.h"

#define PEFT_CONFIG_FILE "adapter_config.json"
#define PEFT_WEIGHTS_FILE "adapter_model.safetensors"
#define PEFT_KEY_PREFIX "base_model.model."

/* The adapters of a module. Gated experts may have one for their gates and one for their ups, or either alone; PEFT's
 * files then hold them side by side in the rank, with zeros elsewhere. */
typedef struct AdaptedModule {
    LinearModule *module;
    struct {
        const char *sections;
        int64_t rank;
        Adapter adapter; /* once it is declared */
    } parts[2];
    int part_count;
    double alpha; /* each part's scale is this over the sum of their ranks */
} AdaptedModule;

typedef LIST(AdaptedModule) AdaptedList;

struct Lora {
    const char *base_name; /* NULL if flags define the base */
    const char *directory; /* of the adapter that was loaded, or NULL; with the next two */
    Json *config;
    TensorSet tensors;
    bool own_tokenizer; /* it is not the base's */
    ModuleList modules;
    AdaptedList adapted; /* in the modules' order */
};

static inline int64_t adapted_rank(const AdaptedModule *adapted) {
    return adapted->parts[0].rank + adapted->parts[1].rank;
}

/* targets.c: the adapters that the options ask for. */
bool adapters_of_options(Arena *arena, const ModuleList *modules, const Options *options, AdaptedList *adapted,
                         Error *err);

/* peft_config.c. `name` is a module's full name in transformers. */
bool peft_config_check(const Json *config, Error *err);
bool peft_config_scale(const Json *config, const char *name, int64_t rank, double *scale, Error *err);
bool peft_config_wraps(const Json *config, const char *name);
Json *peft_config_of(Arena *arena, const Lora *lora);

/* peft_tensors.c: the adapters that the loaded directory holds; and reading values for those that were declared. */
bool adapters_of_directory(Arena *arena, const Lora *lora, AdaptedList *adapted, Error *err);
bool peft_tensors_load(Model *model, const TensorSet *tensors, const char *file, Error *err);
