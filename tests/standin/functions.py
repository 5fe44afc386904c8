"""The driver's C functions, over software devices.

A parameter is 64 bits wide unless it is annotated. A use that cuda.h does not allow, or that
graphreel does not mean to make, fails an assert: that prints, and the call returns 999.
"""

import ctypes
import inspect
import os
import re
import sys
import threading
import traceback
import uuid
from ctypes import c_char_p, c_int, c_ubyte, c_uint, c_uint64, c_ushort
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpu.driver.interface import DriverError, Kernel, Memcpy, Memset
from gpu.driver.status import Status
from gpu.software import CARDS, describe_software_device
from gpu.software.device import SoftwareDevice
from gpu.software.handles import Refused
from tests.standin import structs

NAME = "Stand-in GPU"
TARGET = re.compile(r"\.target sm_(\d+)\w*")
CONTEXTS = 0xC0DE00
ATTRIBUTES = {
    1: 1024,
    2: 1024,
    3: 1024,
    4: 64,
    5: 2**31 - 1,
    6: 65535,
    7: 65535,
    8: 49152,
    12: 65536,
}
NODE_TYPES = {"kernel": 0, "memcpy": 1, "memset": 2, "child": 4, "conditional": 13}
UNIFIED, THREAD_LOCAL, WHILE = 4, 1, 1
COOPERATIVE, CLUSTER, PROGRAMMATIC = 2, 4, 6
PROGRAMMATIC_EDGE = 1 | 1 << 16
"""CUgraphEdgeData as a number: `from_port` and `type` are both 1."""

libc = ctypes.CDLL(None)
current = threading.local()
others = {}
"""The functions of other libraries, by name."""


@dataclass
class Card:
    index: int
    arch: int = 90
    memory: int = 80 << 30
    virtual_memory: bool = True
    instance: int | None = None
    """Its number, if it is a MIG instance of the card at `index`."""

    @property
    def uuid(self):
        number = 0 if self.instance is None else 1 + self.instance
        return uuid.UUID(bytes=bytes([0xA0 + self.index, number, *range(14)]))

    @property
    def pci(self):
        return f"0000:{0xE3 + self.index:02X}:00.0"

    def info(self):
        like = max([75, *(arch for arch in CARDS if arch <= self.arch)])
        info = describe_software_device(self.index, like, checks_bounds=False)
        threads = info.multiprocessors * info.limits.multiprocessor_threads
        return replace(info, memory=self.memory, resident_threads=threads)


@dataclass
class Machine:
    cache_dir: str = ""
    gpus: int | list = 1
    """How many H100s, or the `Card`s as dicts, in the order of the bus."""
    nvml: bool = True
    version: int = 13000
    fails: dict = field(default_factory=dict)
    """The status that a function returns every time, by its name."""
    initialised_by: int | None = None
    visible: list = field(default_factory=list)
    pages: dict = field(default_factory=dict)
    """For each handle from cuMemCreate, its size."""
    unopened: dict = field(default_factory=dict)
    """Mappings that nothing has been given access to yet."""
    devices: dict = field(default_factory=dict)
    pinned: dict = field(default_factory=dict)
    captures: dict = field(default_factory=dict)
    node_types: dict = field(default_factory=dict)
    lent: list = field(default_factory=list)
    """Callbacks and arrays that C holds pointers to."""


machine = Machine()


def install(**settings):
    vars(machine).update(settings)
    if isinstance(machine.gpus, int):
        machine.gpus = [{}] * machine.gpus
    machine.gpus = [Card(**{"index": at} | card) for at, card in enumerate(machine.gpus)]
    finder = ctypes.CFUNCTYPE(ctypes.c_void_p, c_char_p)(find_function)
    machine.lent.append(finder)
    ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "find_function").value = address_of(finder)


def address_of(callback):
    return ctypes.cast(callback, ctypes.c_void_p).value


def find_function(name):
    function = globals().get(name.decode()) or others.get(name.decode())
    if function is None:
        return None

    def answer(*args):
        try:
            if function.__module__ == __name__ and function not in (cuInit, cuDriverGetVersion):
                require(machine.initialised_by == os.getpid(), Status.NOT_INITIALIZED)
            return machine.fails.get(function.__name__) or function(*args) or 0
        except (DriverError, Refused) as error:
            return error.status
        except BaseException:
            traceback.print_exc()
            return Status.UNKNOWN

    parameters = inspect.signature(function).parameters.values()
    types = [c_uint64 if p.annotation is p.empty else p.annotation for p in parameters]
    machine.lent.append(ctypes.CFUNCTYPE(c_int, *types)(answer))
    return address_of(machine.lent[-1])


def require(condition, status):
    if not condition:
        raise DriverError(status, "")


def device(context=None):
    require(hasattr(current, "device"), Status.INVALID_CONTEXT)
    assert context is None or machine.devices[context] is current.device
    return current.device


def ordinal_of(opened):
    return next(context - CONTEXTS for context, each in machine.devices.items() if each is opened)


def put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


def words(address, count):
    return (c_uint64 * count).from_address(address) if count else []


def put_text(address, room, text):
    data = text.encode()[: room - 1] + b"\0"
    ctypes.memmove(address, data, len(data))


def put_columns(count_at, rows, *columns):
    """With null arrays, only the count; else as many rows as fit."""
    if any(columns):
        rows = rows[: c_uint64.from_address(count_at).value]
        for at, column in enumerate(columns):
            for slot, row in enumerate(rows):
                put(column + 8 * slot, row[at])
    put(count_at, len(rows))


def lend(values):
    machine.lent.append((c_uint64 * len(values))(*values))
    return ctypes.addressof(machine.lent[-1])


# Devices


def cuDriverGetVersion(out):
    put(out, machine.version, c_int)


def visible_cards():
    """The fastest first, and of all MIG instances only the first."""
    cards = sorted(machine.gpus, key=lambda card: -card.arch)
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [card for card in cards if not card.instance]
    return [
        card
        for name in named.split(",")
        for at, card in enumerate(cards)
        if name in (str(at), f"GPU-{card.uuid}", f"MIG-{card.uuid}")
    ]


def cuInit(flags: c_uint):
    assert flags == 0
    require(machine.initialised_by in (None, os.getpid()), Status.NOT_INITIALIZED)  # A fork.
    if not machine.initialised_by:
        machine.visible = visible_cards()
    require(machine.visible, Status.NO_DEVICE)
    machine.initialised_by = os.getpid()


def cuDeviceGetCount(out):
    put(out, len(machine.visible), c_int)


def cuDeviceGet(out, ordinal: c_int):
    require(0 <= ordinal < len(machine.visible), Status.INVALID_DEVICE)
    put(out, ordinal, c_int)


def cuDeviceGetName(out, room: c_int, ordinal: c_int):
    put_text(out, room, NAME + " MIG 1g.10gb" * (machine.visible[ordinal].instance is not None))


def cuDeviceGetUuid(out, ordinal: c_int):
    ctypes.memmove(out, machine.visible[ordinal].uuid.bytes, 16)


def cuDeviceGetPCIBusId(out, room: c_int, ordinal: c_int):
    put_text(out, room, machine.visible[ordinal].pci)


def cuDeviceTotalMem(out, ordinal: c_int):
    put(out, machine.visible[ordinal].memory)


def cuDeviceGetAttribute(out, attribute: c_int, ordinal: c_int):
    card = machine.visible[ordinal]
    info = card.info()
    limits = info.limits
    own = {16: info.multiprocessors, 39: limits.multiprocessor_threads, 97: limits.shared_opt_in}
    own |= {81: limits.multiprocessor_shared, 106: limits.multiprocessor_blocks}
    own |= {102: card.virtual_memory, 75: card.arch // 10, 76: card.arch % 10}
    put(out, (ATTRIBUTES | own)[attribute], c_int)


def cuDevicePrimaryCtxRetain(out, ordinal: c_int):
    if CONTEXTS + ordinal not in machine.devices:
        cache = Path(machine.cache_dir)
        info = machine.visible[ordinal].info()
        machine.devices[CONTEXTS + ordinal] = SoftwareDevice(info, cache_dir=cache, shuffle=True)
    put(out, CONTEXTS + ordinal)


def cuCtxSetCurrent(context):
    current.device = machine.devices[context]
    current.device.attach_thread()


# Memory


def cuMemGetInfo(free, total):
    put(free, device().free_memory())
    put(total, device().info.memory)


def cuMemAddressReserve(out, size, alignment, hint, flags):
    assert (alignment, hint, flags) == (2 << 20, 0, 0)
    put(out, device().reserve(size))


def cuMemAddressFree(address, size):
    device().unreserve(address, size)


def check_location(location):
    assert list(location) == [1, ordinal_of(device())]


def cuMemCreate(out, size, properties, flags):
    given = structs.AllocationProperties.from_address(properties)
    assert (given.type, given.handle_types, flags) == (1, 0, 0)
    check_location(given.location)
    require(size <= device().free_memory(), Status.OUT_OF_MEMORY)
    handle = max(machine.pages, default=0) + 1
    machine.pages[handle] = size
    put(out, handle)


def cuMemMap(address, size, offset, handle, flags):
    assert (size, offset, flags) == (machine.pages[handle], 0, 0)
    machine.unopened[address] = size


def cuMemRelease(handle):
    del machine.pages[handle]


def cuMemSetAccess(address, size, access, count):
    *location, flags = (c_int * 3).from_address(access)
    check_location(location)
    assert count == 1 and not machine.pages
    if flags == 3:
        assert machine.unopened.pop(address) == size
        device().map(address, size)
    else:
        assert flags == 1
        device().protect(address, size)


def cuMemUnmap(address, size):
    device().unmap(address, size)


def cuCtxSetLimit(limit: c_int, value):
    assert limit == 0
    device().set_stack(value)


def cuMemHostRegister(address, size, flags: c_uint):
    assert flags == 2
    machine.pinned[address] = device().pin(address, size)


def cuMemHostGetDevicePointer(out, address, flags: c_uint):
    assert flags == 0
    put(out, machine.pinned[address])


def cuMemHostUnregister(address):
    device().unpin(address)
    del machine.pinned[address]


# Modules


def code_of(image):
    """A cubin leads back to its PTX through the caller, who was given both.

    The software device stops at sm_90, so it gets a newer card's code under that name.
    """
    frame = sys._getframe()
    while frame.f_code.co_name != "load_module":
        frame = frame.f_back
    cubin, ptx = frame.f_locals["cubin"], frame.f_locals["ptx"]
    expected = cubin or ptx.encode() + b"\0"
    assert ctypes.string_at(image, len(expected)) == expected
    arch, target = machine.visible[ordinal_of(device())].arch, TARGET.search(ptx)
    require(not target or int(target[1]) <= arch, Status.NO_BINARY_FOR_GPU)
    return cubin, TARGET.sub(".target sm_90", ptx) if arch > 90 else ptx


def cuModuleLoadDataEx(out, image, count: c_uint, options, values):
    given = dict(zip((c_uint * count).from_address(options), words(values, count), strict=True))
    try:
        put(out, device().load_module(*code_of(image)))
    except DriverError as error:
        put_text(given[5], given[6], error.report.get("log", error.detail))
        raise


def cuModuleUnload(module):
    device().unload_module(module)


def cuModuleGetFunction(out, module, name: c_char_p):
    put(out, device().function(module, name.decode()))


def cuFuncLoad(function):
    device().resources.parameter_sizes(function)


def cuFuncSetAttribute(function, attribute: c_int, value: c_int):
    assert attribute == 8
    device().allow_shared(function, value)


def cuModuleGetGlobal(out, size, module, name: c_char_p):
    address = device().variable(module, name.decode())
    put(out, address)
    put(size, device().resources.memory.extent(address).size)


# Streams and events


def cuStreamCreate(out, flags: c_uint):
    assert flags == 1
    put(out, device().create_stream())


def cuStreamDestroy(stream):
    device().destroy_stream(stream)


def kernel(function, grid, block, shared, params, extra):
    assert not extra
    sizes = device().resources.parameter_sizes(function)
    args = map(ctypes.string_at, words(params, len(sizes)), sizes)
    return Kernel(function, tuple(grid), tuple(block), shared, tuple(args))


def cuLaunchKernel(
    function,
    gx: c_uint,
    gy: c_uint,
    gz: c_uint,
    bx: c_uint,
    by: c_uint,
    bz: c_uint,
    shared: c_uint,
    stream,
    params,
    extra,
):
    device().enqueue(stream, kernel(function, (gx, gy, gz), (bx, by, bz), shared, params, extra))


def with_attribute(work, attribute, value):
    if attribute == CLUSTER:
        return work._replace(cluster=tuple(value[:3]))
    name = {COOPERATIVE: "cooperative", PROGRAMMATIC: "programmatic"}[attribute]
    return work._replace(**{name: bool(value[0])})


def cuLaunchKernelEx(config, function, params, extra):
    given = structs.LaunchConfig.from_address(config)
    work = kernel(function, given.grid, given.block, given.shared, params, extra)
    for attribute in (structs.LaunchAttribute * given.count).from_address(given.attributes):
        work = with_attribute(work, attribute.id, attribute.value)
    device().enqueue(given.stream, work)


def cuMemcpyAsync(target, source, size, stream):
    device().enqueue(stream, Memcpy(target, source, size))


def cuMemsetD8Async(target, value: c_ubyte, elements, stream):
    device().enqueue(stream, Memset(target, value, 1, elements))


def cuMemsetD16Async(target, value: c_ushort, elements, stream):
    device().enqueue(stream, Memset(target, value, 2, elements))


def cuMemsetD32Async(target, value: c_uint, elements, stream):
    device().enqueue(stream, Memset(target, value, 4, elements))


def cuStreamQuery(stream):
    require(device().is_idle(stream), Status.NOT_READY)


def cuStreamSynchronize(stream):
    """Kernels' text comes out here, and not at a query."""
    try:
        device().synchronize(stream)
    finally:
        if text := device().take_stdout():
            libc.printf(b"%s", text.encode())


def cuEventCreate(out, flags: c_uint):
    assert flags == 2
    put(out, device().create_event())


def cuEventDestroy(event):
    device().destroy_event(event)


def cuEventRecord(event, stream):
    device().record_event(event, stream)


def cuStreamWaitEvent(stream, event, flags: c_uint):
    assert flags == 0
    device().wait_event(stream, event)


# Graphs


def cuGraphCreate(out, flags: c_uint):
    assert flags == 0
    put(out, device().create_graph())


def cuGraphDestroy(graph):
    device().destroy_graph(graph)


def cuStreamBeginCaptureToGraph(stream, graph, after, edge_data, count, mode: c_uint):
    assert (count, mode) == (0, THREAD_LOCAL)
    device().begin_capture(stream, graph)
    machine.captures[stream] = graph


def cuStreamEndCapture(stream, out):
    device().end_capture(stream)
    put(out, machine.captures.pop(stream))


def cuStreamGetCaptureInfo(stream, state, number, graph, tail, edge_data, count):
    states = {Status.ILLEGAL_STATE: 0, Status.STREAM_CAPTURE_INVALIDATED: 2}
    try:
        nodes = device().capture_tail(stream)
    except DriverError as error:
        require(error.status in states, error.status)
        put(state, states[error.status], c_uint)
        return
    put(state, 1, c_uint)
    put(tail, lend(nodes))
    put(edge_data, lend([0] * len(nodes)))
    put(count, len(nodes))


def cuStreamUpdateCaptureDependencies(stream, nodes, edge_data, count, flags: c_uint):
    assert (edge_data, flags) == (0, 1)
    device().set_capture_tail(stream, list(words(nodes, count)))


def kernel_at(address):
    given = structs.KernelParams.from_address(address)
    return kernel(given.function, given.grid, given.block, given.shared, given.params, given.extra)


def copy_at(address):
    given = structs.CopyParams.from_address(address)
    assert (given.height, given.depth) == (1, 1)
    for end in (given.source, given.target):
        assert end.memory_type == UNIFIED and not any(end.origin)
    return Memcpy(given.target.device, given.source.device, given.width)


def fill_at(address):
    given = structs.FillParams.from_address(address)
    assert given.height == 1
    return Memset(given.target, given.value, given.element_size, given.width)


def cuGraphAddKernelNode(out, graph, after, count, params):
    put(out, device().add_node(graph, list(words(after, count)), kernel_at(params)))


def cuGraphAddMemcpyNode(out, graph, after, count, params, context):
    put(out, device(context).add_node(graph, list(words(after, count)), copy_at(params)))


def cuGraphAddMemsetNode(out, graph, after, count, params, context):
    put(out, device(context).add_node(graph, list(words(after, count)), fill_at(params)))


def cuGraphAddChildGraphNode(out, graph, after, count, child):
    put(out, device().add_child(graph, list(words(after, count)), child))


def cuGraphKernelNodeSetAttribute(node, attribute: c_int, value):
    assert attribute != PROGRAMMATIC  # It is for launches alone.
    node = device().graphs.nodes[node]
    work = with_attribute(node.work, attribute, (c_uint * 3).from_address(value))
    node.action = device().resources.node_op(work)


def cuGraphAddDependencies(graph, sources, targets, edge_data, count):
    (node,) = (device().graphs.nodes[target] for target in set(words(targets, count)))
    assert not node.after and set(words(edge_data, count)) == {PROGRAMMATIC_EDGE}
    node.after = device().graphs.positions(device().graphs.graphs[graph], words(sources, count))
    kinds = {node.graph.nodes[position].kind for position in (node.position, *node.after)}
    require(kinds == {"kernel"}, Status.INVALID_VALUE)
    node.action = device().resources.node_op(node.work._replace(programmatic=True))


def cuGraphKernelNodeSetParams(node, params):
    device().set_node(node, kernel_at(params))


def cuGraphMemcpyNodeSetParams(node, params):
    device().set_node(node, copy_at(params))


def cuGraphMemsetNodeSetParams(node, params):
    device().set_node(node, fill_at(params))


def cuGraphConditionalHandleCreate(out, graph, context, default: c_uint, flags: c_uint):
    assert (default, flags) == (0, 1)
    put(out, device(context).create_condition(graph))


def cuGraphAddNode(out, graph, after, edge_data, count, params):
    given = structs.ConditionalNodeParams.from_address(params)
    assert given.node_type == NODE_TYPES["conditional"] and given.type in (0, WHILE)
    assert not any([edge_data, *given.reserved, *given.unused])
    node, bodies = device(given.context).add_conditional(
        graph, list(words(after, count)), given.handle, loop=given.type == WHILE, bodies=given.size
    )
    given.bodies = lend(bodies)
    put(out, node)


def cuGraphGetNodes(graph, out, count):
    """Newest first, since the driver promises no order."""
    kinds = device().nodes(graph)
    machine.node_types.update({node: NODE_TYPES[kind] for node, kind in kinds.items()})
    put_columns(count, [(node,) for node in reversed(kinds)], out)


def cuGraphNodeGetType(node, out):
    put(out, machine.node_types[node], c_uint)


def cuGraphGetEdges(graph, sources, targets, edge_data, count):
    edges = device().edges(graph)
    rows = [(*ends, PROGRAMMATIC_EDGE * (kind == "programmatic")) for ends, kind in edges.items()]
    put_columns(count, rows, sources, targets, edge_data)


# Executable graphs


def cuGraphInstantiateWithParams(out, graph, params):
    assert structs.InstantiateParams.from_address(params).flags == 0
    put(out, device().instantiate(graph))


def cuGraphExecDestroy(executable):
    device().destroy_exec(executable)


def cuGraphUpload(executable, stream):
    device().upload(executable, stream)


def cuGraphLaunch(executable, stream):
    device().launch(executable, stream)


def cuGraphExecKernelNodeSetParams(executable, node, params):
    device().patch(executable, node, kernel_at(params))


def cuGraphExecMemcpyNodeSetParams(executable, node, params, context):
    device(context).patch(executable, node, copy_at(params))


def cuGraphExecMemsetNodeSetParams(executable, node, params, context):
    device(context).patch(executable, node, fill_at(params))


def cuGraphExecUpdate(executable, graph, report):
    assert report
    require(device().update(executable, graph), Status.GRAPH_EXEC_UPDATE_FAILURE)
