#include "layers/settings.h"

#include <stdarg.h>
#include <string.h>

bool settle_switch(Settings *settings, const char *name, bool value) {
    json_set_bool(settings->description, name, value);
    return value;
}

int64_t settle_int(Settings *settings, const char *name, int64_t value) {
    json_set_int(settings->description, name, value);
    return value;
}

const char *settle_text(Settings *settings, const char *name, const char *value) {
    json_set_text(settings->description, name, value);
    return value;
}

bool setting_switch(Settings *settings, const char *name) {
    return settle_switch(settings, name, options_switch(settings->options, name));
}

const char *setting_text(Settings *settings, const char *name) {
    const char *text = options_text(settings->options, name);
    return text ? settle_text(settings, name, text) : NULL;
}

bool setting_is(Settings *settings, const char *name, const char *text) {
    const char *value = setting_text(settings, name);
    return value && strcmp(value, text) == 0;
}

int64_t setting_int(Settings *settings, const char *name, int64_t fallback) {
    if (options_has(settings->options, name)) return settle_int(settings, name, options_int(settings->options, name));
    return fallback == 0 ? 0 : settle_int(settings, name, fallback);
}

double setting_number(Settings *settings, const char *name, double fallback) {
    const bool has_value = options_has(settings->options, name);
    const double value = has_value ? options_number(settings->options, name) : fallback;
    if (has_value || fallback != 0) json_set_number(settings->description, name, value);
    return value;
}

int64_t setting_required(Settings *settings, const char *name, const char *needed_by) {
    settings_check(settings, options_has(settings->options, name),
                   "%s needs --%s.\nGive it, or start from --preset modern, which has a value for every size.",
                   needed_by, name);
    return setting_int(settings, name, 1);
}

bool settings_check(Settings *settings, bool condition, const char *format, ...) {
    if (condition || settings->failed) return condition;
    settings->failed = true;
    settings->err->kind = ERROR_USER;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(settings->err->message, sizeof settings->err->message, format, arguments);
    va_end(arguments);
    return false;
}

void settings_check_divides(Settings *settings, const char *part_name, int64_t part, const char *whole_name,
                            int64_t whole) {
    settings_check(settings, whole % part == 0, "--%s is %lld, which does not divide --%s, %lld.", part_name,
                   (long long)part, whole_name, (long long)whole);
}
