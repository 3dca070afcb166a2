#include "model/lockstep.h"

#include "comm/exchange.h"

void lockstep_agree(const Model *model, bool training, int64_t *sizes, int count) {
    REQUIRE(count <= LOCKSTEP_SIZES);
    const RankLayout *layout = &model->mesh->layout;
    const bool share_experts = layout->expert > 1 || layout->expert_tensor != layout->tensor;
    if (!training && !share_experts && layout->sharding < SHARDS_GRADIENTS) return;
    double values[LOCKSTEP_SIZES];
    for (int i = 0; i < count; i++) values[i] = (double)sizes[i];
    host_max(mesh_group(model->mesh, AXES_STAGE), values, count);
    for (int i = 0; i < count; i++) sizes[i] = (int64_t)values[i];
}
