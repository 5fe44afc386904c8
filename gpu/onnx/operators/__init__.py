"""The operators that are lowered directly. The standard defines many others in terms of these."""

from gpu.onnx.call import Operators
from gpu.onnx.operators import (
    control,
    elementwise,
    images,
    indexing,
    layers,
    quantized,
    recurrent,
    reductions,
    shapes,
    windows,
)

OPERATORS: Operators = {
    **control.OPERATORS,
    **elementwise.OPERATORS,
    **images.OPERATORS,
    **indexing.OPERATORS,
    **layers.OPERATORS,
    **quantized.OPERATORS,
    **recurrent.OPERATORS,
    **reductions.OPERATORS,
    **shapes.OPERATORS,
    **windows.OPERATORS,
}
