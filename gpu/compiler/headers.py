"""What a source can include: CUDA's own headers, and stand-ins for those of a host compiler."""

from __future__ import annotations

import importlib.util
import posixpath
import re
from collections.abc import Container, Mapping
from functools import partial
from pathlib import Path

from gpu.compiler.binary import Source
from gpu.errors import Code, Failure

PRELUDE = "__graphreel/prelude.cuh"
_LIBRARY_TYPES = "__graphreel/library_types.cuh"

_INCLUDE = re.compile(r'^([ \t]*#[ \t]*include[ \t]*)([<"])([^>"\n]+)[>"]', re.MULTILINE)
_PART_OF_CURAND = re.compile(r"curand_(discrete2?|lognormal|normal|poisson|uniform)\.h")
"""These compile only in the order in which curand_kernel.h includes them."""
_HOST_HEADER = re.compile(
    r"""
      [a-z_]+                                                  # C++'s own
    | (ctype|dirent|dlfcn|errno|fcntl|fenv|getopt|glob|libgen|locale|malloc|omp|mpi|pthread|sched
      |semaphore|setjmp|signal|stdarg|strings|unistd|wchar|[wW]indows|conio|io|direct|\w*intrin
      |[dD]3[dD]\w*|DirectX\w*|dxgi\w*|Python|cblas|mkl|fftw3|png|zlib|channel_descriptor|curand_mtgp32_host)\.h
    | (cublas|cudnn|cufft|cufile|cusolver|cusparse|cutensor|cupti|nccl|npp|nvblas|nvml|nvjpeg
      |nvTools|NvInfer|cuda_profiler|cudaProfiler|cuda(E?GL|VDPAU)|cuda_(e?gl|vdpau|d3d\d+)_interop
      )\w*\.h
    | helper_(cuda|cuda_drvapi|cusolver|functions|gl|image|string|timer)\.h
    | (sys|arpa|netinet|linux|bits|torch|ATen|c10|pybind11|nanobind|opencv2|boost|GL\w*
      |EGL|X11|SDL2|OpenGL|vulkan|nvtx3|gtest|benchmark|fmt|spdlog|cub/device)/.*
    | thrust/(?!(complex|pair|tuple|functional|version|iterator/counting_iterator)\.h).*
    | cub/util_(allocator|device)\.cuh | cuda/stream_ref
    """,
    re.VERBOSE,
)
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

_CUFFT_TYPES = """
typedef float cufftReal; typedef double cufftDoubleReal;
typedef cuComplex cufftComplex; typedef cuDoubleComplex cufftDoubleComplex;
"""
_CUPY_COMPLEX = """
using thrust::complex;
using thrust::conj; using thrust::arg; using thrust::norm; using thrust::polar;
template <class T> __host__ __device__ T real(const complex<T>& z) { return z.real(); }
template <class T> __host__ __device__ T imag(const complex<T>& z) { return z.imag(); }
"""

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
        _LIBRARY_TYPES: _including("cuda_fp16.h", "cuda_bf16.h", "cuComplex.h") + _CUFFT_TYPES,
        "cupy/complex.cuh": _including("thrust/complex.h") + _CUPY_COMPLEX,
        "cupy/carray.cuh": _including("cuda_fp16.h") + "typedef __half float16;\n",
        "cupy/math_constants.h": _including("math_constants.h"),
        "cupy/cuda_workaround.h": _including("type_traits", "limits", "tuple"),
        # The real one also has the device-wide algorithms, which only host code can call.
        "cub/cub.cuh": _including(
            *(
                f"cub/{scope}/{scope}_{name}.cuh"
                for scope, names in _CUB.items()
                for name in names.split()
            )
        ),
    }


def is_host_header(name: str) -> bool:
    """Whether it is a system's or a library's, and has nothing that NVRTC could compile."""
    return bool(_HOST_HEADER.fullmatch(name))


def in_place_of(name: str) -> str:
    """The line that stands for a header which is left out. Some bring device types along."""
    library = re.match(r"cu(blas|dnn|fft|solver|sparse)|(torch|ATen|c10|cub)/", name)
    return f"#include <{_LIBRARY_TYPES}>" if library else ""


def user_files(source: Source) -> dict[str, str]:
    files = {**source.headers, source.file: source.text}
    return {name: text.removeprefix("\ufeff") for name, text in files.items()}


def resolve_include(file: str, name: str, files: Container[str]) -> str | None:
    """Which of `files` an `#include` in `file` means: first the one beside it."""
    beside = posixpath.normpath(posixpath.join(posixpath.dirname(file), name))
    candidates = beside, posixpath.normpath(name), re.sub(r"^(\.\./)+", "", beside)
    return next((each for each in candidates if each in files), None)


def adapted_to_nvrtc(files: Mapping[str, str]) -> dict[str, str]:
    """The user's files, with every line in its place."""

    def resolve(file: str, include: re.Match[str]) -> str:
        # NVRTC finds a header in memory by its exact name, never beside the including file.
        name = resolve_include(file if include[2] == '"' else "", include[3], files)
        if not name and _PART_OF_CURAND.fullmatch(include[3]):
            name = "curand_kernel.h"
        return f'{include[1]}"{name}"' if name else include[0]

    return {
        name: _INCLUDE.sub(partial(resolve, name), _LONG_TYPEDEF.sub("", text))
        for name, text in files.items()
    }


def _including(*names: str) -> str:
    return "".join(f"#include <{name}>\n" for name in names)
