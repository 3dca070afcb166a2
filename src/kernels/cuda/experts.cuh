/* What the experts' two passes share. Scratch matrices have a row for each place. */
#pragma once

#include "kernels/cuda/grouped_epilogues.cuh"
#include "kernels/operands/experts.h"

/* The sorted pairs, as the grouped products read them. */
struct Places {
    Groups groups;
    int32_t *token_at;
    float *weight_at;
};

Places find_places(Launch *launch, const Experts &op);

inline Gathered first_expert(const Experts &op, const Matrix &weights) {
    return {matrix_rows(weights, 0, weights.rows / op.experts), nullptr};
}

/* With aligned rows. */
Matrix place_rows(Launch *launch, const Experts &op, int64_t columns, DType dtype);

/* `weighted` takes scratch if it is `wanted`, and is otherwise absent but has its shape. So has `hidden`. */
Middle middle_of(Launch *launch, const Experts &op, const Places &places, bool wanted);

/* y[t] = base[t] + the terms of the token's pairs, in their order. `base` is optional. */
void sum_terms(Launch *launch, const Experts &op, Matrix terms, Matrix base, Matrix y);
