/* One HTML file: the sources in page/, and the runs' data. */
#pragma once

#include "base/json.h"

/* `runs` is a list of what run_files_read gives, each with a `name` too. `title` may be NULL. */
bool page_write(Arena *arena, const char *path, const char *title, Json *runs, Error *err);
