/* Tells AddressSanitizer which bytes of a larger block or mapping nobody owns. Does nothing in other builds. */
#pragma once

#include "base/common.h"

#ifdef BRAID_SANITISED
#include <sanitizer/asan_interface.h>
enum { GUARD_BYTES = 16 }; /* to leave between neighbours */
#else
enum { GUARD_BYTES = 0 };
#endif

static inline void guard_memory(const void *start, size_t bytes, bool forbidden) {
#ifdef BRAID_SANITISED
    (forbidden ? __asan_poison_memory_region : __asan_unpoison_memory_region)(start, bytes);
#endif
}
