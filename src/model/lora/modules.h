/* A model's linear maps, as PEFT and Megatron name them. */
#pragma once

#include "model/model.h"

/* A weight, or those sections of a fused one that transformers keeps as one. */
typedef struct LinearModule {
    const char *prefix;    /* of the decoder's tensors, if this is one of them; else empty */
    const char *name;      /* after that: "layers.0.self_attn.q_proj" */
    const char *parameter; /* NULL for a torch.nn.Linear; else the module's parameter, which PEFT wraps */
    const char *stored;    /* its weight's name in the model's files */
    Param *weight;
    const char *sections, *interleave; /* see map_rows */
    bool swapped_halves;               /* see NameRule */
    bool usual;                        /* all-linear takes it */
    bool refused_by_peft;
} LinearModule;

typedef struct ModuleList {
    const Family *family; /* NULL if the model fits none; the names then have Megatron's paths and PEFT's last words */
    LIST(LinearModule) list;
} ModuleList;

#define HEAD_MODULE "lm_head"

/* The head comes last. If it is tied, its weight is the embedding. */
ModuleList linear_modules(Arena *arena, const Model *model);

/* A tensor's name as transformers has it in memory, without the decoder's prefix. */
const char *module_path(Arena *arena, const Family *family, const char *name, const char **prefix);

/* Its name, and after that its parameter's if it has one. */
const char *module_full_name(Arena *arena, const LinearModule *module);

/* The parts of a module that a name can stand for. Only gated experts have halves. */
typedef enum ModulePart { PART_GATE = 1, PART_UP = 2, PART_WHOLE = PART_GATE | PART_UP } ModulePart;

/* The parts that `pattern` names, or 0. It is the end of a name from a dot on, or a whole name with wildcards. */
unsigned module_parts_named(Arena *arena, const LinearModule *module, const char *pattern);

/* PEFT's rule: `pattern` is `name`, or its end from a dot on. */
bool name_ends_with(const char *name, const char *pattern);

bool module_is_gated_stack(const LinearModule *module);
