"""What runs between a kernel's regions: the block scheduler, and operations on whole warps.

It is written in a subset of Python that `translate` turns into LLVM IR, so it needs neither a C
compiler nor the GIL.
"""
