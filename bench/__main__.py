"""Runs the benchmarks one after another, each in a process of its own: all, or those named."""

import subprocess
import sys

BENCHMARKS = (
    "serving",
    "gpu",
    "models",
    "onnx_nodes",
    "sessions",
    "faults",
    "programs",
    "fusion",
    "software",
    "tools",
)

if __name__ == "__main__":
    failed = [
        name
        for name in sys.argv[1:] or BENCHMARKS
        if subprocess.run([sys.executable, "-m", f"bench.{name}"]).returncode
    ]
    sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)
