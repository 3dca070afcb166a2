/* Which elements of a parameter a rank has. Tensor and expert ranks cut the whole into shares; a share is a parameter
 * in small, and its elements keep their order. A rank may hold only an extent of its share's arrays (buckets.h). */
#pragma once

#include "graph/params.h"

/* Part `index` of `count` nearly equal parts of [0, size). */
Extent extent_part(int64_t size, int index, int count);
Extent extent_common(Extent a, Extent b);

/* Fills `share` and `share_count` from the whole. */
void param_find_share(ParamStore *store, Param *param);

/* The elements of the share that come from an extent of the whole. */
Extent share_of_extent(const Param *param, Extent whole);

/* Where the share's element `index` lies in the whole, and how many follow it there without a gap. */
Extent whole_run_at(const Param *param, int64_t index);

/* param_read of the whole's elements. Every rank must call it, and all get the values. */
bool param_read_whole(ParamStore *store, const Param *param, ParamArray array, int64_t first, int64_t count,
                      float *values, Error *err);
