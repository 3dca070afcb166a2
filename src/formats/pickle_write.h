/* Writing pickles of protocol 2, which every Python 3 reads. Values go out in the order of the calls. */
#pragma once

#include "base/json.h"

typedef struct Pickler {
    Arena *arena;
    LIST(char) bytes;
} Pickler;

Pickler *pickler_new(Arena *arena);
Bytes pickler_finish(Pickler *p);

void pickler_none(Pickler *p);
void pickler_bool(Pickler *p, bool value);
void pickler_int(Pickler *p, int64_t value);
void pickler_text(Pickler *p, const char *text);
void pickler_name(Pickler *p, const char *module, const char *name);
void pickler_sizes(Pickler *p, const int64_t *sizes, int count); /* a tuple */
void pickler_json(Pickler *p, const Json *value);

/* What has parts is opened, given them, and closed as the same kind. In a dict, keys and values alternate. */
typedef enum PickleGroup {
    GROUP_TUPLE,
    GROUP_LIST,
    GROUP_DICT,
    GROUP_PERSISTENT, /* the parts of an id */
    GROUP_ARGUMENTS,  /* follows a name, and calls it */
    GROUP_ATTRIBUTES, /* follows a class's name, and makes an instance that has this dict */
    GROUP_STATE,      /* the same for a class whose state is a tuple */
} PickleGroup;

void pickler_open(Pickler *p, PickleGroup group);
void pickler_close(Pickler *p, PickleGroup group);

/* An instance without a state. */
void pickler_instance(Pickler *p, const char *module, const char *name);
