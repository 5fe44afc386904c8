"""`python -m bench.models [--device cuda] [--race] [WORD ...]`, for the rows with those words.

It prints what each replay is made of. On a GPU, with PyTorch installed, it then times them.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import sys

from bench.models import workloads
from bench.models.imported import imported_rows
from bench.models.inspection import inspect
from bench.models.race import race
from gpu.devices import select_devices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--race", action="store_true", help="time the rows even on a CPU")
    args = parser.parse_args()
    every = [*workloads.rows(), *imported_rows()]
    rows = [row for row in every if all(word in row.name for word in args.words)]
    if not rows:
        parser.error("no row has all of those words")
    device = select_devices([args.device])[0]
    inspect(rows, device)
    if device.kind == "software" and not args.race:
        print("\nThere is no GPU here, so nothing was timed beside PyTorch.")
        return
    if not importlib.util.find_spec("torch"):
        sys.exit("The race needs PyTorch: pip install torch")
    if device.kind == "software":
        print("\nThe times below are a CPU's. They show that the rows run, and nothing of a GPU.")
    if not race(importlib.import_module("torch"), rows, device, args.device):
        sys.exit("Some answers were wrong")


if __name__ == "__main__":
    main()
