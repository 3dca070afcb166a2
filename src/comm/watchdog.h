/* A thread that ends the job if this rank waits too long for the others. */
#pragma once

#include "base/common.h"

/* Starts the thread, the first time. */
void watchdog_set_limit(double seconds);

/* Around a wait for other ranks, or for a GPU that may be waiting for them. They nest. */
void watch_begin(void);
void watch_end(void);

/* An exchange has joined a GPU's queue, where any later call may block on it; and the queue has been seen empty. */
void watch_queued(void);
void watch_drained(void);
