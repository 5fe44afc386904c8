"""graphreel check"""

from __future__ import annotations

import asyncio
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from app.cli.diagnostics import Diagnostics, report
from app.cli.inputs import add_input_flag, as_declared, read_inputs
from app.cli.local import add_engine_flags, local_service
from app.cli.terminal import say, working
from app.engine.service import Service
from app.wire.files import load_pipeline, pipeline_files
from app.wire.native import NativeForm
from app.wire.replay import Options, ReplayRequest
from gpu.errors import Failure


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", type=Path, metavar="FILE", help="A pipeline file, or a folder of them."
    )
    add_input_flag(parser)
    parser.add_argument(
        "--replay", action="store_true", help="Replay in check mode even with no --input."
    )
    parser.add_argument("--strict", action="store_true", help="Fail on bank conflicts too.")
    add_engine_flags(parser)


def execute(arguments: Namespace) -> int:
    paths = list(pipeline_files(arguments.files))
    if not paths:
        arguments.parser.error("found no .json, .yaml or .yml file to check")
    inputs = read_inputs(arguments.input) if arguments.input or arguments.replay else None

    async def check_all() -> bool:
        async with local_service(arguments) as service:
            return all([await _check(service, path, inputs, arguments.strict) for path in paths])

    return 0 if asyncio.run(check_all()) else 1


async def _check(service: Service, path: Path, inputs: dict[str, Any] | None, strict: bool) -> bool:
    file = pipeline = None
    try:
        with working(f"Building {path}"):
            file = load_pipeline(path)
            pipeline = await service.load(file)
        if inputs is None:
            say("ok", "it is valid and compiles", str(path))
            return True
        with working("Replaying in check mode"):
            inputs = as_declared(inputs, pipeline.program)
            request = ReplayRequest(inputs, Options(mode="check"), None, NativeForm.JSON)
            result = await service.engine.run(pipeline, request)
    except Failure as failure:
        report(failure, file)
        return False
    finally:
        if pipeline:  # Its memory must not count against the next file.
            await service.engine.registry.delete(pipeline.name)

    sys.stdout.write(result.stdout or "")
    diagnostics, passed = Diagnostics(file), True
    for finding in result.findings or ():
        is_error = strict or finding["code"] != "BankConflict"
        diagnostics.report_finding("error" if is_error else "warning", finding)
        passed &= not is_error
    if not result.findings:
        say("ok", "it replays with no findings", str(path))
    return passed
