/* The scan of the recurrent mixers, and its gates. Their formulas are in kernels/operands/scan.h. A scope has room for
 * the cached state of one scan. */
#pragma once

#include "graph/ops/batch.h"

typedef struct Gates {
    Tensor *log_decay, *beta;
} Gates;

typedef struct GateInputs {
    Tensor *raw_decay, *raw_beta, *a_log, *dt_bias;
    float lower_bound;
    float step_min, step_max; /* step_max 0: no limit */
} GateInputs;

Gates scan_gates(Scope *s, const GateInputs *inputs);

typedef struct ScanInputs {
    ScanRule rule;
    Tensor *q, *k, *v;
    Tensor *skip; /* optional */
    Gates gates;
    int64_t key_dim;
    float scale;
    bool normalise_qk;
} ScanInputs;

#define SCAN_STATISTIC "scan_sums" /* SCAN_SUMS doubles, if the batch asks for the layers' statistics */

Tensor *scan(Scope *s, const ScanInputs *inputs, const Batch *batch);

/* For adjoints: binds and adds a node made by node_like, whose operands begin with a Scan. */
void add_scan_backward(Node *node);
