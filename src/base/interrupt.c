#include "base/interrupt.h"

static _Thread_local bool (*poll_client)(void *context);
static _Thread_local void *poll_context;

void interrupt_set_poll(bool (*asked)(void *context), void *context) {
    poll_client = asked;
    poll_context = context;
}

bool interrupted(Error *err) {
    if (!poll_client || !poll_client(poll_context)) return false;
    error_set(err, ERROR_SYSTEM, "the call was interrupted.");
    return true;
}
