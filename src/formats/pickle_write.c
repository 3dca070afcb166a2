#include "formats/pickle_write.h"

#include <string.h>

#include "formats/pickle_opcodes.h"

/* Each list of opcodes ends with a zero. */
static const struct {
    uint8_t opening[5], closing[3];
} groups[] = {
    [GROUP_TUPLE] = {{OP_MARK}, {OP_TUPLE}},
    [GROUP_LIST] = {{OP_EMPTY_LIST, OP_MARK}, {OP_APPENDS}},
    [GROUP_DICT] = {{OP_EMPTY_DICT, OP_MARK}, {OP_SETITEMS}},
    [GROUP_PERSISTENT] = {{OP_MARK}, {OP_TUPLE, OP_BINPERSID}},
    [GROUP_ARGUMENTS] = {{OP_MARK}, {OP_TUPLE, OP_REDUCE}},
    [GROUP_ATTRIBUTES] = {{OP_EMPTY_TUPLE, OP_NEWOBJ, OP_EMPTY_DICT, OP_MARK}, {OP_SETITEMS, OP_BUILD}},
    [GROUP_STATE] = {{OP_EMPTY_TUPLE, OP_NEWOBJ, OP_MARK}, {OP_TUPLE, OP_BUILD}},
};

static void put_text(Pickler *p, const char *text) {
    for (; *text; text++) LIST_PUSH(p->arena, p->bytes, *text);
}

/* An opcode, and then the `width` low bytes of its argument. */
static void put(Pickler *p, Opcode opcode, uint64_t argument, int width) {
    LIST_PUSH(p->arena, p->bytes, (char)opcode);
    for (int i = 0; i < width; i++) LIST_PUSH(p->arena, p->bytes, (char)(argument >> (8 * i)));
}

Pickler *pickler_new(Arena *arena) {
    Pickler *p = ARENA_NEW(arena, Pickler);
    p->arena = arena;
    put(p, OP_PROTO, 2, 1);
    return p;
}

Bytes pickler_finish(Pickler *p) {
    put(p, OP_STOP, 0, 0);
    return (Bytes){p->bytes.items, (size_t)p->bytes.count};
}

void pickler_none(Pickler *p) {
    put(p, OP_NONE, 0, 0);
}

void pickler_bool(Pickler *p, bool value) {
    put(p, value ? OP_NEWTRUE : OP_NEWFALSE, 0, 0);
}

void pickler_int(Pickler *p, int64_t value) {
    if (value >= INT32_MIN && value <= INT32_MAX) {
        put(p, OP_BININT, (uint64_t)value, 4);
        return;
    }
    put(p, OP_LONG1, sizeof value, 1);
    for (size_t i = 0; i < sizeof value; i++) LIST_PUSH(p->arena, p->bytes, (char)((uint64_t)value >> (8 * i)));
}

static void put_float(Pickler *p, double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    put(p, OP_BINFLOAT, __builtin_bswap64(bits), sizeof bits);
}

void pickler_text(Pickler *p, const char *text) {
    put(p, OP_BINUNICODE, strlen(text), 4);
    put_text(p, text);
}

void pickler_name(Pickler *p, const char *module, const char *name) {
    put_text(p, arena_printf(p->arena, "%c%s\n%s\n", OP_GLOBAL, module, name));
}

void pickler_instance(Pickler *p, const char *module, const char *name) {
    pickler_name(p, module, name);
    put(p, OP_EMPTY_TUPLE, 0, 0);
    put(p, OP_NEWOBJ, 0, 0);
}

void pickler_open(Pickler *p, PickleGroup group) {
    put_text(p, (const char *)groups[group].opening);
}

void pickler_close(Pickler *p, PickleGroup group) {
    put_text(p, (const char *)groups[group].closing);
}

void pickler_sizes(Pickler *p, const int64_t *sizes, int count) {
    pickler_open(p, GROUP_TUPLE);
    for (int i = 0; i < count; i++) pickler_int(p, sizes[i]);
    pickler_close(p, GROUP_TUPLE);
}

void pickler_json(Pickler *p, const Json *value) {
    switch (json_object_get_type(value)) {
    case json_type_boolean: pickler_bool(p, json_object_get_boolean(value)); return;
    case json_type_int: pickler_int(p, json_object_get_int64(value)); return;
    case json_type_double: put_float(p, json_object_get_double(value)); return;
    case json_type_string: pickler_text(p, json_object_get_string((Json *)value)); return;
    case json_type_array:
        pickler_open(p, GROUP_LIST);
        for (size_t i = 0; i < json_object_array_length(value); i++)
            pickler_json(p, json_object_array_get_idx(value, i));
        pickler_close(p, GROUP_LIST);
        return;
    default: REQUIRE(!value); pickler_none(p);
    }
}
