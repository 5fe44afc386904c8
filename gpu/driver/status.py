"""Every CUresult, by name and with its meaning. Needs no driver."""

from __future__ import annotations

from enum import IntEnum

_PREFIX = "CUDA_ERROR_"


class Status(IntEnum):
    meaning: str

    def __new__(cls, value: int, meaning: str = "") -> Status:
        member = int.__new__(cls, value)
        member._value_ = value
        member.meaning = meaning
        return member

    SUCCESS = 0, "the call succeeded"
    INVALID_VALUE = 1, "an argument is out of range"
    OUT_OF_MEMORY = 2, "there is not enough memory"
    NOT_INITIALIZED = 3, "the driver is not initialised in this process"
    DEINITIALIZED = 4, "the driver is shutting down"
    PROFILER_DISABLED = 5, "an outside tool has disabled the profiler"
    PROFILER_NOT_INITIALIZED = 6, "the profiler is not initialised"
    PROFILER_ALREADY_STARTED = 7, "the profiler is already running"
    PROFILER_ALREADY_STOPPED = 8, "the profiler is already stopped"
    STUB_LIBRARY = 34, "the libcuda that was loaded is the toolkit's stub, not a driver"
    CALL_REQUIRES_NEWER_DRIVER = 36, "the call needs a newer driver"
    DEVICE_UNAVAILABLE = 46, "the device is busy, or its compute mode forbids its use"
    MULTICAST_RESOURCE_FULL = 47, "the multicast resources are used up"
    NO_DEVICE = 100, "the driver sees no GPU"
    INVALID_DEVICE = 101, "there is no such device"
    DEVICE_NOT_LICENSED = 102, "the device lacks a vGPU licence"
    INVALID_IMAGE = 200, "the module image is not valid"
    INVALID_CONTEXT = 201, "the thread has no valid context"
    CONTEXT_ALREADY_CURRENT = 202, "the context is already current"
    MAP_FAILED = 205, "mapping or registering memory failed"
    UNMAP_FAILED = 206, "unmapping or unregistering memory failed"
    ARRAY_IS_MAPPED = 207, "the array is still mapped"
    ALREADY_MAPPED = 208, "the resource is already mapped"
    NO_BINARY_FOR_GPU = 209, "the module has no code for this GPU"
    ALREADY_ACQUIRED = 210, "the resource is already acquired"
    NOT_MAPPED = 211, "the resource is not mapped"
    NOT_MAPPED_AS_ARRAY = 212, "the resource is not mapped as an array"
    NOT_MAPPED_AS_POINTER = 213, "the resource is not mapped as a pointer"
    ECC_UNCORRECTABLE = 214, "the GPU's memory had an uncorrectable error"
    UNSUPPORTED_LIMIT = 215, "the device does not have that limit"
    CONTEXT_ALREADY_IN_USE = 216, "another thread holds the context"
    PEER_ACCESS_UNSUPPORTED = 217, "these devices cannot reach each other's memory"
    INVALID_PTX = 218, "the PTX does not compile"
    INVALID_GRAPHICS_CONTEXT = 219, "the graphics context is not valid"
    NVLINK_UNCORRECTABLE = 220, "an NVLink had an uncorrectable error"
    JIT_COMPILER_NOT_FOUND = 221, "the driver's PTX compiler is missing"
    UNSUPPORTED_PTX_VERSION = 222, "the PTX is newer than the driver"
    JIT_COMPILATION_DISABLED = 223, "compiling PTX is turned off"
    UNSUPPORTED_EXEC_AFFINITY = 224, "the device lacks that execution affinity"
    UNSUPPORTED_DEVSIDE_SYNC = 225, "the PTX synchronizes the device from a kernel"
    CONTAINED = 226, "the GPU contained a hardware error"
    INSUFFICIENT_LOADER_VERSION = 227, "the loader is too old for the module"
    INVALID_SOURCE = 300, "the kernel source is not valid"
    FILE_NOT_FOUND = 301, "a file was not found"
    SHARED_OBJECT_SYMBOL_NOT_FOUND = 302, "a symbol of a shared library was not found"
    SHARED_OBJECT_INIT_FAILED = 303, "a shared library failed to initialise"
    OPERATING_SYSTEM = 304, "a call to the operating system failed"
    INVALID_HANDLE = 400, "a handle is not valid"
    ILLEGAL_STATE = 401, "the resource is in the wrong state for this call"
    LOSSY_QUERY = 402, "the answer would leave out information"
    NOT_FOUND = 500, "no symbol has that name"
    NOT_READY = 600, "the work has not finished yet"
    ILLEGAL_ADDRESS = 700, "a kernel used an address that is not its to use"
    LAUNCH_OUT_OF_RESOURCES = 701, "the launch needs too many registers or arguments"
    LAUNCH_TIMEOUT = 702, "the watchdog stopped a kernel that ran too long"
    LAUNCH_INCOMPATIBLE_TEXTURING = 703, "the launch uses an incompatible texturing mode"
    PEER_ACCESS_ALREADY_ENABLED = 704, "peer access is already on"
    PEER_ACCESS_NOT_ENABLED = 705, "peer access is off"
    PRIMARY_CONTEXT_ACTIVE = 708, "the primary context is already active"
    CONTEXT_IS_DESTROYED = 709, "the context was destroyed"
    ASSERT = 710, "an assert failed in a kernel"
    TOO_MANY_PEERS = 711, "there are too many peers"
    HOST_MEMORY_ALREADY_REGISTERED = 712, "the host memory is already registered"
    HOST_MEMORY_NOT_REGISTERED = 713, "the host memory is not registered"
    HARDWARE_STACK_ERROR = 714, "a kernel overflowed or corrupted its stack"
    ILLEGAL_INSTRUCTION = 715, "a kernel ran an illegal instruction"
    MISALIGNED_ADDRESS = 716, "a kernel used a misaligned address"
    INVALID_ADDRESS_SPACE = 717, "a kernel used an address of the wrong memory space"
    INVALID_PC = 718, "a kernel jumped to an invalid address"
    LAUNCH_FAILED = 719, "a kernel trapped or raised an exception"
    COOPERATIVE_LAUNCH_TOO_LARGE = 720, "the cooperative grid is too large to be resident"
    TENSOR_MEMORY_LEAK = 721, "a kernel ended without freeing its tensor memory"
    NOT_PERMITTED = 800, "the operation is not permitted"
    NOT_SUPPORTED = 801, "this device or system does not support the operation"
    SYSTEM_NOT_READY = (
        802,
        "the system is not ready; a daemon such as the fabric manager may be down",
    )
    SYSTEM_DRIVER_MISMATCH = 803, "libcuda and the kernel module are of different versions"
    COMPAT_NOT_SUPPORTED_ON_DEVICE = 804, "this GPU cannot use a forward-compatibility driver"
    MPS_CONNECTION_FAILED = 805, "the MPS server cannot be reached"
    MPS_RPC_FAILURE = 806, "a call to the MPS server failed"
    MPS_SERVER_NOT_READY = 807, "the MPS server is not ready"
    MPS_MAX_CLIENTS_REACHED = 808, "the MPS server has too many clients"
    MPS_MAX_CONNECTIONS_REACHED = 809, "the MPS server has too many connections"
    MPS_CLIENT_TERMINATED = 810, "the MPS server ended this client"
    CDP_NOT_SUPPORTED = 811, "dynamic parallelism is not supported in this set-up"
    CDP_VERSION_MISMATCH = 812, "the modules use different versions of dynamic parallelism"
    STREAM_CAPTURE_UNSUPPORTED = 900, "the call is not allowed during a capture"
    STREAM_CAPTURE_INVALIDATED = 901, "an earlier error invalidated the capture"
    STREAM_CAPTURE_MERGE = 902, "the call would merge two captures"
    STREAM_CAPTURE_UNMATCHED = 903, "the capture did not begin on this stream"
    STREAM_CAPTURE_UNJOINED = 904, "a forked stream was not joined before the capture ended"
    STREAM_CAPTURE_ISOLATION = 905, "the dependency would cross the capture's boundary"
    STREAM_CAPTURE_IMPLICIT = 906, "the legacy stream would depend on a capture"
    CAPTURED_EVENT = 907, "the event was last recorded in a capture"
    STREAM_CAPTURE_WRONG_THREAD = 908, "another thread began the capture"
    TIMEOUT = 909, "the wait timed out"
    GRAPH_EXEC_UPDATE_FAILURE = 910, "the graph differs too much from the executable one"
    EXTERNAL_DEVICE = 911, "a device other than the GPU reported an error"
    INVALID_CLUSTER_SIZE = 912, "the cluster size is not valid"
    FUNCTION_NOT_LOADED = 913, "the function is not loaded"
    INVALID_RESOURCE_TYPE = 914, "the resource is of the wrong type"
    INVALID_RESOURCE_CONFIGURATION = 915, "the resources are too few or do not apply"
    KEY_ROTATION = 916, "rotating the encryption keys failed"
    STREAM_DETACHED = 917, "the stream is detached from its context"
    GRAPH_RECAPTURE_FAILURE = 918, "the new capture does not match the graph"
    FABRIC_NOT_READY = 919, "the GPU fabric is not ready"
    UNKNOWN = 999, "the driver had an internal error"


DEVICE_FAULTS: frozenset[int] = frozenset(
    {
        Status.ECC_UNCORRECTABLE,
        Status.NVLINK_UNCORRECTABLE,
        Status.CONTAINED,
        Status.MPS_CLIENT_TERMINATED,
        Status.EXTERNAL_DEVICE,
        Status.UNKNOWN,
    }
)
"""The hardware or its driver failed, whatever was running."""

KERNEL_FAULTS: frozenset[int] = frozenset(
    {
        Status.ILLEGAL_ADDRESS,
        Status.LAUNCH_TIMEOUT,
        Status.ASSERT,
        Status.HARDWARE_STACK_ERROR,
        Status.ILLEGAL_INSTRUCTION,
        Status.MISALIGNED_ADDRESS,
        Status.INVALID_ADDRESS_SPACE,
        Status.INVALID_PC,
        Status.LAUNCH_FAILED,
        Status.TENSOR_MEMORY_LEAK,
    }
)

STICKY = DEVICE_FAULTS | KERNEL_FAULTS
"""After one of these the context is lost, and only a new process can use the device again."""

_NAMES: dict[int, str] = {
    status: _PREFIX + status.name if status else "CUDA_SUCCESS" for status in Status
}
_BY_NAME = {name: int(status) for status, name in _NAMES.items()}


def name_of(status: int) -> str:
    """The name in cuda.h, such as `CUDA_ERROR_OUT_OF_MEMORY`."""
    return _NAMES.get(status) or f"{_PREFIX}{status}"


def meaning_of(status: int) -> str:
    return Status(status).meaning if status in _NAMES else "the status is newer than graphreel"


def status_named(name: str) -> int | None:
    return _BY_NAME.get(name)
