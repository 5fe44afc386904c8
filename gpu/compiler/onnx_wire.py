"""Takes the weights out of a serialized ONNX model, so that parsing the rest copies none of them.

It follows https://protobuf.dev/programming-guides/encoding/ only as far as the large fields go.
"""

from __future__ import annotations

from collections.abc import Iterator
from mmap import mmap
from typing import Any

from onnx import ModelProto, TensorProto

_INLINE = 1024
"""The most bytes of a field that is left alone. Shape inference needs the values of small ones."""
_MAX_DEPTH = 64
_MAX_FIELDS = 1_000_000
_VARINT, _SIZED, _FIXED = 0, 2, {1: 8, 5: 4}
_LITTLE_ENDIAN = ("raw_data", "float_data", "double_data")


def without_weights(file: mmap) -> bytes:
    """The model, with each large tensor as external data whose location is empty.

    Raises ValueError.
    """
    return _Stripper(file).message(ModelProto.DESCRIPTOR, 0, len(file), _MAX_DEPTH)


class _Stripper:
    def __init__(self, file: mmap) -> None:
        self._file = file
        self._fields_left = _MAX_FIELDS

    def message(self, descriptor: Any, start: int, end: int, room: int) -> bytes:
        if not room:
            raise ValueError("its graphs nest too deep")
        parts = []
        for number, head, body, tail in self._fields(start, end):
            field = descriptor.fields_by_number.get(number) if tail - body > _INLINE else None
            if field and field.message_type:
                inner = self.message(field.message_type, body, tail, room - 1)
                parts += [_varint(number << 3 | _SIZED), _varint(len(inner)), inner]
            elif field and descriptor is TensorProto.DESCRIPTOR and field.name in _LITTLE_ENDIAN:
                parts.append(_external(body, tail - body))
            else:
                parts.append(self._file[head:tail])
        return b"".join(parts)

    def _fields(self, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
        """Each one's number, and where its tag starts, where its value starts, and its end."""
        while at < end:
            self._fields_left -= 1
            if self._fields_left < 0:
                raise ValueError(f"it has more than {_MAX_FIELDS:,} fields")
            tag, body = self._number(at, end)
            number, kind = divmod(tag, 8)
            if not number or kind not in (_VARINT, _SIZED, *_FIXED):
                raise ValueError(f"byte {at} does not start a Protocol Buffers field")
            if kind == _SIZED:
                size, body = self._number(body, end)
                tail = body + size
            else:
                tail = self._number(body, end)[1] if kind == _VARINT else body + _FIXED[kind]
            if tail > end:
                raise ValueError(f"it is cut short: it has {end:,} bytes of at least {tail:,}")
            yield number, at, body, tail
            at = tail

    def _number(self, at: int, end: int) -> tuple[int, int]:
        value = 0
        for place, byte in enumerate(self._file[at : min(at + 10, end)]):
            value |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                return value, at + place + 1
        raise ValueError(f"it is cut short or damaged at byte {at:,}")


def _varint(value: int) -> bytes:
    *low, top = (value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7))
    return bytes([*(digit | 0x80 for digit in low), top])


def _external(offset: int, length: int) -> bytes:
    tensor = TensorProto(data_location=TensorProto.EXTERNAL)
    for key, value in ("location", ""), ("offset", offset), ("length", length):
        tensor.external_data.add(key=key, value=str(value))
    return bytes(tensor.SerializeToString())
