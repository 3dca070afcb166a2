#include "kernels/cuda/table.cuh"

static Kernels filled_table() {
    Kernels table = {};
    /* Tokens alone */

    /* Recurrent mixers */

    /* Attention */

    /* Updates */
    return table;
}

const Kernels *cuda_kernels() {
    static const Kernels table = filled_table();
    return &table;
}
