/* The parameters' one block of the device's memory: array after array, and in each, bucket after bucket. */
#include "base/log.h"
#include "graph/buckets.h"

static size_t element_bytes(const Param *param, ParamArray array) {
    return dtype_size(array == ARRAY_WORKING ? param->dtype : DTYPE_F32);
}

void *param_element(const Param *param, ParamArray array, int64_t index) {
    if (!param->arrays[array]) return NULL;
    return (char *)param->arrays[array] +
           (size_t)(index - param_held(param, array).first) * element_bytes(param, array);
}

bool param_has_array(const Param *param, ParamArray array, ParamNeeds needs) {
    const bool updated = needs == NEED_OPTIMISER && !param->frozen;
    if (array == ARRAY_WORKING) return true;
    if (array == ARRAY_MASTER) return updated && param->precision != DTYPE_F32;
    if (array == ARRAY_SECOND_MOMENT) return updated && !param->by_muon;
    return array == ARRAY_GRADIENT ? needs >= NEED_GRADIENTS && !param->frozen : updated;
}

static size_t array_bytes(const Bucket *bucket, ParamArray array, ParamNeeds needs) {
    const Param *param = bucket->params.items[0];
    if (!param_has_array(param, array, needs)) return 0;
    return (size_t)round_up(bucket_held(bucket, array).count * (int64_t)element_bytes(param, array), DEVICE_ALIGNMENT);
}

size_t params_bytes(ParamStore *store, ParamNeeds needs) {
    buckets_arrange(store);
    size_t bytes = 0;
    for (ParamArray array = 0; array < PARAM_ARRAYS; array++) {
        for (int64_t i = 0; i < store->buckets.count; i++) bytes += array_bytes(store->buckets.items[i], array, needs);
    }
    return bytes;
}

static void point_params(Bucket *bucket, ParamArray array) {
    for (int64_t i = 0; i < bucket->params.count; i++) {
        Param *param = bucket->params.items[i];
        const Extent held = param_held(param, array);
        if (held.count == 0) continue;
        const int64_t before = param->offset + held.first - bucket_held(bucket, array).first;
        if (bucket->arrays[array]) {
            param->arrays[array] = (char *)bucket->arrays[array] + (size_t)before * element_bytes(param, array);
        } else if (array == ARRAY_MASTER && param->precision == DTYPE_F32) {
            param->arrays[array] = param_element(param, ARRAY_WORKING, held.first);
        }
        /* So that a resumed run's first step takes the same kernels as any other. */
        if (array == ARRAY_GRADIENT) param->gradient_stale = param->arrays[array] && param_goes_stale(param);
    }
}

bool params_allocate(ParamStore *store, ParamNeeds needs, Error *err) {
    REQUIRE(!store->memory);
    const size_t total = params_bytes(store, needs);
    store->needs = needs;
    store->memory = total <= store->device->memory_bytes ? store->device->allocate(store->device, total) : NULL;
    if (!store->memory) {
        return user_error(err, "the parameters need %s, but %s has %s free.", human_bytes((double)total).text,
                          store->device->description, human_bytes((double)store->device->memory_bytes).text);
    }
    char *next = store->memory;
    for (ParamArray array = 0; array < PARAM_ARRAYS; array++) {
        for (int64_t i = 0; i < store->buckets.count; i++) {
            Bucket *bucket = store->buckets.items[i];
            const size_t bytes = array_bytes(bucket, array, needs);
            if (bytes > 0) bucket->arrays[array] = next;
            point_params(bucket, array);
            next += bytes;
        }
    }
    return true;
}
