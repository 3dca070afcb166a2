/* Models on the Hugging Face hub, through the cache that huggingface_hub uses. */
#pragma once

#include "base/file.h"

typedef enum HubFiles {
    HUB_SMALL_FILES, /* configuration and tokenizer */
    HUB_WITH_WEIGHTS,
} HubFiles;

/* Returns `name` itself if such a path exists. Otherwise `name` must be a hub name, "owner/model[@revision]": the
 * missing files are downloaded and the snapshot's directory is returned. */
const char *hub_resolve(Arena *arena, const char *name, HubFiles files, Error *err);
