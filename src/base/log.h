/* Notes for the user that are not results. The library is silent until its client installs a sink. */
#pragma once

#include "base/common.h"

C_LINKAGE_BEGIN

typedef enum LogLevel { LOG_INFO, LOG_WARNING } LogLevel;
typedef void (*LogSink)(LogLevel level, const char *line, void *context);

void log_set_sink(LogSink sink, void *context);
void log_info(const char *format, ...) PRINTF_LIKE(1);
void log_warning(const char *format, ...) PRINTF_LIKE(1);

/* Short text for a message, valid until the end of the statement: log_info("%s", human_bytes(n).text). */
typedef struct HumanText {
    char text[32];
} HumanText;

HumanText human_bytes(double bytes);     /* 1.5 GB */
HumanText human_count(double count);     /* 20.5M */
HumanText human_seconds(double seconds); /* 1h 02m */

C_LINKAGE_END
