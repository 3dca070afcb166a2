/* Flags whose values Megatron's users write in a small part of Python. */
#pragma once

#include "layers/settings.h"

/* Which layers of each N a frequency of N marks. */
typedef enum Period { PERIOD_FIRST, PERIOD_ALL_BUT_LAST } Period;

/* Whether the option, a number N or a list such as ([1]*3+[0])*2, marks layer `number`, which counts from 0. */
bool frequency_marks(Settings *settings, const char *option, Period period, int64_t number);

/* Reads two counts, as "4,0" or "(4, 0)". */
bool read_pair(const char *text, int64_t *first, int64_t *second);
