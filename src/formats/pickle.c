#include "formats/pickle.h"

#include <string.h>

#include "formats/pickle_opcodes.h"

typedef struct Machine {
    Arena *arena, *scratch;
    Bytes bytes;
    size_t next;
    LIST(Pickle *) stack, memo;
    LIST(int64_t) marks;
    int64_t values;
    const char *fault; /* the first one sticks, and ends the reading */
    Pickle *nothing;   /* stands in for what a faulty pickle lacks */
} Machine;

static void check(Machine *m, bool condition, const char *fault) {
    if (!condition && !m->fault) m->fault = fault;
}

static Bytes take(Machine *m, uint64_t count) {
    check(m, count <= m->bytes.size - m->next, "is cut short");
    if (m->fault) return (Bytes){"", 0};
    m->next += count;
    return (Bytes){m->bytes.data + m->next - count, count};
}

static uint64_t take_unsigned(Machine *m, size_t width) {
    uint64_t value = 0;
    const Bytes bytes = take(m, width);
    memcpy(&value, bytes.data, bytes.size);
    return value;
}

static Bytes take_line(Machine *m) {
    const char *start = m->bytes.data + m->next, *end = memchr(start, '\n', m->bytes.size - m->next);
    check(m, end, "is cut short");
    return end ? (Bytes){start, take(m, (size_t)(end - start) + 1).size - 1} : (Bytes){"", 0};
}

static void push(Machine *m, Pickle *value) {
    check(m, ++m->values <= MAX_PICKLE_VALUES, "has more than 2^26 values");
    LIST_PUSH(m->scratch, m->stack, value);
}

static Pickle *push_new(Machine *m, PickleKind kind) {
    Pickle *value = ARENA_NEW(m->arena, Pickle);
    value->kind = kind;
    push(m, value);
    return value;
}

/* Where the last `count` values begin. They must lie above the latest mark. */
static int64_t last_values(Machine *m, int64_t count) {
    const int64_t floor = m->marks.count > 0 ? m->marks.items[m->marks.count - 1] : 0;
    check(m, m->stack.count - count >= floor, "takes a value that it has not given");
    return m->fault ? m->stack.count : m->stack.count - count;
}

static Pickle *top(Machine *m) {
    const int64_t place = last_values(m, 1);
    return m->fault ? m->nothing : m->stack.items[place];
}

static Pickle *pop(Machine *m) {
    Pickle *value = top(m);
    m->stack.count -= !m->fault;
    return value;
}

static int64_t pop_mark(Machine *m) {
    check(m, m->marks.count > 0, "closes a mark that it has not set");
    return m->fault ? m->stack.count : m->marks.items[--m->marks.count];
}

static void make_tuple(Machine *m, int64_t first) {
    const int64_t count = m->stack.count - first;
    Pickle **items = count > 0 ? arena_copy(m->arena, m->stack.items + first, sizeof(Pickle *[1]) * count) : NULL;
    m->stack.count = first;
    Pickle *tuple = push_new(m, PICKLE_LIST);
    tuple->items.items = items;
    tuple->items.count = tuple->items.capacity = count;
}

/* Moves the values from `first` on into the container below them, which is of `kind` or an object. */
static void fill(Machine *m, int64_t first, PickleKind kind) {
    const int64_t end = m->stack.count;
    m->stack.count = first;
    Pickle *container = top(m);
    check(m, container->kind == kind || container->kind == PICKLE_OBJECT, "fills what is no container");
    check(m, kind != PICKLE_DICT || (end - first) % 2 == 0, "has a key without a value");
    for (int64_t i = first; i < end && !m->fault; i++) LIST_PUSH(m->arena, container->items, m->stack.items[i]);
}

/* An integer beyond 64 bits, such as a random generator's state, stays opaque. */
static void push_signed(Machine *m, size_t width) {
    if (width > sizeof(int64_t)) {
        take(m, width);
        push_new(m, PICKLE_OBJECT)->text = "builtins.int";
        return;
    }
    const uint64_t bits = take_unsigned(m, width), sign = width > 0 ? 1ULL << (8 * width - 1) : 0;
    push_new(m, PICKLE_INT)->integer = (int64_t)((bits ^ sign) - sign);
}

static void push_float(Machine *m) {
    const uint64_t bits = __builtin_bswap64(take_unsigned(m, sizeof bits));
    memcpy(&push_new(m, PICKLE_FLOAT)->number, &bits, sizeof bits);
}

static void push_text(Machine *m, size_t length_width) {
    const Bytes text = take(m, take_unsigned(m, length_width));
    push_new(m, PICKLE_TEXT)->text = arena_strndup(m->arena, text.data, text.size);
}

static void push_bytes(Machine *m, size_t length_width) {
    take(m, take_unsigned(m, length_width));
    push_new(m, PICKLE_BYTES);
}

/* Names end up in messages, so they keep only printable ASCII. */
static void push_name(Machine *m, Bytes module, Bytes name) {
    check(m, module.size + name.size < MAX_PICKLE_NAME, "has a name of more than 255 characters");
    if (m->fault) return;
    char *text = arena_printf(m->arena, "%.*s.%.*s", (int)module.size, module.data, (int)name.size, name.data);
    for (char *c = text; *c; c++) {
        if (*c < ' ' || *c > '~') *c = '?';
    }
    push_new(m, PICKLE_NAME)->text = text;
}

static Bytes pop_name_part(Machine *m) {
    const char *text = pickle_text(pop(m));
    check(m, text, "has a name that is no text");
    return text ? (Bytes){text, strnlen(text, MAX_PICKLE_NAME)} : (Bytes){"", 0};
}

static void push_global(Machine *m, bool from_stack) {
    const Bytes first = from_stack ? pop_name_part(m) : take_line(m);
    const Bytes second = from_stack ? pop_name_part(m) : take_line(m);
    push_name(m, from_stack ? second : first, from_stack ? first : second);
}

static void push_call(Machine *m) {
    const Pickle *arguments = pop(m), *callee = pop(m);
    check(m, callee->kind == PICKLE_NAME || callee->kind == PICKLE_OBJECT, "calls what is no name");
    Pickle *object = push_new(m, PICKLE_OBJECT);
    object->text = callee->kind == PICKLE_NAME ? callee->text : "the result of a call";
    object->arguments = arguments;
}

/* Python numbers the memo's places in order, so a place is never beyond the count of bytes read. */
static void remember(Machine *m, uint64_t place) {
    check(m, place < m->next && place < MAX_PICKLE_VALUES, "numbers its memo out of order");
    if (m->fault) return;
    while ((uint64_t)m->memo.count <= place) LIST_PUSH(m->scratch, m->memo, NULL);
    m->memo.items[place] = top(m);
}

static void recall(Machine *m, uint64_t place) {
    const bool known = place < (uint64_t)m->memo.count && m->memo.items[place];
    check(m, known, "refers to a value that it has not given");
    if (known) push(m, m->memo.items[place]);
}

/* Each of the three returns false for an opcode that is not one of its own. */
static bool run_scalar(Machine *m, Opcode opcode) {
    switch (opcode) {
    case OP_NONE: push_new(m, PICKLE_NONE); return true;
    case OP_NEWTRUE:
    case OP_NEWFALSE: push_new(m, PICKLE_BOOL)->integer = opcode == OP_NEWTRUE; return true;
    case OP_BININT1:
    case OP_BININT2:
        push_new(m, PICKLE_INT)->integer = (int64_t)take_unsigned(m, opcode == OP_BININT1 ? 1 : 2);
        return true;
    case OP_BININT: push_signed(m, 4); return true;
    case OP_LONG1: push_signed(m, take_unsigned(m, 1)); return true;
    case OP_BINFLOAT: push_float(m); return true;
    case OP_SHORT_BINUNICODE: push_text(m, 1); return true;
    case OP_BINUNICODE: push_text(m, 4); return true;
    case OP_SHORT_BINBYTES: push_bytes(m, 1); return true;
    case OP_BINBYTES: push_bytes(m, 4); return true;
    case OP_BINBYTES8:
    case OP_BYTEARRAY8: push_bytes(m, 8); return true;
    case OP_GLOBAL:
    case OP_STACK_GLOBAL: push_global(m, opcode == OP_STACK_GLOBAL); return true;
    default: return false;
    }
}

static bool run_compound(Machine *m, Opcode opcode) {
    switch (opcode) {
    case OP_EMPTY_TUPLE:
    case OP_EMPTY_LIST:
    case OP_EMPTY_SET: push_new(m, PICKLE_LIST); return true;
    case OP_EMPTY_DICT: push_new(m, PICKLE_DICT); return true;
    case OP_TUPLE:
    case OP_FROZENSET: make_tuple(m, pop_mark(m)); return true;
    case OP_TUPLE1:
    case OP_TUPLE2:
    case OP_TUPLE3: make_tuple(m, last_values(m, opcode - OP_TUPLE1 + 1)); return true;
    case OP_APPEND: fill(m, last_values(m, 1), PICKLE_LIST); return true;
    case OP_APPENDS:
    case OP_ADDITEMS: fill(m, pop_mark(m), PICKLE_LIST); return true;
    case OP_SETITEM: fill(m, last_values(m, 2), PICKLE_DICT); return true;
    case OP_SETITEMS: fill(m, pop_mark(m), PICKLE_DICT); return true;
    case OP_REDUCE:
    case OP_NEWOBJ:
    case OP_NEWOBJ_EX:
        if (opcode == OP_NEWOBJ_EX) pop(m); /* its keyword arguments */
        push_call(m);
        return true;
    case OP_BUILD: {
        const Pickle *state = pop(m);
        top(m)->state = state;
        return true;
    }
    case OP_BINPERSID: {
        const Pickle *id = pop(m);
        push_new(m, PICKLE_PERSISTENT)->arguments = id;
        return true;
    }
    default: return false;
    }
}

static bool run_control(Machine *m, Opcode opcode) {
    switch (opcode) {
    case OP_PROTO: take(m, 1); return true;
    case OP_FRAME: take(m, 8); return true;
    case OP_MARK:
        check(m, ++m->values <= MAX_PICKLE_VALUES, "has more than 2^26 values");
        LIST_PUSH(m->scratch, m->marks, m->stack.count);
        return true;
    case OP_POP: pop(m); return true;
    case OP_POP_MARK: m->stack.count = pop_mark(m); return true;
    case OP_MEMOIZE: remember(m, (uint64_t)m->memo.count); return true;
    case OP_BINPUT:
    case OP_LONG_BINPUT: remember(m, take_unsigned(m, opcode == OP_BINPUT ? 1 : 4)); return true;
    case OP_BINGET:
    case OP_LONG_BINGET: recall(m, take_unsigned(m, opcode == OP_BINGET ? 1 : 4)); return true;
    default: return false;
    }
}

const Pickle *pickle_read(Arena *arena, Bytes bytes, Error *err) {
    Machine m = {.arena = arena, .scratch = arena_new(), .bytes = bytes, .nothing = ARENA_NEW(arena, Pickle)};
    check(&m, bytes.size > 0 && (uint8_t)bytes.data[0] == OP_PROTO, "does not start as protocols 2 to 5 do");
    while (!m.fault) {
        const Opcode opcode = (Opcode)take_unsigned(&m, 1);
        if (opcode == OP_STOP) break;
        if (run_control(&m, opcode) || run_scalar(&m, opcode) || run_compound(&m, opcode)) continue;
        check(&m, false, arena_printf(arena, "has the opcode 0x%02x, which braid does not read", opcode));
    }
    const Pickle *result = top(&m);
    arena_free(m.scratch);
    if (!m.fault) return result;
    error_set(err, ERROR_USER, "the pickle %s (at byte %zu of %zu).", m.fault, m.next, bytes.size);
    return NULL;
}

const Pickle *pickle_entries(const Pickle *value) {
    if (!value) return NULL;
    if (value->kind == PICKLE_DICT || pickle_is_object(value, "collections.OrderedDict")) return value;
    if (value->kind != PICKLE_OBJECT || !value->state) return NULL;
    return value->state->kind == PICKLE_DICT ? value->state : NULL;
}

const Pickle *pickle_get(const Pickle *value, const char *key) {
    const Pickle *dict = pickle_entries(value);
    for (int64_t i = 0; dict && i + 1 < dict->items.count; i += 2) {
        const char *text = pickle_text(dict->items.items[i]);
        const Pickle *entry = dict->items.items[i + 1];
        if (text && strcmp(text, key) == 0) return entry->kind == PICKLE_NONE ? NULL : entry;
    }
    return NULL;
}

const Pickle *pickle_at(const Pickle *list, int64_t index) {
    return list && list->kind == PICKLE_LIST && index < list->items.count ? list->items.items[index] : NULL;
}

const char *pickle_text(const Pickle *value) {
    return value && value->kind == PICKLE_TEXT ? value->text : NULL;
}

bool pickle_int(const Pickle *value, int64_t *integer) {
    if (!value || (value->kind != PICKLE_INT && value->kind != PICKLE_BOOL)) return false;
    *integer = value->integer;
    return true;
}

bool pickle_number(const Pickle *value, double *number) {
    if (!value || (value->kind != PICKLE_INT && value->kind != PICKLE_FLOAT)) return false;
    *number = value->kind == PICKLE_INT ? (double)value->integer : value->number;
    return true;
}

bool pickle_is_object(const Pickle *value, const char *name) {
    return value && value->kind == PICKLE_OBJECT && strcmp(value->text, name) == 0;
}

int pickle_sizes(const Pickle *value, int64_t *sizes, int limit) {
    if (pickle_is_object(value, "torch.Size")) value = pickle_at(value->arguments, 0);
    if (!value || value->kind != PICKLE_LIST || value->items.count > limit) return -1;
    for (int i = 0; i < value->items.count; i++) {
        if (!pickle_int(value->items.items[i], &sizes[i]) || sizes[i] < 0) return -1;
    }
    return (int)value->items.count;
}

const char *pickle_describe(const Pickle *value) {
    static const char *const kinds[] = {
        [PICKLE_NONE] = "None",      [PICKLE_BOOL] = "a bool", [PICKLE_INT] = "an integer",
        [PICKLE_FLOAT] = "a number", [PICKLE_TEXT] = "a text", [PICKLE_BYTES] = "bytes",
        [PICKLE_LIST] = "a list",    [PICKLE_DICT] = "a dict", [PICKLE_PERSISTENT] = "a storage"};
    if (!value) return "missing";
    return value->kind == PICKLE_NAME || value->kind == PICKLE_OBJECT ? value->text : kinds[value->kind];
}
