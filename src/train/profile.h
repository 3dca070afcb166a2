/* --profile: one step's time by operation, beside the least that its products or its bytes would take. */
#pragma once

#include "train/step.h"

/* Between these two, the stepper's training pass runs node by node. The second logs the table. */
void profile_start(const Stepper *stepper);
void profile_finish(const Stepper *stepper, const Totals *totals, double step_seconds);

/* Each operand moves once, and an updated one twice. A table is left out, since a look-up touches few of its rows. */
double node_bytes_moved(const Node *node);
