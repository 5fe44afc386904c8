"""Reads what a cubin's ELF sections say of its kernels and variables."""

from __future__ import annotations

import io
import math
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from elftools.elf.elffile import ELFFile

from gpu.compiler.binary import Dim3, Parameter, Signature, Variable
from gpu.compiler.effects import LITERALS

# Attributes of the `.nv.info` sections, by the names that `cuobjdump --dump-elf` gives them.
_MAX_THREADS = 0x05
_REQNTID = 0x10
_FRAME_SIZE = 0x11
_MIN_STACK_SIZE = 0x12
_KPARAM_INFO = 0x17
_REGCOUNT = 0x2F
_CTA_PER_CLUSTER = 0x3D
_KPARAM_INFO_V2 = 0x45

_ATTRIBUTE = struct.Struct("<BBH")
_SIZED_FORMAT = 4
_UNBOUNDED = 0xFFFF_FFFF
_ENTRY = 0x10
"""A bit of a symbol's `st_other`."""
_CONSTANTS = ".nv.constant3"
_LIBRARY = re.compile(r"_ZN(\d+_INTERNAL_\w*?)?(4cuda|3cub|6thrust|18cooperative_groups)")
_RESERVED_SHARED = 1024
"""From sm_90 on, a kernel's shared section starts with this much for the system."""


class CubinFile:
    def __init__(self, cubin: bytes) -> None:
        elf: Any = ELFFile(io.BytesIO(cubin))
        flags, recent = elf["e_flags"], elf["e_ident"]["EI_ABIVERSION"] >= 8
        self.arch: int = (flags >> 8 if recent else flags) & 0xFF
        self.relocatable: bool = elf["e_type"] == "ET_REL"
        if elf["e_machine"] != "EM_CUDA":
            raise ValueError("it holds host code")
        sections = list(elf.iter_sections())
        self._names: list[str] = [section.name for section in sections]
        self._sections = dict(zip(self._names, sections, strict=True))
        table = self._sections[".symtab"]
        self._symbols = list(table.iter_symbols())
        # The library reads `st_other` by the host's rules, which lose this bit.
        others = table.data()[5 :: table["sh_entsize"]]
        self.entries = {
            symbol.name: index
            for index, (symbol, other) in enumerate(zip(self._symbols, others, strict=True))
            if symbol["st_info"]["type"] == "STT_FUNC" and other & _ENTRY
        }
        self._numbers: defaultdict[int, dict[int, int]] = defaultdict(dict)
        """For each attribute, its value by the index of a function's symbol."""
        for attribute, value in self._attributes(".nv.info"):
            if attribute in (_FRAME_SIZE, _MIN_STACK_SIZE, _REGCOUNT):
                index, self._numbers[attribute][index] = struct.unpack("<II", value)

    @cached_property
    def variables(self) -> dict[str, Variable]:
        """By symbol. Any in global memory may be written, unless a library or nvcc made it."""
        sections = dict(enumerate(self._names))
        found = {}
        for symbol in self._symbols:
            name, section = symbol.name, sections.get(symbol["st_shndx"], "")
            is_global = section.startswith(".nv.global")
            if symbol["st_info"]["type"] == "STT_OBJECT" and (is_global or section == _CONSTANTS):
                writable = is_global and not (name.startswith(LITERALS) or _LIBRARY.match(name))
                found[name] = Variable(name, symbol["st_size"], writable)
        return found

    def signature(self, symbol: str) -> Signature:
        index, attributes = self.entries[symbol], list(self._attributes(f".nv.info.{symbol}"))
        sizes = {
            attribute: _dim3(value)
            for attribute, value in attributes
            if attribute in (_MAX_THREADS, _REQNTID, _CTA_PER_CLUSTER)
        }
        stack = self._numbers[_MIN_STACK_SIZE].get(index, 0)
        return Signature(
            symbol,
            _parameters(attributes),
            static_shared=self._static_shared(symbol),
            registers=self._numbers[_REGCOUNT].get(index),
            local=self._frames(index) if stack == _UNBOUNDED else stack,
            recursive=stack == _UNBOUNDED,
            max_threads=math.prod(sizes[_MAX_THREADS]) if _MAX_THREADS in sizes else None,
            block=sizes.get(_REQNTID),
            cluster=sizes.get(_CTA_PER_CLUSTER),
        )

    def frame_sizes(self) -> dict[str, int]:
        """The stack that one call of each function takes, by its symbol."""
        return {self._symbols[at].name: size for at, size in self._numbers[_FRAME_SIZE].items()}

    def _static_shared(self, symbol: str) -> int:
        section = self._sections.get(f".nv.shared.{symbol}")
        size: int = 0 if section is None else section["sh_size"]
        return max(size - _RESERVED_SHARED, 0) if self.arch >= 90 else size

    def _frames(self, entry: int) -> int:
        """One frame of the entry, and one of each device function."""
        others = set(self.entries.values()) - {entry}
        return sum(size for at, size in self._numbers[_FRAME_SIZE].items() if at not in others)

    def _attributes(self, section: str) -> Iterator[tuple[int, bytes]]:
        data, position = self._sections[section].data() if section in self._sections else b"", 0
        while position < len(data):
            form, attribute, size = _ATTRIBUTE.unpack_from(data, position)
            position += _ATTRIBUTE.size
            if form == _SIZED_FORMAT:
                yield attribute, data[position : position + size]
                position += size


def _dim3(value: bytes) -> Dim3:
    x, y, z = struct.unpack("<III", value)
    return x, y, z


def _parameters(attributes: list[tuple[int, bytes]]) -> tuple[Parameter, ...]:
    sizes = {}
    for attribute, value in attributes:
        if attribute in (_KPARAM_INFO, _KPARAM_INFO_V2):
            _, ordinal, _, packed = struct.unpack("<IHHI", value)
            sizes[ordinal] = packed >> 18 if attribute == _KPARAM_INFO else packed & 0xFFFF
    return tuple(Parameter(sizes[ordinal]) for ordinal in sorted(sizes))
