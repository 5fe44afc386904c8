"""LLVM IR to native code in this process, by way of a bounded cache on disk."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from gpu.compiler.cache import DiskCache

_CACHE_LIMIT = 256 << 20


@functools.cache
def _host() -> tuple[llvm.Target, str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.set_option("", "-enable-epilogue-vectorization=false")  # a third copy of every loop
    llvm.set_option("", "-sink-common-insts=false")  # merges two plain stores into one scatter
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


@functools.cache
def _cache(cache_dir: Path) -> DiskCache:
    return DiskCache(cache_dir / "native", _CACHE_LIMIT)


def cached(cache_dir: Path | None, key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gave for this key on this CPU."""
    if cache_dir is None:
        return make()
    identity = "\0".join((llvmlite.__version__, *_host()[1:], key))
    digest = hashlib.sha256(identity.encode(errors="replace")).hexdigest()
    content = _cache(cache_dir).get(digest)
    if content is None:
        content = make()
        _cache(cache_dir).put(digest, content)
    return content
