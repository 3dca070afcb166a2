/* The table of layer kinds. */
#include "layers/layer.h"

extern const LayerKind attention_layer, gated_delta_net_layer, kda_layer, mamba_layer, mla_layer, mlp_layer, moe_layer;
extern const LayerKind window_layer, sparse_layer, heavy_layer;

const LayerKind *const layer_kinds[] = {
    &mamba_layer,  &gated_delta_net_layer, &kda_layer, &attention_layer, &mla_layer, &window_layer,
    &sparse_layer, &heavy_layer,           &mlp_layer, &moe_layer,       NULL,
};

const LayerKind *layer_kind(char symbol) {
    const LayerKind *const *kind = layer_kinds;
    while (*kind && (*kind)->symbol != symbol) kind++;
    return *kind;
}
