"""graphreel devices"""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from app.cli.flags import add_flags, settings_from
from app.cli.terminal import say
from gpu.devices import select_devices
from gpu.errors import Failure, in_bytes


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print JSON, with launch limits.")
    add_flags(parser, ["device"])


def execute(arguments: Namespace) -> int:
    specs = settings_from(arguments).device
    devices = select_devices(specs)
    if arguments.json:
        print(json.dumps({"devices": [asdict(device) for device in devices]}))
        return 0

    rows = [("INDEX", "KIND", "NAME", "ARCH", "MEMORY", "PCI", "UUID")]
    rows += [
        (str(d.ordinal), d.kind, d.name, f"sm_{d.arch}", in_bytes(d.memory), d.pci or "-", d.uuid)
        for d in devices
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip(), flush=True)

    if "auto" in specs and all(device.kind == "software" for device in devices):
        try:
            select_devices(["cuda"])
        except Failure as why:
            say("note", f"pipelines will run on the CPU, because {why.detail}")
            say("hint", why.hint)
    return 0
