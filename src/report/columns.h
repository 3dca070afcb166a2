/* metrics.jsonl, turned from a line for each step into an array for each metric. */
#pragma once

#include "base/json.h"

/* Adds to `run`:
 *   series  [{name, values, rows}]: every step's value. `rows` says which lines have the metric, unless all do. What is
 *           null, as braid writes a number that is not finite, becomes NaN. Depth d of mtp_loss is "mtp_loss/d".
 *   spans   the last step of each of a few spans of equally many lines
 *   grids   [{name, layer, width, values}]: a layer's statistic as means, [spans, width] */
bool columns_read(const char *path, Json *run, Error *err);
