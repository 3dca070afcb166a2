/* Whether two formulas are the same function, judged by their values at a few points. */
#pragma once

#include "base/common.h"

/* A formula is in lower case and has no spaces: numbers, letters for variables, pi, sqrt, + - * / ^ !, parentheses,
 * and products without a sign. Anything else equals nothing. */
bool formulas_agree(const char *a, const char *b);
