#include "report/columns.h"

#include <math.h>
#include <string.h>

#include "report/lines.h"
#include "report/packed.h"

/* Every step's load of every expert would be gigabytes. */
enum { MOST_SPANS = 50 };

typedef struct Series {
    const char *name;
    LIST(int32_t) rows;
    LIST(double) values;
} Series;

typedef struct Grid {
    const char *name, *layer;
    int64_t width;
    double *sums, *counts; /* [spans, width] */
} Grid;

typedef struct Columns {
    Arena *arena;
    LIST(Series) series;
    LIST(Grid) grids;
    Json *series_places, *grid_places; /* in those lists, by name; for grids, by layer first */
    int64_t row, span, spans, iteration;
    double span_ends[MOST_SPANS];
} Columns;

/* The place that `places` has for a name. A new name gets `next`. */
static int64_t place_of(Json *places, const char *name, int64_t next) {
    int64_t place = next;
    if (!json_as_int(json_get(places, name), &place)) json_set_int(places, name, next);
    return place;
}

static void add_to_series(Columns *c, const char *name, const Json *json) {
    double value = NAN;
    if (json && !json_as_number(json, &value)) return;
    const int64_t place = place_of(c->series_places, name, c->series.count);
    if (place == c->series.count) LIST_PUSH(c->arena, c->series, (Series){arena_strdup(c->arena, name)});
    Series *series = &c->series.items[place];
    LIST_PUSH(c->arena, series->rows, (int32_t)c->row);
    LIST_PUSH(c->arena, series->values, value);
}

static Grid *grid_of(Columns *c, const char *name, const char *layer, int64_t width) {
    if (!json_get(c->grid_places, layer)) json_object_object_add(c->grid_places, layer, json_object_new_object());
    const int64_t place = place_of(json_get(c->grid_places, layer), name, c->grids.count);
    if (place == c->grids.count) {
        Grid grid = {arena_strdup(c->arena, name), arena_strdup(c->arena, layer), width};
        grid.sums = ARENA_ARRAY(c->arena, double, c->spans *width);
        grid.counts = ARENA_ARRAY(c->arena, double, c->spans *width);
        LIST_PUSH(c->arena, c->grids, grid);
    }
    return &c->grids.items[place];
}

/* `json` is a number or a list of them. */
static bool add_to_grid(Columns *c, const char *name, const char *layer, const Json *json, Error *err) {
    const bool is_list = json_object_is_type(json, json_type_array);
    const int64_t width = is_list ? (int64_t)json_object_array_length(json) : 1;
    if (!json || width == 0) return true;
    const Grid *grid = grid_of(c, name, layer, width);
    if (grid->width != width) {
        return user_error(err, "%s of %s has %lld entries, but earlier lines have %lld.\nGive each run its own file.",
                          name, layer, (long long)width, (long long)grid->width);
    }
    for (int64_t i = 0; i < width; i++) {
        double value;
        const Json *entry = is_list ? json_object_array_get_idx(json, (size_t)i) : json;
        if (!json_as_number(entry, &value) || !isfinite(value)) continue;
        grid->sums[c->span * width + i] += value;
        grid->counts[c->span * width + i]++;
    }
    return true;
}

static bool add_layers(Columns *c, Json *layers, Error *err) {
    json_object_object_foreach(layers, layer, statistics) {
        if (!json_object_is_type(statistics, json_type_object)) continue;
        json_object_object_foreach(statistics, name, value) {
            if (!add_to_grid(c, name, layer, value, err)) return false;
        }
    }
    return true;
}

/* Lists other than mtp_loss have a slot for each layer. */
static bool add_list(Columns *c, const char *name, const Json *list, Error *err) {
    const bool by_depth = strcmp(name, "mtp_loss") == 0;
    for (size_t i = 0; i < json_object_array_length(list); i++) {
        const Json *value = json_object_array_get_idx(list, i);
        char part[40];
        snprintf(part, sizeof part, by_depth ? "mtp_loss/%zu" : "slot %zu", i + by_depth);
        if (by_depth) add_to_series(c, part, value);
        if (!by_depth && !add_to_grid(c, name, part, value, err)) return false;
    }
    return true;
}

static bool add_line(Json *line, void *context, Error *err) {
    Columns *c = context;
    const int64_t previous = c->iteration;
    if (!json_as_int(json_get(line, "iteration"), &c->iteration))
        return user_error(err,
                          "this line has no whole number as its iteration.\nName a run's directory or metrics file.");
    if (c->row > 0 && c->iteration <= previous) {
        return user_error(err, "step %lld follows step %lld.\nGive each run its own file.", (long long)c->iteration,
                          (long long)previous);
    }
    c->span_ends[c->span] = (double)c->iteration;
    json_object_object_foreach(line, name, value) {
        if (json_object_is_type(value, json_type_array)) {
            if (!add_list(c, name, value, err)) return false;
        } else if (json_object_is_type(value, json_type_object)) {
            if (strcmp(name, "layers") == 0 && !add_layers(c, value, err)) return false;
        } else {
            add_to_series(c, name, value);
        }
    }
    return true;
}

static Json *series_json(const Series *series, int64_t rows) {
    const bool is_axis = words_include("iteration tokens_seen elapsed_seconds", series->name);
    const int64_t count = series->values.count;
    Json *json = json_object_new_object();
    json_set_text(json, "name", series->name);
    json_object_object_add(json, "values", (is_axis ? pack_doubles : pack_as_floats)(series->values.items, count));
    if (count != rows) json_object_object_add(json, "rows", pack_ints(series->rows.items, count));
    return json;
}

/* Turns the grid's sums into means. */
static Json *grid_json(Grid *grid, int64_t spans) {
    for (int64_t i = 0; i < spans * grid->width; i++)
        grid->sums[i] = grid->counts[i] > 0 ? grid->sums[i] / grid->counts[i] : NAN;
    Json *json = json_object_new_object();
    json_set_text(json, "name", grid->name);
    json_set_text(json, "layer", grid->layer);
    json_set_int(json, "width", grid->width);
    json_object_object_add(json, "values", pack_as_floats(grid->sums, spans * grid->width));
    return json;
}

static bool read_lines(Columns *c, const char *path, Error *err) {
    Lines lines;
    if (!lines_read(c->arena, path, &lines, err)) return false;
    c->spans = min_i64(lines.count, MOST_SPANS);
    for (; c->row < lines.count; c->row++) {
        c->span = c->row * c->spans / lines.count;
        if (!line_use(path, lines.items[c->row], add_line, c, err)) return false;
    }
    return true;
}

bool columns_read(const char *path, Json *run, Error *err) {
    Columns c = {arena_new()};
    c.series_places = json_owned(c.arena, json_object_new_object());
    c.grid_places = json_owned(c.arena, json_object_new_object());
    const bool ok = read_lines(&c, path, err);
    if (ok) {
        Json *series = json_object_new_array(), *grids = json_object_new_array();
        for (int64_t i = 0; i < c.series.count; i++)
            json_object_array_add(series, series_json(&c.series.items[i], c.row));
        for (int64_t i = 0; i < c.grids.count; i++) json_object_array_add(grids, grid_json(&c.grids.items[i], c.spans));
        json_object_object_add(run, "series", series);
        json_object_object_add(run, "spans", pack_doubles(c.span_ends, c.spans));
        json_object_object_add(run, "grids", grids);
    }
    arena_free(c.arena);
    return ok;
}
