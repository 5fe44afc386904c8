"""Finds the devices that users name, and opens them.

Each implementation is imported only when it is used: both are slow to import.
"""

from __future__ import annotations

import ctypes
import logging
import multiprocessing
import os
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple

from gpu.driver.interface import DeviceInfo, Driver, DriverError
from gpu.driver.status import Status, meaning_of, name_of
from gpu.errors import Code, Failure
from gpu.software import CARDS, describe_software_device

PCI_DEVICES = Path("/sys/bus/pci/devices")

_LIBCUDA = "libcuda.so.1"
_OLDEST_DRIVER = 13000
_OLDEST_ARCH = 75
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_NVIDIA = "0x10de"
_VENDORS = {"0x1002": "AMD", "0x1022": "AMD", "0x8086": "Intel"}
_INDEX = re.compile(r"[0-9]{1,9}")
_UUID = re.compile(r"(?:gpu-|mig-)?([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")
_SOFTWARE = re.compile(rf"software(?::sm_({'|'.join(map(str, CARDS))}))?(:unchecked)?")
_PCI = re.compile(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})(?:\.([0-7]))?")
_INIT_HINTS: dict[int, str] = {
    Status.NO_DEVICE: "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device software.",
    Status.STUB_LIBRARY: "Take the toolkit's stubs folder out of LD_LIBRARY_PATH.",
    Status.NOT_SUPPORTED: "It lacks virtual memory management. On a vGPU, enable unified memory.",
    Status.SYSTEM_DRIVER_MISMATCH: "Reboot, or reload the kernel module, after a driver upgrade.",
    Status.COMPAT_NOT_SUPPORTED_ON_DEVICE: "Remove cuda-compat, and install driver 580 or later.",
}


class _Spec(NamedTuple):
    by: Literal["auto", "kind", "ordinal", "uuid", "pci"]
    value: str
    text: str


def select_devices(specs: Sequence[str]) -> list[DeviceInfo]:
    """The devices that `--device` names. Calls cuInit, so the process must not fork afterwards."""
    chosen: list[DeviceInfo] = []
    for spec in [_parse(text) for text in specs]:
        if spec.value == "software" or (spec.by == "auto" and not _driver_is_installed()):
            chosen.append(_software(spec, sum(device.kind == "software" for device in chosen)))
        else:
            _check_vendor(spec)
            chosen += [gpu for gpu in _supported(_gpus_named(spec)) if gpu not in chosen]
    return chosen


def _software(spec: _Spec, ordinal: int) -> DeviceInfo:
    options = _SOFTWARE.fullmatch(spec.text.strip().lower())
    arch, unchecked = options.groups() if options else (None, None)
    return describe_software_device(ordinal, int(arch or 90), checks_bounds=not unchecked)


def _gpus_named(spec: _Spec) -> list[DeviceInfo]:
    if spec.text.strip().lower().startswith("mig-") and _VISIBLE not in os.environ:
        # CUDA shows a process the instance that it names before cuInit, so each needs its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            gpus = process.submit(_list_instance, f"MIG-{spec.value}").result()
    else:
        gpus = _list_gpus()
    return [gpus[at] for at in _find(spec, gpus)]


def _list_instance(uuid: str) -> list[DeviceInfo]:
    os.environ[_VISIBLE] = uuid
    try:
        return _list_gpus()
    except Failure as failure:
        if failure.cuda and failure.cuda["code"] in (Status.NO_DEVICE, Status.INVALID_DEVICE):
            return []
        raise


def _supported(gpus: list[DeviceInfo]) -> list[DeviceInfo]:
    """Leaves out the cards that CUDA 13 cannot compile for, unless there is no other."""
    usable = [gpu for gpu in gpus if gpu.arch >= _OLDEST_ARCH]
    for gpu in gpus:
        if gpu not in usable:
            why = f"GPU {gpu.ordinal} ({gpu.name}) is sm_{gpu.arch}, older than sm_{_OLDEST_ARCH}"
            if not usable:
                hint = "Use a card of 2018 (Turing) or later, or --device software."
                raise Failure(Code.DeviceInit, why, hint=hint)
            logging.getLogger("graphreel").warning("%s, and is left out", why)
    return usable


def find_device(spec: str, devices: Sequence[DeviceInfo]) -> list[int]:
    """The positions in `devices` of those that a pipeline's `device` names."""
    return _find(_parse(spec), devices)


def open_device(
    info: DeviceInfo, *, cache_dir: Path, shuffle: bool = False, checking: bool = False
) -> Driver:
    """`shuffle` runs a graph's branches in random order, and `checking` collects findings.

    Only the software device can do either.
    """
    if info.kind == "software":
        from gpu.software.device import SoftwareDevice

        return SoftwareDevice(info, cache_dir=cache_dir, shuffle=shuffle, checking=checking)
    from gpu.driver.nvidia import NvidiaDevice

    try:
        return NvidiaDevice(info)
    except DriverError as error:
        raise _device_failure(Code.DeviceInit, f"{info.name} did not open", error) from error


def preload(kinds: Iterable[str]) -> None:
    """Does the slow part of `open_device` that is safe before a fork: no cuInit, no threads."""
    for kind in set(kinds):
        if kind == "software":
            from gpu.software.device import warm_up

            warm_up()
        else:
            import gpu.driver.nvidia  # noqa: F401


def _parse(text: str) -> _Spec:
    word = text.strip().lower()
    if word == "auto":
        return _Spec("auto", word, text)
    if word == "cuda" or _SOFTWARE.fullmatch(word):
        return _Spec("kind", word.partition(":")[0], text)
    if _INDEX.fullmatch(word):
        return _Spec("ordinal", str(int(word)), text)
    if match := _UUID.fullmatch(word):
        return _Spec("uuid", match[1], text)
    if match := _PCI.fullmatch(word):
        domain, bus, slot, function = (int(part or "0", 16) for part in match.groups())
        return _Spec("pci", f"{domain:04x}:{bus:02x}:{slot:02x}.{function}", text)
    raise Failure(Code.InvalidId, f"{text[:80]!r} is not a device index, a UUID or a PCI id")


def _find(spec: _Spec, devices: Sequence[DeviceInfo]) -> list[int]:
    # An index counts GPUs, as it does for nvidia-smi; where there is none, software devices.
    indexed = "cuda" if any(device.kind == "cuda" for device in devices) else "software"

    def names(device: DeviceInfo) -> Iterable[str]:
        yield from ("auto", device.kind, _parse(device.uuid).value)
        if device.pci:
            yield _parse(device.pci).value
        if device.kind == indexed:
            yield str(device.ordinal)

    if found := [at for at, device in enumerate(devices) if spec.value in names(device)]:
        return found
    _check_vendor(spec)
    present = ", ".join(f"{device.ordinal} ({device.name})" for device in devices)
    raise Failure(
        Code.DeviceNotFound,
        f"no device is {spec.text!r}; the devices are: {present or 'none'}",
        index=int(spec.value) if spec.by == "ordinal" else None,
        count=len(devices),
    )


def _check_vendor(spec: _Spec) -> None:
    if spec.by != "pci":
        return
    try:
        number = (PCI_DEVICES / spec.value / "vendor").read_text().strip()
    except OSError:
        return
    if number != _NVIDIA:
        vendor = _VENDORS.get(number, number)
        detail = f"the vendor of the card at {spec.value} is {vendor}, not NVIDIA"
        raise Failure(Code.UnsupportedVendor, detail, vendor=vendor)


def _driver_is_installed() -> bool:
    try:
        ctypes.CDLL(_LIBCUDA)
    except OSError as error:
        # The loader gives a path for a library that it found, and names a missing dependency.
        if str(error).startswith(f"{_LIBCUDA}: cannot open shared object file: No such file"):
            return False
        raise Failure(Code.CudaNotAvailable, f"the NVIDIA driver does not load: {error}") from error
    return True


def _list_gpus() -> list[DeviceInfo]:
    if not _driver_is_installed():
        raise Failure(Code.CudaNotAvailable, f"no NVIDIA driver is installed: no {_LIBCUDA}")
    from gpu.driver import nvidia

    try:
        version = nvidia.driver_version()
        if version < _OLDEST_DRIVER:
            supported = f"{version // 1000}.{version % 1000 // 10}"
            detail = f"the NVIDIA driver supports CUDA {supported}, and graphreel needs 13.0"
            raise Failure(Code.CudaNotAvailable, detail)
        return nvidia.list_gpus()
    except DriverError as error:
        code = Code.CudaNotAvailable if error.status in _INIT_HINTS else Code.DeviceInit
        raise _device_failure(code, "the NVIDIA driver is not usable", error) from error
    except RuntimeError as error:  # From the bindings, for a library that lacks a function.
        raise Failure(Code.CudaNotAvailable, f"the NVIDIA driver is not usable: {error}") from error


def _device_failure(code: Code, what: str, error: DriverError) -> Failure:
    name = name_of(error.status)
    return Failure(
        code,
        f"{what}: {meaning_of(error.status)} ({error.call} returned {name})",
        hint=_INIT_HINTS.get(error.status),
        cuda={"code": error.status, "name": name, "call": error.call},
    )
