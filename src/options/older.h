/* Megatron's older flags, which stand for values of its present ones. */
#pragma once

#include "options/options.h"

/* Sets the present options that the older ones imply. */
bool options_settle_older(Arena *arena, Options *options, Error *err);
