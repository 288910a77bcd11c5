"""Refuses a request that would take long to parse, without parsing it.

A tensor's bytes are only copied. Everything else is parsed entry by entry, and 250 MiB of token
ids or of empty strings would stop every stream for seconds. So the message is walked along its
field lengths, which costs next to nothing, and all but its `bytes` fields must fit a limit.
"""

import functools
from collections.abc import Iterator

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from smg_grpc_servicer.errors import invalid

PARSED_BYTES = 8 << 20
_MOST_FIELDS = 1 << 15
# A value's size by its wire type, where that is fixed.
_FIXED_SIZES = {1: 8, 5: 4}


def check_request_size(payload: bytes, descriptor: Descriptor, limit: int) -> None:
    if len(payload) <= limit:
        return
    parsed = len(payload)
    for count, copied in enumerate(_copied_sizes(memoryview(payload), descriptor)):
        parsed -= copied
        if parsed <= limit:
            return
        if count >= _MOST_FIELDS:
            break
    raise invalid(
        f"the request has {parsed} bytes besides its tensors and images, and the limit is {limit}"
    )


def _copied_sizes(message: memoryview, descriptor: Descriptor) -> Iterator[int]:
    """For each field, how many of its bytes are the content of a `bytes` field."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        number, wire_type = divmod(tag, 8)
        copied = 0
        if wire_type in _FIXED_SIZES:
            at += _FIXED_SIZES[wire_type]
        elif wire_type == 0:
            _, at = _varint(message, at)
        elif wire_type == 2:
            size, at = _varint(message, at)
            content, at = message[at : at + size], at + size
            field = descriptor.fields_by_number.get(number)
            # A field that we do not know is copied too.
            if field is None or field.type == FieldDescriptor.TYPE_BYTES:
                copied = len(content)
            elif field.message_type is not None and _holds_bytes(field.message_type):
                yield from _copied_sizes(content, field.message_type)
        else:
            raise DecodeError
        yield copied


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for length, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * length
        if byte < 0x80:
            return value, at + length + 1
    raise DecodeError


@functools.cache
def _holds_bytes(descriptor: Descriptor, outer: tuple[Descriptor, ...] = ()) -> bool:
    return descriptor not in outer and any(
        field.type == FieldDescriptor.TYPE_BYTES
        or (
            field.message_type is not None
            and _holds_bytes(field.message_type, (*outer, descriptor))
        )
        for field in descriptor.fields
    )
