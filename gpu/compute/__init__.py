"""Turns `compute` steps into the kernels of one generated CUDA C++ module, and calls of cuBLAS.

syntax      text -> statements
evaluate    statements -> lazy `values`, by NumPy's rules (`views`, `functions`)
assignment  values -> tasks: what must be stored, and in which order (`trace`)
scheduling  tasks -> tasks that move less memory (`attention`, `narrow`, `sweeps`)
fusion      tasks -> `kernels` of scalar `terms`, which become `stages`
launches    stages -> steps: in one block (`merging`), as a product (`forms`, `library`), or alone
codegen     the source text, on top of the templates in `device/`
lowering    runs all of that over a pipeline, and places temporaries (`scratch`)
"""

from gpu.compute.lowering import lower

__all__ = ["lower"]
