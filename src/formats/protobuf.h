/* The wire format of protocol buffers: a message is a run of fields, each a number and a value. */
#pragma once

#include "base/bytes.h"

typedef enum WireType { WIRE_VARINT = 0, WIRE_FIXED64 = 1, WIRE_BYTES = 2, WIRE_FIXED32 = 5 } WireType;

typedef struct ProtobufField {
    uint64_t number, value;
    Bytes bytes; /* empty for a varint */
} ProtobufField;

/* Takes a field from the front of `*rest`. False if no whole one is there. */
bool protobuf_take(Bytes *rest, ProtobufField *field);

/* The first field of a message that has this number; zero and empty if there is none. */
ProtobufField protobuf_find(Bytes message, uint64_t number);
