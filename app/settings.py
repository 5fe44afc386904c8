"""Every setting of the server. Each is a flag of `graphreel serve` and a GRAPHREEL_* variable."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, ByteSize, Field, SecretStr
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict


def _user_folder(variable: str, default: str) -> Path:
    # Path.home() raises in a container whose user has no name.
    return Path(os.environ.get(variable) or os.path.expanduser(f"~/{default}"), "graphreel")


_COMMAS = BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)
Count = Annotated[int, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0)]
Bytes = Annotated[ByteSize, Field(gt=0)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="GRAPHREEL_", env_ignore_empty=True, use_attribute_docstrings=True
    )

    host: str = "127.0.0.1"
    """The address to listen on. Anything but loopback needs a token."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """The port to listen on; 0 picks a free one."""
    data_dir: Path = Field(default_factory=lambda: _user_folder("XDG_DATA_HOME", ".local/share"))
    """Where the SQLite database, the blobs and the state of open sessions are kept."""
    cache_dir: Path = Field(default_factory=lambda: _user_folder("XDG_CACHE_HOME", ".cache"))
    """Where compiled code is kept. Safe to delete, and to share between servers."""
    database: SecretStr | None = None
    """A postgresql:// URL, in place of SQLite."""
    blob_dir: Path | None = None
    """Where blobs are kept, in place of the data directory. Replicas share it."""
    advertise: str | None = None
    """The URL at which other replicas reach this one."""
    device: Annotated[list[str], NoDecode, _COMMAS] = ["auto"]
    """auto, cuda, software, or a GPU's index, UUID or PCI id. Repeatable."""
    load: Annotated[list[Path], NoDecode, _COMMAS] = []
    """A pipeline file, or a folder of them, to serve from the start. Repeatable."""

    token: SecretStr | None = None
    """The bearer token. Only a variable, since any user can read a command line."""
    token_file: Path | None = None
    """A file that holds the bearer token."""
    allow_faults: bool = False
    """Serve /v1/faults, which makes driver calls fail on purpose."""
    allow_unconfined: bool = False
    """Serve with a token even where the kernel lacks Landlock to confine the compiler."""
    shake: bool = False
    """For tests: junk in memory before each replay, and branches in shuffled order."""

    memory_limit: Bytes | None = None
    """Device memory that pipelines may use, per device."""
    pinned_limit: Bytes = ByteSize(8 << 30)
    """Host memory for staging and state."""
    cache_limit: Bytes = ByteSize(1 << 30)
    """Disk space for NVRTC's output. The software device keeps up to 256 MiB more."""
    max_graphs: Count = 512
    """Instantiated graphs kept per device."""
    max_cached_nodes: Count = 1_000_000
    """Nodes of those graphs together."""
    max_nodes: Count = 100_000
    """Nodes of one graph, after unrolling."""
    max_depth: Count = 8
    """How deep steps may nest."""
    max_body: Bytes = ByteSize(256 << 20)
    """A binary body, after inflating."""
    max_json: Bytes = ByteSize(32 << 20)
    """A JSON body or reply."""
    max_blob: Bytes = ByteSize(16 << 30)
    """One blob."""
    max_in_flight: Bytes = ByteSize(1 << 30)
    """Bodies being read or held, and replies not yet sent, together."""
    max_queue: Count = 1024
    """Replays waiting or running."""
    max_connections: Count = 4096
    """Open connections."""
    max_sessions: Count = 1024
    """Sessions of one pipeline."""
    max_failures: Count = 100_000
    """Failures kept."""

    replay_timeout: Seconds = 30
    """Seconds that one replay may run."""
    compile_timeout: Seconds = 60
    """Seconds that one compile, module load or capture may take."""
    compile_memory: Bytes = ByteSize(4 << 30)
    """Memory that all compiles may use together."""
    client_timeout: Seconds = 30
    """Seconds that a client may stall while sending or receiving."""
    drain_timeout: Seconds = 30
    """Seconds that SIGTERM waits for requests in progress."""
    sequence_timeout: Seconds = 600
    """Seconds after which an idle sequence of the inference protocol ends."""
    lease: Seconds = 5
    """Seconds that replicas wait before they take over the state of a silent one."""
