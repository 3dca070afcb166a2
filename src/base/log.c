#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>

static LogSink current_sink;
static void *current_context;

void log_set_sink(LogSink sink, void *context) {
    current_sink = sink;
    current_context = context;
}

static void log_line(LogLevel level, const char *format, va_list arguments) {
    if (!current_sink) return;
    char line[4096];
    vsnprintf(line, sizeof line, format, arguments);
    current_sink(level, line, current_context);
}

void log_info(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    log_line(LOG_INFO, format, arguments);
    va_end(arguments);
}

void log_warning(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    log_line(LOG_WARNING, format, arguments);
    va_end(arguments);
}

enum { UNITS = 5 };

static HumanText in_thousands(double value, const char *const units[UNITS]) {
    int unit = 0;
    for (; value >= 999.5 && unit < UNITS - 1; unit++) value /= 1000;
    HumanText result;
    snprintf(result.text, sizeof result.text, "%.3g%s", value, units[unit]);
    return result;
}

HumanText human_bytes(double bytes) {
    static const char *const units[UNITS] = {" B", " kB", " MB", " GB", " TB"};
    return in_thousands(bytes, units);
}

HumanText human_count(double count) {
    static const char *const units[UNITS] = {"", "K", "M", "B", "T"};
    return in_thousands(count, units);
}

HumanText human_seconds(double seconds) {
    const long whole = (long)(seconds + 0.5);
    HumanText result;
    if (whole >= 3600) {
        snprintf(result.text, sizeof result.text, "%ldh %02dm", whole / 3600, (int)(whole / 60 % 60));
    } else if (whole >= 60) {
        snprintf(result.text, sizeof result.text, "%ldm %02ds", whole / 60, (int)(whole % 60));
    } else {
        snprintf(result.text, sizeof result.text, "%lds", whole);
    }
    return result;
}
