"""The software device: runs PTX natively, behind a strict model of the CUDA driver."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpu.driver.interface import DeviceInfo, LaunchLimits
from gpu.software.command_buffer import CORES

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Card(NamedTuple):
    multiprocessors: int
    limits: LaunchLimits


def _card(count: int, threads: int, blocks: int, kibibytes: int, reserved: int = 1) -> Card:
    limits = LaunchLimits(
        shared_opt_in=kibibytes - reserved << 10,
        multiprocessor_threads=threads,
        multiprocessor_blocks=blocks,
        multiprocessor_shared=kibibytes << 10,
    )
    return Card(count, limits)


CARDS = {
    75: _card(40, 1024, 16, 64, reserved=0),  # T4
    80: _card(108, 2048, 32, 164),  # A100
    86: _card(72, 1536, 16, 100),  # A10
    89: _card(58, 1536, 24, 100),  # L4
    90: _card(132, 2048, 32, 228),  # H100
}
"""What the software device can pass for, by architecture."""


def describe_software_device(
    ordinal: int, arch: int = 90, *, checks_bounds: bool = True
) -> DeviceInfo:
    """It has a card's launch limits, and half of the memory that this process may use."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            memory = min(memory, int(Path(limit).read_text()))
    return DeviceInfo(
        kind="software",
        ordinal=ordinal,
        name="graphreel software device",
        uuid=f"50f70000-0000-4000-8000-{ordinal:012x}",
        pci=None,
        memory=memory // 2,
        arch=arch,
        limits=CARDS[arch].limits,
        multiprocessors=CARDS[arch].multiprocessors,
        resident_threads=CORES * LaunchLimits.block_threads,
        checks_bounds=checks_bounds,
    )
