"""A kernel's `printf`. It reads the format and the arguments as the kernel would: in bounds."""

from __future__ import annotations

import ctypes
import re
import struct
import threading

from gpu.software.memory import FIRST_SLOT, LOCAL_SLOT, READ_ONLY, Memory, slot_of
from gpu.software.native.abi import Block

_BUFFER_SIZE = 1 << 20
_LONGEST_TEXT = 1 << 16
_WIDEST_FIELD = 4096
_CONVERSION = re.compile(
    rb"%([-+ #0]*)(\*|\d{1,9})?(?:\.(\*|\d{0,9}))?(hh|h|ll|l|z|j|t)?([diouxXcfFeEgGaAsp%])"
)
_libc = ctypes.CDLL(None)


class ThreadView:
    """Memory as one thread of a block sees it."""

    def __init__(self, memory: Memory, block: Block, thread: int) -> None:
        self.memory = memory
        self.block = block
        self.thread = thread

    def read(self, address: int, size: int) -> bytes:
        """As many of the bytes as are in bounds."""
        slot = slot_of(address)
        extent = self.block.windows[slot] if slot < FIRST_SLOT else self.memory.extent(address)
        offset = (address & ~READ_ONLY) - extent.base if extent else -1
        if not extent or not 0 <= offset < extent.size:
            return b""
        host = extent.host + offset
        if slot == LOCAL_SLOT:
            host += self.thread * self.block.program.contents.local_stride
        return ctypes.string_at(host, min(size, extent.size - offset))

    def text(self, address: int) -> bytes:
        return self.read(address, _LONGEST_TEXT).partition(b"\0")[0]


class _Arguments:
    """Each is aligned to its own size."""

    def __init__(self, view: ThreadView, address: int) -> None:
        self.view = view
        self.address = address
        self.count = 0

    def next(self, code: str) -> int | float:
        size = struct.calcsize(code)
        self.address += -self.address % size + size
        self.count += 1
        raw = self.view.read(self.address - size, size).ljust(size, b"\0")
        number: int | float = struct.unpack(code, raw)[0]
        return number

    def convert(self, match: re.Match[bytes]) -> bytes:
        flags, width, precision, length, kind = match.groups()
        if kind == b"%":
            return kind
        sizes = [
            -1 if size is None else int(self.next("i") if size == b"*" else size or 0)
            for size in (width or b"0", precision)
        ]
        sizes = [max(-_WIDEST_FIELD, min(size, _WIDEST_FIELD)) for size in sizes]
        value: object
        if kind in b"fFeEgGaA":
            length, value = b"", ctypes.c_double(self.next("d"))
        elif kind == b"s":
            address = int(self.next("Q"))
            length, value = b"", self.view.text(address) if address else b"(null)"
        elif kind == b"p" or (length not in (None, b"h", b"hh") and kind != b"c"):
            length, value = b"ll" * (kind != b"p"), ctypes.c_int64(int(self.next("q")))
        else:
            length, value = (length or b"") * (kind != b"c"), self.next("i")
        # The C library sees only this one rebuilt conversion, with an argument of the right type.
        text = ctypes.create_string_buffer(_LONGEST_TEXT + 1 if kind == b"s" else 2 * _WIDEST_FIELD)
        conversion = b"%" + flags + b"*.*" + length + kind
        written = _libc.snprintf(text, ctypes.c_size_t(len(text)), conversion, *sizes, value)
        return ctypes.string_at(text, max(min(written, len(text) - 1), 0))


class Printer:
    """Keeps the first megabyte that is printed between two calls of `take`."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._buffer = bytearray()
        self._lock = threading.Lock()
        word = ctypes.c_uint64
        self._callback = ctypes.CFUNCTYPE(ctypes.c_int64, word, word, word, word)(self._print)
        self.address = ctypes.cast(self._callback, ctypes.c_void_p).value

    def _print(self, block: int, thread: int, format: int, arguments: int) -> int:
        if not format or len(self._buffer) >= _BUFFER_SIZE:
            return -1
        view = ThreadView(self._memory, Block.from_address(block), thread)
        values = _Arguments(view, arguments)
        text = _CONVERSION.sub(values.convert, view.text(format), count=32)  # CUDA's own limit
        with self._lock:
            self._buffer += text[: _BUFFER_SIZE - len(self._buffer)]
        return values.count

    def take(self) -> str:
        with self._lock:
            printed, self._buffer = self._buffer, bytearray()
        return printed.decode(errors="replace")
