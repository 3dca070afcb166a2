/* All that a page shows of one run. */
#pragma once

#include "base/json.h"

/* `path` is a run's directory, or a metrics file alone. Adds to `run` what columns.h describes, and from a directory
 * the `samples` of samples.h, and `facts` and `options`, whose values are all texts. */
bool run_files_read(const char *path, Json *run, Error *err);
