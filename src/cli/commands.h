/* The commands, a file each. Results go to standard output, and everything else through base/log.h. */
#pragma once

#include "options/options.h"

bool command_train(Arena *arena, Options *options, Error *err);
bool command_rl(Arena *arena, Options *options, Error *err);
bool command_score(Arena *arena, Options *options, Error *err);
bool command_generate(Arena *arena, Options *options, Error *err);
bool command_prepare(Arena *arena, Options *options, Error *err);
bool command_peek(Arena *arena, Options *options, Error *err);
bool command_plan(Arena *arena, Options *options, Error *err);
bool command_check(Arena *arena, Options *options, Error *err);
bool command_convert(Arena *arena, Options *options, Error *err);
bool command_report(Arena *arena, Options *options, Error *err);
