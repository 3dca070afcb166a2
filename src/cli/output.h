/* What the commands print with. */
#pragma once

#include "base/json.h"
#include "base/log.h"

/* Prints one line to standard output, and releases `json`. */
void print_json(Json *json);

Json *json_of_floats(const float *values, int64_t count);

/* A LogSink for standard error. */
void print_log_line(LogLevel level, const char *line, void *context);

/* Shows a line on standard error, which is a terminal, until the next one or a log line takes its place. */
void print_status(const char *line);

/* "braid: " and the message, with later lines indented under the first. */
void print_error(const Error *err);
