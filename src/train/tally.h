/* Sums over one array of every trained parameter, for --log-params-norm and --log-num-zeros-in-grad. */
#pragma once

#include "graph/params.h"

typedef struct ArrayTally {
    double squares, zeros;
} ArrayTally;

/* All ranks call it, and all get the whole model's. It passes the array through the host's memory. */
bool tally_array(ParamStore *params, ParamArray array, ArrayTally *tally, Error *err);

/* Adds the elements of one parameter that this rank answers for. */
bool tally_own_part(ParamStore *params, const Param *param, ParamArray array, ArrayTally *tally, Error *err);
