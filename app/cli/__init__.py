"""The `graphreel` command. Only the chosen subcommand is imported, so that help is instant."""

from __future__ import annotations

import gc
import os
import signal
import sys
from argparse import ArgumentParser
from importlib import import_module
from types import ModuleType

from app import VERSION
from gpu.errors import Code, as_failure

COMMANDS = {
    "serve": "Serve pipelines over HTTP.",
    "run": "Replay a pipeline file once, with no server, and print the reply as JSON.",
    "check": "Validate and compile pipeline files; with --input, also look for races and overruns.",
    "devices": "List the devices, and say why CUDA is not usable if it is not.",
}


def import_quickly(name: str) -> ModuleType:
    """What an import makes lives until exit, so the collector need never look at it."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Or NumPy starts an idle thread a core.
    gc.disable()
    module = import_module(name)
    gc.freeze()
    gc.enable()
    return module


def main() -> int:
    words = sys.argv[1:]
    parser = ArgumentParser(
        prog="graphreel",
        description="Pipelines of CUDA kernels: captured once, replayed as one graph launch.",
    )
    parser.add_argument("--version", action="version", version=f"graphreel {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in words[:1]:
            module = import_quickly(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(execute=module.execute, parser=command)
    arguments = parser.parse_args(words or ["--help"])
    try:
        return int(arguments.execute(arguments))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if (failure := as_failure(error)).code is Code.Internal:
            raise
        from app.cli.diagnostics import report

        report(failure)
        return 1
