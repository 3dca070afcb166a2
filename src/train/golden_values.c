#include "train/golden_values.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct Series {
    const char *name;
    LIST(double) values; /* of steps 1, 2, ... */
} Series;

struct GoldenValues {
    Arena *arena;
    const char *path;
    LIST(Series) series;
    int64_t last_step;
};

void golden_add(GoldenValues *golden, const char *name, int64_t step, double value) {
    int64_t i = 0;
    while (i < golden->series.count && strcmp(golden->series.items[i].name, name) != 0) i++;
    if (i == golden->series.count)
        LIST_PUSH(golden->arena, golden->series, (Series){arena_strdup(golden->arena, name)});
    Series *series = &golden->series.items[i];
    while (series->values.count < step) LIST_PUSH(golden->arena, series->values, NAN);
    series->values.items[step - 1] = value;
    golden->last_step = max_i64(golden->last_step, step);
}

static void keep_earlier(GoldenValues *golden, const char *name, Json *values, int64_t iteration) {
    if (!json_object_is_type(values, json_type_object)) return;
    json_object_object_foreach(values, key, entry) {
        const int64_t step = strtoll(key, NULL, 10);
        double value;
        if (step >= 1 && step <= iteration && json_as_number(entry, &value)) golden_add(golden, name, step, value);
    }
}

GoldenValues *golden_open(Arena *arena, const char *path, int64_t iteration, Error *err) {
    GoldenValues *golden = ARENA_NEW(arena, GoldenValues);
    *golden = (GoldenValues){arena, path};
    if (iteration > 0 && path_exists(path)) {
        Json *earlier = json_read_object(arena, path, err);
        if (!earlier) return NULL;
        json_object_object_foreach(earlier, name, series) {
            keep_earlier(golden, name, json_get(series, "values"), iteration);
        }
    }
    /* A path that cannot be written is found now, and not at the end of the run. */
    return directory_create(path_parent(arena, path), err) && golden_write(golden, err) ? golden : NULL;
}

static Json *series_json(const Series *series, int64_t last_step) {
    Json *json = json_object_new_object(), *values = json_object_new_object();
    for (int64_t step = 1; step <= last_step; step++) {
        const double value = step <= series->values.count ? round(series->values.items[step - 1] * 1e5) / 1e5 : NAN;
        char key[24];
        snprintf(key, sizeof key, "%lld", (long long)step);
        json_object_object_add(values, key, isfinite(value) ? json_new_double(value) : json_object_new_string("nan"));
    }
    json_set_int(json, "start_step", 1);
    json_set_int(json, "end_step", last_step);
    json_set_int(json, "step_interval", 1);
    json_object_object_add(json, "values", values);
    return json;
}

bool golden_write(const GoldenValues *golden, Error *err) {
    Json *json = json_object_new_object();
    for (int64_t i = 0; i < golden->series.count; i++) {
        const Series *series = &golden->series.items[i];
        json_object_object_add(json, series->name, series_json(series, golden->last_step));
    }
    const bool ok = json_write_file(golden->path, json, err);
    json_object_put(json);
    return ok;
}
