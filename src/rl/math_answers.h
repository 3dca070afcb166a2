/* Final answers to problems in mathematics, compared as miles compares them. */
#pragma once

#include "rl/patterns.h"

/* The content of the last \boxed{...}; NULL if there is none, or if that one is not closed. */
const char *boxed_answer(Arena *arena, const char *text);

/* Whether one of two normal forms makes them the same, or their parts have the same values. */
bool math_answers_match(Patterns *patterns, const char *answer, const char *truth);

/* DAPO's stricter form, in which a right answer is the digits of an integer. */
const char *dapo_normal_form(Patterns *patterns, const char *answer);
