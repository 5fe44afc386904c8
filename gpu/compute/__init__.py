"""Turns `compute` steps into kernel steps of one generated CUDA C++ module.

syntax      text -> statements
evaluate    statements -> lazy `values`, by NumPy's rules (`views`, `functions`)
assignment  values -> tasks: what must be stored, and in which order (`trace`)
fusion      tasks -> `kernels` of scalar `terms`
emit        kernels -> source text and launches, on top of the templates in `device/`
lowering    runs all of that over a pipeline, and places temporaries (`scratch`)
"""

from gpu.compute.lowering import lower

__all__ = ["lower"]
