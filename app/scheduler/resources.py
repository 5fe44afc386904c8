"""What the workers of one device have in common."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from app.scheduler.fork_server import ForkServerClient
from app.scheduler.host_memory import HostMemory
from app.scheduler.jobs import Environment
from app.scheduler.replay_channel import ReplayChannel
from app.settings import Settings
from gpu.errors import Failure


@dataclass(frozen=True)
class Resources:
    settings: Settings
    environment: Environment
    forks: ForkServerClient
    host: HostMemory
    relieve: Callable[[], Awaitable[None]]
    """Evicts all that is idle in any of them."""
    on_device_fault: Callable[[Failure], None]
    channels: set[ReplayChannel] = field(default_factory=set)
    """Of those that are alive."""
