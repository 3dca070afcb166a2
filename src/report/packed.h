/* Arrays of numbers as the page reads them: {"type": a JavaScript typed array's name, "base64": its bytes}. */
#pragma once

#include "base/json.h"

Json *pack_ints(const int32_t *values, int64_t count);
Json *pack_doubles(const double *values, int64_t count);

/* Rounds to fp32, which is more than a chart shows. */
Json *pack_as_floats(const double *values, int64_t count);
