"""Takes a user's cubin or fatbin: its machine code for a GPU, its PTX for the software device."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import cramjam
from elftools.common.exceptions import ELFError

from gpu.compiler.binary import LARGEST_CODE, Binary, Cubin, Ptx, Variable
from gpu.compiler.cubin import CubinFile
from gpu.compiler.names import look_up
from gpu.compiler.ptx import HEADER, read_ptx, runs_on
from gpu.errors import Code, Failure

_ELF = b"\x7fELF"
_FATBIN = struct.Struct("<IHHQ")
_FATBIN_MAGIC = 0xBA55ED50
_IMAGE = struct.Struct("<H2xIQI8xI8xQ8xQ")
"""Kind, header size, padded size, compressed size, architecture, flags and full size."""
_PTX_KIND, _CUBIN_KIND = 1, 2
_LZ4, _ZSTD = 0x2000, 0x8000
_ARCH_SPECIFIC = 0x10_0000


class _Image(NamedTuple):
    kind: int
    arch: int
    flags: int
    size: int
    stored: bytes

    def unpack(self) -> bytes:
        if not self.flags & (_LZ4 | _ZSTD):
            return self.stored
        if self.size > LARGEST_CODE:
            raise ValueError(f"an image would have {self.size} bytes")
        if self.flags & _LZ4:
            return bytes(cramjam.lz4.decompress_block(self.stored, output_len=self.size))
        cramjam.zstd.decompress_into(self.stored, whole := bytearray(self.size))
        return bytes(whole)


def read_cubin(unit: Cubin, arch: int) -> Binary | Ptx:
    """PTX, to be assembled, where there is no machine code for the device."""
    try:
        return _read(unit, arch)
    except (ELFError, LookupError, ValueError, struct.error, cramjam.DecompressionError) as error:
        raise Failure(
            Code.InvalidParameter,
            f"the blob cannot be read as a cubin or a fatbin: {error}",
            hint="Send what `nvcc --cubin` or `nvcc --fatbin` writes, without -rdc.",
            field="cubin",
            expected="a cubin or a fatbin",
            got=f"{len(unit.data)} bytes that start with {unit.data[:4].hex()}",
        ) from None


def _read(unit: Cubin, arch: int) -> Binary | Ptx:
    images = sorted(_images(unit.data), key=lambda image: -image.arch)
    texts = (
        image.unpack().rstrip(b"\0").decode()
        for image in images
        if image.kind == _PTX_KIND and image.arch <= arch
    )
    text = next((each for each in texts if _ptx_runs_on(each, arch)), None)
    ptx = None if text is None else Ptx(text, unit.kernels, unit.variables, unit.optional)
    for image in images:
        if image.kind == _CUBIN_KIND and _machine_code_runs_on(image, arch):
            return _describe(unit, image.unpack(), None if ptx is None else read_ptx(ptx, arch))
    if ptx is None:
        targets = ", ".join(sorted({f"sm_{image.arch}" for image in images})) or "no GPU"
        raise Failure(
            Code.InvalidTarget,
            f"the cubin has code for {targets}, which does not run on sm_{arch}",
            hint=f"Build it with -arch=sm_{arch}, or send a fatbin with PTX.",
            target=targets,
        )
    return ptx


def _images(data: bytes) -> Iterator[_Image]:
    if data.startswith(_ELF):
        yield _Image(_CUBIN_KIND, CubinFile(data).arch, 0, len(data), data)
        return
    magic, _, position, size = _FATBIN.unpack_from(data)
    if magic != _FATBIN_MAGIC:
        raise ValueError("it starts like neither")
    if (end := position + size) > len(data):
        raise ValueError("it is cut short")
    while position < end:
        kind, header, padded, compressed, arch, flags, full = _IMAGE.unpack_from(data, position)
        start = position + max(header, _IMAGE.size)
        yield _Image(kind, arch, flags, full, data[start : start + (compressed or padded)])
        position = start + padded


def _ptx_runs_on(text: str, arch: int) -> bool:
    header = HEADER.match(re.sub(r"//.*", "", text[:4096]))
    return header is not None and runs_on(header["target"], arch)


def _machine_code_runs_on(image: _Image, arch: int) -> bool:
    return runs_on(f"sm_{image.arch}{'a' if image.flags & _ARCH_SPECIFIC else 'f'}", arch)


def _describe(unit: Cubin, cubin: bytes, ptx: Binary | None) -> Binary:
    """Machine code does not show what a kernel does, so with no PTX it may write any variable."""
    file = CubinFile(cubin)
    if file.relocatable:
        raise ValueError("it is relocatable, and nothing is linked here")
    symbols, variables = look_up(unit, file.entries, file.variables)
    described = {kernel.symbol: kernel for kernel in ptx.kernels.values()} if ptx else {}
    writable = frozenset(symbol for symbol, each in file.variables.items() if each.writable)
    kernels = {}
    for name, symbol in symbols.items():
        kernel = replace(file.signature(symbol), reads=frozenset(file.variables), writes=writable)
        if known := described.get(symbol):
            kernel = replace(
                kernel,
                parameters=known.parameters,
                cooperative=known.cooperative,
                reads=known.reads,
                writes=known.writes.intersection(file.variables),
            )
        kernels[name] = kernel
    written: dict[str, Variable] = {
        symbol: file.variables[symbol] for each in kernels.values() for symbol in each.writes
    }
    return Binary(cubin, ptx.ptx if ptx else "", kernels, written | variables)
