"""Runs the node tests of the `onnx` package: all, or those whose names match a pattern."""

from __future__ import annotations

import re
import sys
import tempfile

from bench.measure import print_table
from tests.harness import Server
from tests.onnx.node_cases import VERDICTS, plain_cases, run


def main(pattern: str = "") -> int:
    cases = [case for case in plain_cases() if re.search(pattern, case.name)]
    counts = dict.fromkeys(VERDICTS, 0)
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server:
        for name, (verdict, detail) in run(server, cases):
            counts[verdict] += 1
            if verdict != "passed":
                print(f"{name}: {verdict}: {detail}", file=sys.stderr, flush=True)
    header = "Tests", *map(str.capitalize, counts)
    print_table("ONNX node tests on plain tensors", header, [[len(cases), *counts.values()]])
    return int(counts["failed"] + counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
