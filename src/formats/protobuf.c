#include "formats/protobuf.h"

static bool take_varint(Bytes *rest, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 64 && rest->size > 0; shift += 7) {
        const uint8_t byte = (uint8_t)rest->data[0];
        *rest = bytes_between(*rest, 1, rest->size);
        *value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80) return true;
    }
    return false;
}

bool protobuf_take(Bytes *rest, ProtobufField *field) {
    uint64_t key;
    if (!take_varint(rest, &key)) return false;
    *field = (ProtobufField){.number = key >> 3, .bytes = {""}};
    const uint64_t wire = key & 7;
    if (wire == WIRE_VARINT) return take_varint(rest, &field->value);
    uint64_t size = wire == WIRE_FIXED64 ? 8 : 4;
    if (wire == WIRE_BYTES ? !take_varint(rest, &size) : wire != WIRE_FIXED64 && wire != WIRE_FIXED32) return false;
    if (size > rest->size) return false;
    field->bytes = bytes_between(*rest, 0, size);
    *rest = bytes_between(*rest, size, rest->size);
    return true;
}

ProtobufField protobuf_find(Bytes message, uint64_t number) {
    for (ProtobufField field; protobuf_take(&message, &field);) {
        if (field.number == number) return field;
    }
    return (ProtobufField){.bytes = {""}};
}
