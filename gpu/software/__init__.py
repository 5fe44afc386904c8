"""The software device: runs PTX natively, behind a strict model of the CUDA driver."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from gpu.driver.interface import DeviceInfo

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def describe_software_device(ordinal: int) -> DeviceInfo:
    """It has an H100's launch limits, and half of the memory that this process may use."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            memory = min(memory, int(Path(limit).read_text()))
    uuid = f"50f70000-0000-4000-8000-{ordinal:012x}"
    return DeviceInfo("software", ordinal, "graphreel software device", uuid, None, memory // 2)
