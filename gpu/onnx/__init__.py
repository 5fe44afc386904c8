"""Lowers ONNX models to the values of `compute`, which fuses them with the steps around them.

lowering    an `onnx` step -> statements; afterwards, its weights and outputs -> declarations
rewrites, bags   nodes -> fewer nodes
scope       runs the nodes of a graph, each as one `call` of its entry in `operators`
folding     works out on the host what depends only on dims and constants
ranges      finds the gathers that are slices
constants   weights and folded arrays -> values
"""

from gpu.onnx.lowering import lower
from gpu.onnx.operators import OPERATORS

__all__ = ["OPERATORS", "lower"]
