"""Turns a kernel of Triton, Numba or Warp into a module and steps of a pipeline document.

It imports none of them: a kernel that is handed in shows that its tool is loaded.
"""

from graphreel.adapters.kernel import Kernel
from graphreel.adapters.numba import from_numba
from graphreel.adapters.tensors import Array
from graphreel.adapters.triton import from_triton
from graphreel.adapters.warp import from_warp

__all__ = ["Array", "Kernel", "from_numba", "from_triton", "from_warp"]
