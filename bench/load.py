"""Steady load on a server, from wrk."""

from __future__ import annotations

import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

# Sends the requests of a file in turn. With only one, wrk does not call into Lua at all.
SCRIPT = """
function init(args)
  local file = io.open(args[1], "rb")
  wrk.method, wrk.body = "POST", file:read("*a")
  for line in io.lines(args[2]) do
    local name, value = line:match("(.-): (.*)")
    wrk.headers[name] = value
  end
  wrk.path = args[3]
  if #args > 3 then
    local all, turn = {}, 0
    for i = 3, #args do all[#all + 1] = wrk.format(nil, args[i]) end
    request = function() turn = turn % #all + 1 return all[turn] end
  end
end

function done(summary, latency)
  local e = summary.errors
  print(summary.requests, summary.duration, latency:percentile(99), latency.max,
        e.connect + e.read + e.write + e.status + e.timeout)
end
"""


class Request(NamedTuple):
    url: str
    paths: Sequence[str]
    headers: Mapping[str, str]
    body: bytes


class Reading(NamedTuple):
    rate: float
    """Requests a second."""
    p99: float
    longest: float


def run_load(request: Request, connections: int, seconds: int) -> Reading:
    """Raises if any request fails."""
    if not shutil.which("wrk"):
        raise SystemExit("This benchmark needs wrk: apt install wrk")
    with tempfile.TemporaryDirectory() as folder:
        script, body, headers = (Path(folder, name) for name in ("load.lua", "body", "headers"))
        script.write_text(SCRIPT)
        body.write_bytes(request.body)
        headers.write_text("".join(f"{k}: {v}\n" for k, v in request.headers.items()))
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=20s"]
        command += [f"-s{script}", request.url, "--", str(body), str(headers), *request.paths]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    count, duration, p99, longest, errors = map(float, output.splitlines()[-1].split())
    if errors or not count:
        raise RuntimeError(f"{request.paths[0]} failed under load:\n{output}")
    return Reading(count / duration * 1e6, p99 / 1e6, longest / 1e6)
