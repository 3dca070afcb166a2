/* Lets the library's client end a long call early, as on Ctrl-C. */
#pragma once

#include "base/error.h"

/* `asked` is polled between the steps of long work, on the calling thread. NULL: nothing interrupts. */
void interrupt_set_poll(bool (*asked)(void *context), void *context);

/* Whether the work should end now. If so, `err` says that it was interrupted. */
bool interrupted(Error *err);
