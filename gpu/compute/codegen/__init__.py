"""Writes stages as CUDA C++ and launches, on top of the templates in `device/`.

runs, writer   the code for a run of elements, and a kernel's parameters
elementwise, rows, products, attention, one_block   the body and the launch of each kind of kernel
module         the source text
"""
