/* Muon (Jordan et al., 2024): a matrix moves along its momentum, made nearly orthogonal by Newton-Schulz steps. */
#pragma once

#include "graph/params.h"
#include "options/options.h"

/* One step is X <- a X + (b A + c A^2) X, with A = X X^T. */
typedef struct Polynomial {
    float a, b, c;
} Polynomial;

typedef struct MuonConfig {
    double momentum;
    bool nesterov, split_qkv;
    bool blockwise;                /* a tensor rank takes its share for a matrix */
    const Polynomial *polynomials; /* taken in turn, and then again */
    int64_t polynomial_count, steps;
    DType dtype; /* of the iteration */
    enum { SCALE_SPECTRAL, SCALE_UNIT_RMS, SCALE_BY_SHAPE } scale_mode;
    double extra_scale;
} MuonConfig;

MuonConfig muon_configure(const Options *options, const Device *device);

/* The scratch that the update of any of the store's parameters takes. It needs no device memory to tell. */
size_t muon_scratch_bytes(const MuonConfig *config, const ParamStore *params);

/* Queues the update of the matrices that this rank holds of a parameter. `scratch` is free again when that is done. */
void muon_queue(const MuonConfig *config, Device *device, const Param *param, const Update *update, char *scratch);
