"""Installs the oldest versions that the server allows into a folder, to put first on the path.

Where that is the minor version in use anyway, as for NVIDIA's large wheels, it is left out.
"""

import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
wanted = []
for text in project["dependencies"] + project["optional-dependencies"]["postgres"]:
    requirement = Requirement(text)
    used = Version(version(requirement.name))
    for bound in requirement.specifier:
        oldest = Version(bound.version.removesuffix(".*"))
        if bound.operator == ">=" and (oldest.major, oldest.minor) != (used.major, used.minor):
            wanted.append(text.replace(">=", "=="))
install = "-m", "pip", "install", "--quiet", "--upgrade", "--target", sys.argv[1]
subprocess.run([sys.executable, *install, *wanted], check=True)
