/* What libFuzzer calls. scripts/fuzz names the target and a scratch folder in the environment. */
#include <stdlib.h>

#include "fuzz/targets.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *name = getenv("BRAID_FUZZ_TARGET"), *scratch = getenv("BRAID_FUZZ_SCRATCH");
    REQUIRE(name && scratch && target_named(name));
    Arena *arena = arena_new();
    Error err;
    target_run(target_named(name), (Bytes){(const char *)data, size}, path_join(arena, scratch, "braid-trial"), &err);
    arena_free(arena);
    return 0;
}
