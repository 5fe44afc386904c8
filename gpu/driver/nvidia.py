"""An NVIDIA GPU, through raw cuda.bindings."""

from __future__ import annotations

import ctypes
import os
import re
import uuid
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from cuda.bindings import driver as cu

from gpu.driver.interface import (
    PAGE,
    DeviceInfo,
    DriverError,
    EdgeKind,
    Finding,
    Gemm,
    Kernel,
    LaunchLimits,
    Memcpy,
    NodeKind,
    Work,
)
from gpu.driver.status import Status
from gpu.driver.stdout import CaughtStdout

if TYPE_CHECKING:
    from gpu.driver.cublas import Cublas

_LOG_SIZE = 1 << 14
_MAX_PITCH = 2**31 - 1
_SMALL_COPY = 1 << 16
"""Measured on an H100: past 256 KiB, the copy engines' running beside kernels counts for more."""
_MEMSETS = {1: cu.cuMemsetD8Async, 2: cu.cuMemsetD16Async, 4: cu.cuMemsetD32Async}
_NODE_KINDS: dict[int, NodeKind] = {
    cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL: "kernel",
    cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMCPY: "memcpy",
    cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMSET: "memset",
    cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL: "conditional",
    cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_EMPTY: "empty",
    cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_GRAPH: "child",
}
_PROGRAMMATIC = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC


def _call(function: Any, *args: Any) -> Any:
    """The outputs of a driver call: one as it is, and several as a list."""
    status, *outputs = function(*args)
    if status:
        raise DriverError(int(status), function.__name__)
    return outputs[0] if len(outputs) == 1 else outputs


def driver_version() -> int:
    return int(_call(cu.cuDriverGetVersion))


def list_gpus() -> list[DeviceInfo]:
    """Those that this process may use, numbered as nvidia-smi numbers them."""
    _call(cu.cuInit, 0)
    gpus = [_describe(ordinal) for ordinal in range(_call(cu.cuDeviceGetCount))]
    gpus.sort(key=lambda gpu: gpu.pci or "")
    return [replace(gpu, ordinal=index) for gpu, index in zip(gpus, _indexes(gpus), strict=True)]


def _indexes(gpus: list[DeviceInfo]) -> Sequence[int]:
    """CUDA counts only visible cards, fastest first. nvidia-smi counts all, in the bus's order."""
    from cuda.bindings import nvml

    try:
        nvml.init_v2()
        try:
            cards = [nvml.device_get_handle_by_pci_bus_id_v2(gpu.pci) for gpu in gpus]
            return [nvml.device_get_index(card) for card in cards]
        finally:
            nvml.shutdown()
    except (RuntimeError, nvml.NvmlError):  # A container may have neither NVML nor nvidia-smi.
        return range(len(gpus))


def _uuid_of(device: Any) -> str:
    return str(uuid.UUID(bytes=bytes(_call(cu.cuDeviceGetUuid, device).bytes)))


def cuda_ordinal(info: DeviceInfo) -> int:
    """CUDA's number for the device. A process sees few MIG instances, unless it names one."""
    if info.uuid.startswith("MIG-"):
        os.environ["CUDA_VISIBLE_DEVICES"] = info.uuid
    _call(cu.cuInit, 0)
    for ordinal in range(_call(cu.cuDeviceGetCount)):
        if info.uuid.endswith(_uuid_of(_call(cu.cuDeviceGet, ordinal))):
            return ordinal
    raise DriverError(Status.INVALID_DEVICE, "cuDeviceGet")


def _attribute(device: Any, name: str) -> int:
    which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(_call(cu.cuDeviceGetAttribute, which, device))


def _describe(ordinal: int) -> DeviceInfo:
    device = _call(cu.cuDeviceGet, ordinal)
    attribute = partial(_attribute, device)

    def extent(name: str) -> tuple[int, int, int]:
        return attribute(f"{name}_X"), attribute(f"{name}_Y"), attribute(f"{name}_Z")

    card = _c_string(_call(cu.cuDeviceGetName, 256, device))
    return DeviceInfo(
        kind="cuda",
        ordinal=ordinal,
        name=card,
        uuid=("MIG-" if " MIG " in card else "GPU-") + _uuid_of(device),
        pci=_c_string(_call(cu.cuDeviceGetPCIBusId, 32, device)).lower(),
        memory=int(_call(cu.cuDeviceTotalMem, device)),
        arch=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        limits=LaunchLimits(
            block_threads=attribute("MAX_THREADS_PER_BLOCK"),
            block=extent("MAX_BLOCK_DIM"),
            grid=extent("MAX_GRID_DIM"),
            block_registers=attribute("MAX_REGISTERS_PER_BLOCK"),
            shared=attribute("MAX_SHARED_MEMORY_PER_BLOCK"),
            shared_opt_in=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            multiprocessor_threads=attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
            multiprocessor_blocks=attribute("MAX_BLOCKS_PER_MULTIPROCESSOR"),
            multiprocessor_shared=attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        ),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        resident_threads=attribute("MULTIPROCESSOR_COUNT")
        * attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        small_copy=_SMALL_COPY,
    )


def _c_string(buffer: bytes | bytearray) -> str:
    return buffer.partition(b"\0")[0].decode(errors="replace")


def _pointers_to(args: tuple[bytes, ...]) -> ctypes.Array[ctypes.c_char_p]:
    """A `kernelParams` array. The driver copies what it points to before the call returns."""
    return (ctypes.c_char_p * len(args))(*args)


def _node_list(nodes: Sequence[int]) -> list[Any]:
    return [cu.CUgraphNode(node) for node in nodes]


def _attributes(kernel: Kernel) -> list[Any]:
    """Its `CUlaunchAttribute`s."""
    made = []

    def value_of(name: str) -> Any:
        made.append(attribute := cu.CUlaunchAttribute())
        attribute.id = getattr(cu.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        return attribute.value

    if kernel.programmatic:
        value_of("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
    if kernel.cooperative:
        value_of("COOPERATIVE").cooperative = 1
    if kernel.cluster:
        size = value_of("CLUSTER_DIMENSION").clusterDim
        size.x, size.y, size.z = kernel.cluster
    return made


def _launch(stream: int, kernel: Kernel) -> None:
    pointers = _pointers_to(kernel.args)
    if not kernel.has_attributes:
        shape = (*kernel.grid, *kernel.block, kernel.shared)
        _call(cu.cuLaunchKernel, kernel.function, *shape, stream, ctypes.addressof(pointers), 0)
        return
    config, attributes = cu.CUlaunchConfig(), _attributes(kernel)
    _set_shape(config, kernel)
    config.hStream, config.attrs, config.numAttrs = stream, attributes, len(attributes)
    _call(cu.cuLaunchKernelEx, config, kernel.function, ctypes.addressof(pointers), 0)


def _set_shape(struct: Any, kernel: Kernel) -> None:
    struct.gridDimX, struct.gridDimY, struct.gridDimZ = kernel.grid
    struct.blockDimX, struct.blockDimY, struct.blockDimZ = kernel.block
    struct.sharedMemBytes = kernel.shared


def _load_report(status: int, ptx: str, log: str) -> dict[str, Any]:
    """What a refused module asked for, which the driver does not say."""
    report: dict[str, Any] = {"log": log}
    version = re.search(r"^\s*\.version\s+(\d+)\.(\d+)", ptx, re.MULTILINE)
    target = re.search(r"^\s*\.target\s+(\w+)", ptx, re.MULTILINE)
    if status == Status.UNSUPPORTED_PTX_VERSION and version:
        report.update(major=int(version[1]), minor=int(version[2]))
    if status == Status.NO_BINARY_FOR_GPU and target:
        report.update(target=target[1])
    return report


class NvidiaDevice:
    """The device's primary context. It lasts until the process ends."""

    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        self._ordinal = cuda_ordinal(info)
        device = _call(cu.cuDeviceGet, self._ordinal)
        if not _attribute(device, "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED"):
            raise DriverError(Status.NOT_SUPPORTED, "cuMemCreate")
        self._context = _call(cu.cuDevicePrimaryCtxRetain, device)
        self.attach_thread()
        self._spare_stream = self.create_stream()
        self._stdout = CaughtStdout()
        self._cublas: Cublas | None = None

    def attach_thread(self) -> None:
        _call(cu.cuCtxSetCurrent, self._context)

    # Memory

    def free_memory(self) -> int:
        free, _total = _call(cu.cuMemGetInfo)
        return int(free)

    def reserve(self, size: int) -> int:
        return int(_call(cu.cuMemAddressReserve, size, PAGE, 0, 0))

    def unreserve(self, address: int, size: int) -> None:
        _call(cu.cuMemAddressFree, address, size)

    def map(self, address: int, size: int) -> None:
        properties = cu.CUmemAllocationProp()
        properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._locate(properties)
        pages = _call(cu.cuMemCreate, size, properties, 0)
        try:
            _call(cu.cuMemMap, address, size, 0, pages, 0)
        finally:
            cu.cuMemRelease(pages)  # The mapping alone keeps them from now on.
        try:
            self._allow(address, size, cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
        except DriverError:
            cu.cuMemUnmap(address, size)
            raise

    def unmap(self, address: int, size: int) -> None:
        _call(cu.cuMemUnmap, address, size)

    def protect(self, address: int, size: int) -> None:
        self._allow(address, size, cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ)

    def _allow(self, address: int, size: int, flags: Any) -> None:
        access = cu.CUmemAccessDesc()
        access.flags = flags
        self._locate(access)
        _call(cu.cuMemSetAccess, address, size, [access], 1)

    def _locate(self, struct: Any) -> None:
        struct.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        struct.location.id = self._ordinal

    def carve(self, address: int, size: int) -> int:
        return address

    def discard(self, tensor: int) -> None:
        pass

    def set_stack(self, size: int) -> None:
        _call(cu.cuCtxSetLimit, cu.CUlimit.CU_LIMIT_STACK_SIZE, size)

    def pin(self, address: int, size: int) -> int:
        _call(cu.cuMemHostRegister, address, size, cu.CU_MEMHOSTREGISTER_DEVICEMAP)
        try:
            return int(_call(cu.cuMemHostGetDevicePointer, address, 0))
        except DriverError:
            cu.cuMemHostUnregister(address)
            raise

    def unpin(self, address: int) -> None:
        _call(cu.cuMemHostUnregister, address)

    # Modules

    def load_module(self, cubin: bytes, ptx: str) -> int:
        log = bytearray(_LOG_SIZE)
        options = [
            cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER,
            cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ]
        image = cubin or ptx.encode() + b"\0"
        status, module = cu.cuModuleLoadDataEx(image, len(options), options, [log, _LOG_SIZE])
        if status:
            text = _c_string(log)
            report = _load_report(status, ptx, text)
            raise DriverError(int(status), "cuModuleLoadDataEx", text, **report)
        return int(module)

    def unload_module(self, module: int) -> None:
        _call(cu.cuModuleUnload, module)

    def function(self, module: int, name: str) -> int:
        function = _call(cu.cuModuleGetFunction, module, name.encode())
        _call(cu.cuFuncLoad, function)
        return int(function)

    def allow_shared(self, function: int, size: int) -> None:
        attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call(cu.cuFuncSetAttribute, function, attribute, size)

    def load_cublas(self) -> None:
        from gpu.driver.cublas import Cublas

        self._cublas = self._cublas or Cublas()

    def variable(self, module: int, name: str) -> int:
        address, _size = _call(cu.cuModuleGetGlobal, module, name.encode())
        return int(address)

    # Streams and events

    def create_stream(self) -> int:
        return int(_call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def destroy_stream(self, stream: int) -> None:
        _call(cu.cuStreamDestroy, stream)

    def enqueue(self, stream: int, work: Work | Gemm) -> None:
        if isinstance(work, Kernel):
            _launch(stream, work)
        elif isinstance(work, Gemm):
            assert self._cublas
            self._cublas.enqueue(stream, work)
        elif isinstance(work, Memcpy):
            _call(cu.cuMemcpyAsync, work.target, work.source, work.size, stream)
        else:
            _call(_MEMSETS[work.width], work.target, work.value, work.elements, stream)

    def is_idle(self, stream: int) -> bool:
        status = int(cu.cuStreamQuery(stream)[0])
        if status and status != Status.NOT_READY:
            raise DriverError(status, "cuStreamQuery")
        return not status

    def synchronize(self, stream: int) -> None:
        _call(cu.cuStreamSynchronize, stream)

    def create_event(self) -> int:
        return int(_call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def destroy_event(self, event: int) -> None:
        _call(cu.cuEventDestroy, event)

    def record_event(self, event: int, stream: int) -> None:
        _call(cu.cuEventRecord, event, stream)

    def wait_event(self, stream: int, event: int) -> None:
        _call(cu.cuStreamWaitEvent, stream, event, 0)

    # Graphs

    def create_graph(self) -> int:
        return int(_call(cu.cuGraphCreate, 0))

    def destroy_graph(self, graph: int) -> None:
        _call(cu.cuGraphDestroy, graph)

    def begin_capture(self, stream: int, graph: int) -> None:
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _call(cu.cuStreamBeginCaptureToGraph, stream, graph, None, None, 0, mode)

    def end_capture(self, stream: int) -> None:
        _call(cu.cuStreamEndCapture, stream)

    def capture_tail(self, stream: int) -> list[int]:
        state, _id, _graph, nodes, _edge_data, _count = _call(cu.cuStreamGetCaptureInfo, stream)
        if state == cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_INVALIDATED:
            raise DriverError(Status.STREAM_CAPTURE_INVALIDATED, "cuStreamGetCaptureInfo")
        if state == cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE:
            raise DriverError(Status.ILLEGAL_STATE, "cuStreamGetCaptureInfo")
        return [int(node) for node in nodes]

    def set_capture_tail(self, stream: int, nodes: Sequence[int]) -> None:
        replace = cu.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
        tail = _node_list(nodes)
        _call(cu.cuStreamUpdateCaptureDependencies, stream, tail, None, len(tail), replace)

    def add_node(self, graph: int, after: Sequence[int], work: Work) -> int:
        calls = cu.cuGraphAddKernelNode, cu.cuGraphAddMemcpyNode, cu.cuGraphAddMemsetNode
        earlier, count = _node_list(after), len(after)
        if not isinstance(work, Kernel):
            return int(self._node_call(calls, work, graph, earlier, count))
        # For a node, being programmatic is not an attribute but the type of its edges.
        ordinary = [] if work.programmatic else earlier
        node = self._node_call(calls, work, graph, ordinary, len(ordinary))
        for attribute in _attributes(work._replace(programmatic=False)):
            value = cu.CUkernelNodeAttrValue(attribute.value.getPtr())
            _call(cu.cuGraphKernelNodeSetAttribute, node, attribute.id, value)
        if work.programmatic and earlier:
            edge = cu.CUgraphEdgeData()
            edge.type, edge.from_port = _PROGRAMMATIC, cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            _call(cu.cuGraphAddDependencies, graph, earlier, [node] * count, [edge] * count, count)
        return int(node)

    def add_child(self, graph: int, after: Sequence[int], child: int) -> int:
        return int(_call(cu.cuGraphAddChildGraphNode, graph, _node_list(after), len(after), child))

    def set_node(self, node: int, work: Work) -> None:
        calls = (
            cu.cuGraphKernelNodeSetParams,
            cu.cuGraphMemcpyNodeSetParams,
            cu.cuGraphMemsetNodeSetParams,
        )
        self._node_call(calls, work, node, with_context=False)

    def create_condition(self, graph: int) -> int:
        reset = cu.CU_GRAPH_COND_ASSIGN_DEFAULT
        return int(_call(cu.cuGraphConditionalHandleCreate, graph, self._context, 0, reset))

    def add_conditional(
        self, graph: int, after: Sequence[int], condition: int, *, loop: bool, bodies: int
    ) -> tuple[int, list[int]]:
        types = cu.CUgraphConditionalNodeType
        params = cu.CUgraphNodeParams()
        params.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        conditional = params.conditional
        conditional.handle = condition
        conditional.type = types.CU_GRAPH_COND_TYPE_WHILE if loop else types.CU_GRAPH_COND_TYPE_IF
        conditional.size = bodies
        conditional.ctx = self._context
        node = _call(cu.cuGraphAddNode, graph, _node_list(after), None, len(after), params)
        return int(node), [int(body) for body in conditional.phGraph_out]

    def nodes(self, graph: int) -> dict[int, NodeKind]:
        _, count = _call(cu.cuGraphGetNodes, graph, 0)
        nodes, _ = _call(cu.cuGraphGetNodes, graph, count)
        return {int(node): _NODE_KINDS[_call(cu.cuGraphNodeGetType, node)] for node in nodes}

    def edges(self, graph: int) -> dict[tuple[int, int], EdgeKind]:
        *_, count = _call(cu.cuGraphGetEdges, graph, 0)
        *columns, _ = _call(cu.cuGraphGetEdges, graph, count)
        return {
            (int(source), int(target)): "programmatic" if data.type == _PROGRAMMATIC else "ordinary"
            for source, target, data in zip(*columns, strict=True)
        }

    # Executable graphs

    def instantiate(self, graph: int) -> int:
        params = cu.CUDA_GRAPH_INSTANTIATE_PARAMS()
        status, executable = cu.cuGraphInstantiateWithParams(graph, params)
        if status:
            node = int(params.hErrNode_out) or None
            raise DriverError(int(status), "cuGraphInstantiateWithParams", node=node)
        return int(executable)

    def destroy_exec(self, executable: int) -> None:
        _call(cu.cuGraphExecDestroy, executable)

    def upload(self, executable: int, stream: int) -> None:
        _call(cu.cuGraphUpload, executable, stream)

    def launch(self, executable: int, stream: int) -> None:
        if status := cu.cuGraphLaunch(executable, stream)[0]:
            raise DriverError(int(status), "cuGraphLaunch")

    def patch(self, executable: int, node: int, work: Work) -> None:
        calls = (
            cu.cuGraphExecKernelNodeSetParams,
            cu.cuGraphExecMemcpyNodeSetParams,
            cu.cuGraphExecMemsetNodeSetParams,
        )
        self._node_call(calls, work, executable, node)

    def update(self, executable: int, graph: int) -> bool:
        status = int(cu.cuGraphExecUpdate(executable, graph)[0])
        if status and status != Status.GRAPH_EXEC_UPDATE_FAILURE:
            raise DriverError(status, "cuGraphExecUpdate")
        return not status

    # Diagnostics

    def take_stdout(self) -> str:
        # The driver prints at a sync, not at a query. This stream is idle, so nothing waits,
        # and after a fault what was printed until then is still wanted.
        cu.cuStreamSynchronize(self._spare_stream)
        return self._stdout.take()

    def take_findings(self) -> list[Finding]:
        return []

    def _node_call(
        self, calls: tuple[Any, Any, Any], work: Work, *args: Any, with_context: bool = True
    ) -> Any:
        """Calls the kernel, memcpy or memset form of a function, with `work` as its parameters."""
        for_kernel, for_memcpy, for_memset = calls
        context = (self._context,) if with_context else ()
        if isinstance(work, Kernel):
            pointers = _pointers_to(work.args)
            kernel = cu.CUDA_KERNEL_NODE_PARAMS()
            kernel.func = work.function
            _set_shape(kernel, work)
            kernel.kernelParams = ctypes.addressof(pointers)
            return _call(for_kernel, *args, kernel)
        if isinstance(work, Memcpy):
            copy = cu.CUDA_MEMCPY3D()
            copy.srcMemoryType = copy.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED
            copy.srcDevice, copy.dstDevice = work.source, work.target
            copy.WidthInBytes, copy.Height, copy.Depth = work.size, 1, 1
            if work.size <= _MAX_PITCH:  # A longer row has no legal pitch, and needs none.
                copy.srcPitch = copy.dstPitch = work.size
                copy.srcHeight = copy.dstHeight = 1
            return _call(for_memcpy, *args, copy, *context)
        fill = cu.CUDA_MEMSET_NODE_PARAMS()
        fill.dst, fill.value, fill.elementSize = work.target, work.value, work.width
        fill.width, fill.height = work.elements, 1
        return _call(for_memset, *args, fill, *context)
