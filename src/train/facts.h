/* facts.json: what a run is, beyond its options. docs/report.md has the format. */
#pragma once

#include "train/run.h"

#define FACTS_FILE "facts.json"
enum { FACTS_VERSION = 1 };

bool facts_write(Arena *arena, const Run *run, const char *directory, Error *err);
