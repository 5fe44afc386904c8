"""What the server prints once it listens."""

from __future__ import annotations

import json
import math

import numpy as np

from app.engine.core import Engine
from app.settings import Settings
from gpu.errors import Failure
from gpu.pipeline.program import Program
from gpu.pipeline.sizes import size_of
from gpu.pipeline.types import is_float

_DIM = 3
_MOST_NUMBERS = 32


def banner(settings: Settings, engine: Engine, needs_token: bool) -> str:
    loaded = list(engine.registry.loaded.values())
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    url = f"http://{host}:{settings.port}"
    lines = [f"graphreel is serving on {url}"]
    if "auto" in settings.device and engine.scheduler.devices[0].kind == "software":
        lines.append("No NVIDIA driver is installed: kernels run on the software device.")
    if loaded:
        lines.append(f"Loaded {', '.join(pipeline.name for pipeline in loaded)}.")
    samples = [(p, inputs) for p in loaded if (inputs := _sample_inputs(p.program)) is not None]
    if samples:
        pipeline, inputs = min(samples, key=lambda s: (not s[1], len(str(s[0].stored.document))))
        token = ' -H "Authorization: Bearer $GRAPHREEL_TOKEN"' * needs_token
        body = json.dumps({"inputs": inputs})
        lines += ["Try:", f"  curl {url}/v1/pipelines/{pipeline.name}/replay{token} -d '{body}'"]
    return "\n".join(lines)


def _sample_inputs(program: Program) -> dict[str, object] | None:
    """A few numbers that the pipeline accepts, if there are any that are safe to guess."""
    required = {name: each for name, each in program.inputs.items() if each.default is None}
    if program.state or not all(d.shape and is_float(d.dtype) for d in required.values()):
        return None
    try:
        values = program.placeholders(dict.fromkeys(program.dims, _DIM))
        shapes = {
            name: tuple(size_of(size, values, name) for size in each.shape or ())
            for name, each in required.items()
        }
        layout = program.layout(values)
    except Failure:
        return None
    regions = (*layout.inputs.values(), *layout.outputs.values())
    if sum(math.prod(region.shape) for region in regions) > _MOST_NUMBERS:
        return None
    return {
        name: np.arange(1, math.prod(shape) + 1).reshape(shape).tolist()
        for name, shape in shapes.items()
    }
