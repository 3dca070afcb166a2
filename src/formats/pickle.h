/* Python's pickles, read as data. Nothing is imported or called: a global is only its name, and a call is only a record
 * of that name and the arguments. So a value is always one of the kinds below, whatever the file asks for. */
#pragma once

#include "base/file.h"

enum { MAX_PICKLE_VALUES = 1 << 26, MAX_PICKLE_NAME = 255 };

typedef enum PickleKind {
    PICKLE_NONE,
    PICKLE_BOOL,
    PICKLE_INT,
    PICKLE_FLOAT,
    PICKLE_TEXT,
    PICKLE_BYTES,
    PICKLE_LIST, /* a list, tuple or set */
    PICKLE_DICT,
    PICKLE_NAME,       /* a global */
    PICKLE_OBJECT,     /* what calling a global would have made */
    PICKLE_PERSISTENT, /* a reference to something outside the pickle; its id is `arguments` */
} PickleKind;

/* Values may be shared, and may contain themselves: a walk over them must bound its depth. */
typedef struct Pickle Pickle;
struct Pickle {
    PickleKind kind;
    union {
        int64_t integer;
        double number;
    };
    const char *text;     /* of a text; "module.name" of a name or an object */
    LIST(Pickle *) items; /* in a dict, or an object that is filled as one, keys and values alternate */
    const Pickle *arguments, *state;
};

/* Reads protocols 2 to 5. The result lives as long as `arena`, and does not point into `bytes`. */
const Pickle *pickle_read(Arena *arena, Bytes bytes, Error *err);

/* These take NULL and values of any kind, and give NULL or false where the value has no such part. */
const Pickle *pickle_get(const Pickle *value, const char *key); /* a dict's entry or an object's attribute, not None */
const Pickle *pickle_at(const Pickle *list, int64_t index);
const char *pickle_text(const Pickle *value);
bool pickle_int(const Pickle *value, int64_t *integer);
bool pickle_number(const Pickle *value, double *number);
bool pickle_is_object(const Pickle *value, const char *name);

/* The dict, or the dict of an object's attributes. */
const Pickle *pickle_entries(const Pickle *value);

/* Reads a list or torch.Size of at most `limit` counts, and returns how many; -1 if it is anything else. */
int pickle_sizes(const Pickle *value, int64_t *sizes, int limit);

/* For messages: "a list", or an object's name. */
const char *pickle_describe(const Pickle *value);
