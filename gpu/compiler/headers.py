"""What a source can include: CUDA's own headers, and stand-ins for those of a host compiler."""

from __future__ import annotations

import importlib.util
import posixpath
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from gpu.errors import Code, Failure

PRELUDE = "__graphreel/prelude.cuh"

_QUOTED_INCLUDE = re.compile(r'^([ \t]*#[ \t]*include[ \t]*)"([^"\n]+)"', re.MULTILINE)
_LONG_TYPEDEF = re.compile(
    r"\btypedef +(signed +)?long +(int +)?int64_t *;"
    r"|\btypedef +unsigned +long +(int +)?uint64_t *;"
)
"""Harmless repeats under nvcc, but here these types are `long long`."""

_COVERED_BY_PRELUDE = """
    assert.h float.h inttypes.h limits.h math.h memory.h stdbool.h stddef.h stdint.h stdio.h
    stdlib.h string.h time.h sys/types.h cassert cfloat cinttypes climits cmath cstddef cstdint
    cstdio cstdlib cstring ctime new
"""
_HOST_ONLY = """
    chrono fstream iomanip iostream map memory random set sstream stdexcept string typeinfo
    unordered_map vector
"""
"""Empty, so that a header which host code shares may include them."""

_FROM_LIBCUDACXX = """
    array bit complex concepts functional initializer_list iterator limits numeric optional span
    tuple type_traits utility variant
"""
_AS_STD = "namespace std { using namespace ::cuda::std; }\n"
_ALGORITHMS = "clamp copy copy_n fill fill_n lower_bound max min minmax swap_ranges upper_bound"

_CUB = {
    "block": "adjacent_difference discontinuity exchange histogram load merge_sort radix_rank "
    "radix_sort reduce run_length_decode scan shuffle store",
    "warp": "exchange load merge_sort reduce scan store",
    "thread": "load operators reduce scan search store",
}


def cuda_include_folder() -> Path:
    package = importlib.util.find_spec("nvidia")
    for root in (package and package.submodule_search_locations) or ():
        if (folder := Path(root, "cu13", "include")).is_dir():
            return folder.resolve()
    raise Failure(
        Code.PtxGeneration,
        "CUDA's headers are not installed",
        hint="Install graphreel-server again, with its dependencies.",
    )


def stand_in_headers() -> dict[str, str]:
    """Their text by name. They hide files of the same name."""
    return {
        PRELUDE: Path(__file__).with_name("prelude.cuh").read_text(),
        **dict.fromkeys((_COVERED_BY_PRELUDE + _HOST_ONLY).split(), "\n"),
        **{name: _including(f"cuda/std/{name}") + _AS_STD for name in _FROM_LIBCUDACXX.split()},
        "algorithm": _including(*(f"cuda/std/__algorithm/{name}.h" for name in _ALGORITHMS.split()))
        + _AS_STD,
        # The real one also has the device-wide algorithms, which only host code can call.
        "cub/cub.cuh": _including(
            *(
                f"cub/{scope}/{scope}_{name}.cuh"
                for scope, names in _CUB.items()
                for name in names.split()
            )
        ),
    }


def adapted_to_nvrtc(files: Mapping[str, str]) -> dict[str, str]:
    """The user's files, with every line in its place."""

    def resolve(folder: str, include: re.Match[str]) -> str:
        # NVRTC finds a header in memory by its exact name, never beside the including file.
        name = posixpath.normpath(posixpath.join(folder, include[2]))
        return f'{include[1]}"{name}"' if name in files else include[0]

    return {
        name: _QUOTED_INCLUDE.sub(
            partial(resolve, posixpath.dirname(name)), _LONG_TYPEDEF.sub("", text)
        )
        for name, text in files.items()
    }


def _including(*names: str) -> str:
    return "".join(f"#include <{name}>\n" for name in names)
