"""Reads the members that hold code: the document's own, and those of each of its `modules`."""

from __future__ import annotations

import hashlib

from gpu.compiler.binary import LARGEST_CODE, Cubin, Ptx, Source, Unit
from gpu.compiler.options import check_cpp_name, check_define, check_file_name, check_option
from gpu.errors import Code, Failure, in_bytes
from gpu.pipeline import schema
from gpu.pipeline.declarations import Declarations
from gpu.pipeline.model import OWN_CODE, Module
from gpu.pipeline.problems import did_you_mean
from gpu.pipeline.reading import Item
from gpu.pipeline.stored import Fields
from gpu.pipeline.types import brief

_KINDS = ("source", "ptx", "cubin")


def read_modules(document: Fields, declared: Declarations) -> dict[str, Module]:
    named = document["modules"].members() if "modules" in document else {}
    if len(named) > schema.MAX_MODULES:
        document["modules"].report(f"may have at most {schema.MAX_MODULES} entries")
        named = {}
    modules = {}
    for name, item in named.items():
        if item.is_identifier(name):
            fields = item.fields(schema.MODULE)
            units = _units(fields, file_of(name), declared)
            if isinstance(item.value, dict) and fields.keys().isdisjoint(_KINDS):
                item.report("give 'source', 'ptx' or 'cubin'")
            modules[name] = Module(units, _symbols(fields, units, declared))
    units = _units(document, file_of(OWN_CODE), declared)
    everything = (*units, *(unit for module in modules.values() for unit in module.units))
    return {OWN_CODE: Module(units, _symbols(document, everything, declared)), **modules}


def file_of(module: str) -> str:
    """What diagnostics call a module's source."""
    return f"{module or 'source'}.cu"


def takes_any_name(units: tuple[Unit, ...]) -> bool:
    """Compiled code may have names that are not C++."""
    return not all(isinstance(unit, Source) for unit in units)


def _units(fields: Fields, file: str, declared: Declarations) -> tuple[Unit, ...]:
    """In the order in which a name is looked for."""
    ptx = Ptx(fields["ptx"].text()) if "ptx" in fields else None
    cubin = _cubin(fields["cubin"], declared) if "cubin" in fields else None
    return tuple(unit for unit in (ptx, cubin, _source(fields, file)) if unit is not None)


def _cubin(item: Item, declared: Declarations) -> Cubin:
    if (path := declared.blobs.path(item)) is None:
        return Cubin(b"")
    try:
        if (size := path.stat().st_size) > LARGEST_CODE:
            item.report(f"the blob has {in_bytes(size)}; a cubin may have {in_bytes(LARGEST_CODE)}")
            return Cubin(b"")
        data = path.read_bytes()
    except OSError as error:
        raise Failure(Code.Io, f"could not read the cubin: {error.strerror}") from error
    if f"sha256:{hashlib.sha256(data).hexdigest()}" != item.value:
        raise Failure(Code.Io, f"the blob {item.value} is damaged", hint="Upload it again.")
    return Cubin(data)


def _source(fields: Fields, file: str) -> Source | None:
    if "source" not in fields:
        for key in ("headers", "defines", "options"):
            if key in fields and fields[key].value:
                fields[key].report(f"'{key}' needs 'source'")
        return None
    headers = fields["headers"].members() if "headers" in fields else {}
    defines = fields["defines"].members() if "defines" in fields else {}
    options = fields["options"].elements() if "options" in fields else []
    return Source(
        fields["source"].text(),
        headers={
            name: item.text()
            for name, item in headers.items()
            if item.accept(check_file_name(name))
        },
        defines={name: _define(name, item) for name, item in defines.items()},
        options=tuple(map(_option, options)),
        file=file,
    )


def _define(name: str, item: Item) -> str:
    if isinstance(item.value, int | float):
        text = brief(int(item.value) if isinstance(item.value, bool) else item.value)
    else:
        text = item.string() or ""
    item.accept(check_define(name, text))
    return text


def _option(item: Item) -> str:
    option = item.string()
    if option is not None:
        item.accept(check_option(option))
    return option or ""


def _symbols(fields: Fields, units: tuple[Unit, ...], declared: Declarations) -> dict[str, str]:
    members = fields["symbols"].members() if "symbols" in fields else {}
    fillers = {n: None for n, kind in declared.sections.items() if kind in ("constants", "inputs")}
    if members and not units:
        fields["symbols"].report("'symbols' needs 'source', 'ptx' or 'cubin'")
    for variable, item in members.items():
        if not takes_any_name(units):
            item.accept(check_cpp_name(variable))
        if (name := item.string()) is not None and name not in fillers:
            item.report(f"{brief(name)} is not a constant or an input{did_you_mean(name, fillers)}")
    return {variable: item.value for variable, item in members.items()}
