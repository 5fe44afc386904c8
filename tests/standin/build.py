"""Builds a `libcuda.so.1` that answers with software devices, so that the NVIDIA code runs here.

It proves our use of the bindings, not the driver's behaviour.
"""

import json
import os
import subprocess
from pathlib import Path

from tests.harness import ROOT


def _compile(source, library, *extra):
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library]
    subprocess.run(["gcc", *flags, Path(__file__).with_name(source), *extra], check=True)
    return library


def stand_in(folder, **machine):
    """The environment in which a process finds it. `machine` is as for `functions.Machine`."""
    folder.mkdir(parents=True, exist_ok=True)
    machine["cache_dir"] = os.environ.get("GRAPHREEL_CACHE_DIR", str(folder))
    boot = (
        f"__import__('sys').path.append({str(ROOT)!r}); "
        f"__import__('tests.standin.libraries').standin.libraries.install(**{machine!r})"
    )
    driver = _compile("libcuda.c", folder / "libcuda.so.1", f"-DBOOT={json.dumps(boot)}")
    for name in "libcublas.so.13", "libnvidia-ml.so.1":
        _compile("libraries.c", folder / name, driver)
    search = [str(folder), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return {"LD_LIBRARY_PATH": os.pathsep.join(search)}
