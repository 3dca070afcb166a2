#include "cli/output.h"

static bool status_is_shown;

void print_json(Json *json) {
    puts(json_line(json));
    json_object_put(json);
}

Json *json_of_floats(const float *values, int64_t count) {
    Json *array = json_object_new_array();
    for (int64_t i = 0; i < count; i++) json_object_array_add(array, json_new_float(values[i]));
    return array;
}

static void clear_status(void) {
    if (status_is_shown) fputs("\r\033[K", stderr);
    status_is_shown = false;
}

void print_log_line(LogLevel level, const char *line, void *context) {
    clear_status();
    fprintf(stderr, "%s%s\n", level == LOG_WARNING ? "braid: warning: " : "", line);
}

void print_status(const char *line) {
    fprintf(stderr, "\r\033[?7l%s\033[K\033[?7h", line); /* with wrapping off, a narrow terminal cuts the line */
    status_is_shown = true;
}

void print_error(const Error *err) {
    clear_status();
    fputs("braid: ", stderr);
    for (const char *c = err->message; *c; c++) {
        fputc(*c, stderr);
        if (*c == '\n') fputs("       ", stderr);
    }
    fputc('\n', stderr);
}
