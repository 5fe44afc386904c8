"""The structs of cuda.h that cross the stand-in, written apart from the bindings' own."""

from ctypes import Structure, c_size_t, c_uint, c_uint64


def fields(kind, names):
    return [(name, kind) for name in names.split()]


class KernelParams(Structure):
    _fields_ = [
        ("function", c_uint64),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        *fields(c_uint64, "params extra kernel context"),
    ]


class CopyEnd(Structure):
    _fields_ = [
        ("origin", c_size_t * 4),
        ("memory_type", c_uint),
        *fields(c_uint64, "host device array reserved pitch height"),
    ]


class CopyParams(Structure):
    _fields_ = [*fields(CopyEnd, "source target"), *fields(c_size_t, "width height depth")]


class FillParams(Structure):
    _fields_ = [
        *fields(c_uint64, "target pitch"),
        *fields(c_uint, "value element_size"),
        *fields(c_size_t, "width height"),
    ]


class ConditionalNodeParams(Structure):
    """CUgraphNodeParams, as a conditional node uses it."""

    _fields_ = [
        ("node_type", c_uint),
        ("reserved", c_uint * 3),
        ("handle", c_uint64),
        *fields(c_uint, "type size"),
        *fields(c_uint64, "bodies context"),
        ("unused", c_uint64 * 26),
    ]


class InstantiateParams(Structure):
    _fields_ = [*fields(c_uint64, "flags upload_stream error_node"), ("result", c_uint)]


class AllocationProperties(Structure):
    _fields_ = [*fields(c_uint, "type handle_types"), ("location", c_uint * 2)]


class LaunchAttribute(Structure):
    _fields_ = [*fields(c_uint, "id padding"), ("value", c_uint * 16)]


class LaunchConfig(Structure):
    _fields_ = [
        *fields(c_uint * 3, "grid block"),
        ("shared", c_uint),
        *fields(c_uint64, "stream attributes"),
        ("count", c_uint),
    ]
