"""The `graphreel` command. Only the chosen subcommand is imported, so that help is instant."""

from __future__ import annotations

import signal
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from importlib import import_module

from gpu.errors import Failure

COMMANDS = {
    "serve": "Serve pipelines over HTTP.",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    parser = ArgumentParser(
        prog="graphreel",
        description="Pipelines of CUDA kernels: captured once, replayed as one graph launch.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in words[:1]:
            module = import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(execute=module.execute, parser=command)
    arguments = parser.parse_args(words or ["--help"])
    try:
        return int(arguments.execute(arguments))
    except Failure as failure:
        print(f"error: {failure}\nhint: {failure.hint}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
