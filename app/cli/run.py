"""graphreel run"""

from __future__ import annotations

import asyncio
import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from urllib.parse import quote

import numpy as np
from msgspec.structs import replace

from app.cli.diagnostics import report
from app.cli.inputs import add_input_flag, as_declared, read_inputs
from app.cli.local import add_engine_flags, local_service
from app.cli.profile import print_profile
from app.cli.terminal import working
from app.wire.documents import write_document
from app.wire.files import load_pipeline
from app.wire.native import NativeForm, reply_json
from app.wire.pipeline_file import PipelineFile
from app.wire.replay import MODES, Options, ReplayRequest, Result, check_option
from gpu.errors import Code, Failure
from gpu.pipeline.types import BFLOAT16


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="A pipeline, as JSON or YAML, or an ONNX model."
    )
    add_input_flag(parser)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="DIR", help="Write each output to DIR/NAME.npy."
    )
    parser.add_argument(
        "--outputs",
        type=lambda names: tuple(names.split(",")),
        metavar="A,B",
        help="Only these outputs; in eager mode, buffers too.",
    )
    parser.add_argument(
        "--mode",
        choices=MODES,
        default="graph",
        help="eager and check also give the kernels' printf text; profile prints a table of the "
        "steps' times to standard error. Default: graph",
    )
    parser.add_argument(
        "--launches", type=int, default=1, metavar="N", help="Replay N times, and give the last."
    )
    add_engine_flags(parser)


def execute(arguments: Namespace) -> int:
    file = None
    try:
        inputs = read_inputs(arguments.input)
        file = load_pipeline(arguments.file)
        result = asyncio.run(_replay(file, inputs, arguments))
        reply = _save(result, arguments.output) if arguments.output else reply_json(result)
    except Failure as failure:
        report(failure, file)
        if not sys.stdout.isatty():  # A program that reads the reply gets the problem instead.
            print(write_document(failure.problem()).decode())
        return 1
    if result.profile is not None:
        print_profile(result.profile)
    sys.stdout.buffer.writelines([reply, b"\n"])
    return 0


async def _replay(file: PipelineFile, inputs: dict[str, object], arguments: Namespace) -> Result:
    options = Options(mode=arguments.mode, launches=check_option("launches", arguments.launches))
    async with local_service(arguments) as service:
        with working(f"Building {file.path}"):
            pipeline = await service.load(file)
        with working("Replaying"):
            inputs = as_declared(inputs, pipeline.program)
            request = ReplayRequest(inputs, options, arguments.outputs, NativeForm.JSON)
            return await service.engine.run(pipeline, request)


def _save(result: Result, folder: Path) -> bytes:
    """Returns the reply, with each output's path in place of its values."""
    paths = {name: folder / f"{quote(name, safe='')}.npy" for name in result.outputs}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, array in result.outputs.items():
            np.save(paths[name], array.astype(np.float32) if array.dtype == BFLOAT16 else array)
    except OSError as error:
        detail = f"could not write to {folder}: {error.strerror or error}"
        raise Failure(Code.Io, detail, hint="Give --output a folder that you can write.") from error
    reply = json.loads(reply_json(replace(result, outputs={})))
    return write_document(reply | {"outputs": paths})
