"""LLVM IR to native code in this process, by way of a bounded cache on disk."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

_CACHE_LIMIT = 256 << 20
_DIGEST_SIZE = hashlib.sha256().digest_size


@functools.cache
def _host() -> tuple[llvm.Target, str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.set_option("", "-enable-epilogue-vectorization=false")  # a third copy of every loop
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target, llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def _machine(level: int) -> llvm.TargetMachine:
    target, cpu, features = _host()
    return target.create_target_machine(cpu, features, opt=level, jit=True)


def compile_ir(ir: str, level: int = 2) -> bytes:
    """An object file for this CPU. Level 0 is quickest, and 2 vectorizes. LLVM frees the GIL."""
    with (
        _machine(level) as machine,
        llvm.create_context() as context,
        llvm.parse_assembly(ir, context) as module,
        llvm.create_pipeline_tuning_options(speed_level=level) as tuning,
    ):
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        tuning.loop_vectorization = level > 1
        with llvm.create_pass_builder(machine, tuning) as builder:
            passes = builder.getModulePassManager()
            try:
                if not level:
                    passes.add_sroa_pass()
                passes.run(module, builder)
            finally:
                llvm.NewPassManager._dispose(passes)  # llvmlite's `close` inherits the wrong one
                passes.detach()
        return bytes(machine.emit_object(module))


class Library:
    """An object file, loaded. It may call the C library. Its code lives until `close`."""

    def __init__(self, image: bytes) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(0))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(image))
        self._engine.finalize_object()

    def address(self, symbol: str) -> int:
        address: int = self._engine.get_global_value_address(symbol)
        if not address:
            raise KeyError(symbol)
        return address

    def close(self) -> None:
        self._engine.close()


def load_ir(ir: str, cache_dir: Path | None = None) -> Library:
    return Library(cached(cache_dir, ir, lambda: compile_ir(ir)))


def cached(cache_dir: Path | None, key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gave for this key on this CPU. A cache that fails is only a slower one."""
    if cache_dir is None:
        return make()
    identity = "\0".join((llvmlite.__version__, *_host()[1:], key))
    path = cache_dir / "native" / hashlib.sha256(identity.encode(errors="replace")).hexdigest()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        digest, content = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
        if hashlib.sha256(content).digest() == digest:
            path.touch()
            return content
    content = make()
    with contextlib.suppress(OSError):
        _store(path, hashlib.sha256(content).digest() + content)
    return content


def _store(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    except OSError:
        os.unlink(draft)
        raise
    _evict(path.parent)


def _evict(folder: Path) -> None:
    """Keeps the most recently used files that fit."""
    room = _CACHE_LIMIT
    for entry in sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime):
        room -= entry.stat().st_size
        if room < 0:
            os.unlink(entry)
