"""Turns `compute` steps into kernel steps of one generated CUDA C++ module.

syntax      text -> statements
evaluate    statements -> lazy `values`, by NumPy's rules (`elementwise`, `views`, `functions`)
trace       values -> tasks: what must be stored, and in which order
fusion      tasks -> kernels of scalar `terms`
emit        kernels -> source text and launches, on top of the templates in `device/`
lowering    runs all of that over a pipeline
"""

from gpu.compiler.compute.lowering import lower

__all__ = ["lower"]
