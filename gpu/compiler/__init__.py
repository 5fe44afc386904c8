"""CUDA C++ in; a cubin, its PTX and the signatures of its kernels out."""
