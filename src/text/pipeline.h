/* A tokenizer as a chain of stages. Each passes pieces of text to the next, and the last one's go to BPE. */
#pragma once

#include "text/bpe.h"
#include "text/cut.h"
#include "text/internal.h"
#include "text/rewrite.h"
#include "text/unigram.h"

enum { MAX_STAGES = 32 };

typedef struct Stage {
    bool cuts; /* else it rewrites */
    Cutter cutter;
    Rewrite rewrite;
} Stage;

typedef struct WorkspacePool WorkspacePool;

struct Pipeline {
    Stage stages[MAX_STAGES];
    int stage_count;
    Bpe bpe;
    const Unigram *unigram;  /* optional: it takes the place of the merges */
    LIST(AddedToken) added;  /* as the file spells them */
    TokenList before, after; /* the special tokens around a text */
    uint64_t fingerprint;
    WorkspacePool *workspaces;
};

/* Nothing in the result points into `file`. */
Pipeline *pipeline_read(Arena *arena, const TokenizerFile *file, Error *err);

/* The id of an added token or one of the vocabulary; -1 if there is none. */
int32_t pipeline_id(const Pipeline *pipeline, Bytes spelling);

/* Ends the stages with a cut before space marks, if that changes no id. */
bool pipeline_cut_into_words(Arena *arena, Pipeline *pipeline, Error *err);

WorkspacePool *workspace_pool_new(Arena *arena);

/* As tokenizer_encode. */
bool pipeline_encode(const Pipeline *pipeline, Arena *arena, Bytes text, bool add_special, TokenList *ids, Error *err);
