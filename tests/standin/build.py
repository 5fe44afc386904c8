"""Builds a `libcuda.so.1` that answers with software devices, so that the NVIDIA code runs here.

It proves our use of the bindings, not the driver's behaviour.
"""

import json
import os
import subprocess
from pathlib import Path

from tests.harness import ROOT


def stand_in(folder, **machine):
    """The environment in which a process finds it. `machine` is as for `functions.Machine`."""
    folder.mkdir(parents=True, exist_ok=True)
    machine["cache_dir"] = os.environ.get("GRAPHREEL_CACHE_DIR", str(folder))
    boot = (
        f"__import__('sys').path.append({str(ROOT)!r}); "
        f"__import__('tests.standin.functions').standin.functions.install(**{machine!r})"
    )
    source, library = Path(__file__).with_name("libcuda.c"), folder / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-DBOOT={json.dumps(boot)}"]
    subprocess.run(["gcc", *flags, "-o", library, source], check=True)
    search = [str(folder), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return {"LD_LIBRARY_PATH": os.pathsep.join(search)}
