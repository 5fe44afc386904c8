"""The memory that kernels, the scheduler and Python share."""

from __future__ import annotations

import struct
from ctypes import (
    POINTER,
    Structure,
    c_double,
    c_int32,
    c_int64,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)

from gpu.software.memory import FIRST_SLOT, Extent

WARP = 32
ALL_LANES = 0xFFFFFFFF
MAX_THREADS = 1024
ROW = MAX_THREADS + WARP
"""The length of an array with an entry a thread. The padding keeps rows in different cache sets."""
MAX_SHARED = 232448 + (66 << 10)
"""What a kernel may ask for, with room for the reserved kilobyte and the widest alignment."""
MAX_PARAMETERS = 32764
MAX_LOCAL = 512 << 10
MAX_SAVED = 256 << 20
MAX_COPIES = 64
"""A thread's `cp.async` copies in flight. One more makes the oldest arrive."""
MAX_STREAMS = 8
MATRIX_ROWS = 48
WATCHED_BLOCKS = 1 << 16
WATCHED_WORDS = 1 << 20
JUNK = 0xCD
"""What shared and local memory start as, so that a read before a write shows."""

# A thread's state is twice the number of the site where it stands, plus READY once it may go on.
# A thread that failed check number n has the state ~n.
READY = 1
EXITED = 0x7FFFFFFF
DEADLOCK = -1
"""In place of a check's number."""

# A barrier's ticket is its number, plus these.
ARRIVES_ONLY = 16
COUNT_SHIFT = 8

Routine = c_void_p
"""The address of a function that takes a block and up to three integers, and returns one."""


class Site(Structure):
    """A place where threads stop, and the region of code that follows it."""

    _fields_ = [
        ("region", Routine),
        ("release", Routine),  # readies the waiting threads that may go on; says if there were any
        ("act", Routine),  # what a group of lanes does together before it is released
        ("operation", c_int64),
        ("polls", c_int64),  # whether a thread here may be waiting for another's write
        ("table", POINTER(c_uint16)),
        ("degree", c_int64),  # in check mode, the worst bank conflict seen here
        ("rival", c_int64),  # and a site whose access this one raced with
    ]


class Check(Structure):
    _fields_ = [
        ("status", c_int32),
        ("alignment", c_int32),
        ("rival", c_int32),  # in check mode, 1 + the check of a global access that it raced with
        ("across_blocks", c_int32),
    ]


class Visit(Structure):
    """One access to global memory."""

    _fields_ = [
        ("block", c_int64),
        ("time", c_int64),
        ("check", c_int32),
        ("thread", c_uint16),
        ("operation", c_uint16),
    ]


class Word(Structure):
    _fields_ = [
        ("address", c_int64),
        ("value", c_int64),
        ("write", Visit),
        ("first_read", Visit),
        ("last_read", Visit),
    ]


class Watch(Structure):
    """What check mode remembers of global memory. Blocks have serial numbers, from 1."""

    _fields_ = [
        ("blocks", c_int64),
        ("first_block", c_int64),  # that of the grid that is running
        ("fenced", c_int64 * WATCHED_BLOCKS),  # each block's time at its last fence
        ("words", Word * WATCHED_WORDS),
    ]


class Program(Structure):
    """One loaded kernel."""

    _fields_ = [
        ("sites", POINTER(Site)),
        ("checks", POINTER(Check)),
        ("check_count", c_int64),
        ("extents", POINTER(Extent)),
        ("variables", c_void_p),
        ("print", Routine),
        ("start_copy", Routine),
        ("await_copies", Routine),
        ("find_culprit", Routine),
        ("checking", c_int64),
        ("watch", POINTER(Watch)),
        ("watch_access", Routine),
        ("optimizer", c_int64),  # the file descriptor to ask for faster code at
        ("patience", c_int64),  # how many more nanoseconds to run before asking; 0 for never
        ("static_shared", c_int64),
        ("parameter_size", c_int64),
        ("saved_size", c_int64),
        ("local_size", c_int64),
        ("local_stride", c_int64),
        ("stack", c_int64),  # the context's limit, which recursion may not pass
    ]


class Launch(Structure):
    _fields_ = [
        ("program", POINTER(Program)),
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("dynamic_shared", c_int64),
        ("programmatic", c_int32),
        ("cooperative", c_int32),
        ("parameters", c_uint8 * 0),
    ]


LAUNCH = struct.Struct("P6Iq2i")
"""The same record, for writing it quickly."""


class Touch(Structure):
    """One access to a byte of shared memory."""

    _fields_ = [("time", c_int64), ("site", c_int32), ("thread", c_int32)]


class History(Structure):
    _fields_ = [("write", Touch), ("read", Touch), ("other_read", Touch), ("value", c_int64)]


class Copy(Structure):
    _fields_ = [
        ("target", c_uint64),
        ("source", c_uint64),
        ("size", c_uint16),
        ("length", c_uint16),
        ("group", c_uint32),
    ]


class Copies(Structure):
    """One thread's. The counts only grow."""

    _fields_ = [
        ("started", c_int64),
        ("finished", c_int64),
        ("groups", c_int64),
        ("pending", Copy * MAX_COPIES),
    ]


class Stream(Structure):
    """Where an access is in the first block of a run, and how far each block moves it."""

    _fields_ = [("start", c_int64), ("stride", c_int64)]


class Block(Structure):
    """The block that one executor thread is running. Arrays come first, to stay aligned."""


Block._fields_ = [
    ("state", c_int32 * ROW),
    ("ticket", c_uint32 * ROW),  # a warp operation's mask, or a barrier's number and count
    ("given", c_uint32 * ROW * 4),  # what threads hand to an operation
    ("taken", c_uint32 * ROW * 4),  # and what they get back
    ("culprit", c_uint32 * ROW * 2),  # the address in a failed check, as two words
    ("shared", c_uint8 * MAX_SHARED),
    ("saved", c_uint8 * MAX_SAVED),  # registers between regions, a row each
    ("matrix", c_double * ROW * MATRIX_ROWS),
    ("tile", c_double * 2048),
    ("local", c_uint8 * (MAX_LOCAL * MAX_THREADS)),
    ("copies", Copies * MAX_THREADS),
    ("history", History * MAX_SHARED),
    ("met", c_int64 * WARP * MAX_THREADS),  # when each thread last met each lane of its warp
    ("arrived", c_int64 * 16),
    ("streams", Stream * MAX_STREAMS),
    ("windows", Extent * FIRST_SLOT),
    ("launch", POINTER(Launch)),
    ("program", POINTER(Program)),
    ("sites", POINTER(Site)),
    ("shape", c_uint32 * 3),
    ("index", c_uint32 * 3),
    ("live", c_int64),  # the threads from this one on have exited
    ("resident", c_int64),  # how many bytes of this structure have pages behind them
    ("now", c_int64 * 2),  # room for a timespec
    ("time", c_int64),  # in check mode, this counts the meetings of threads
    ("all_met", c_int64),
    ("serial", c_int64),
    ("failed_check", c_int64),
    ("failed_thread", c_int64),
    ("failed_address", c_uint64),
    ("peers", POINTER(Block)),  # during a cooperative launch, all of its blocks
    ("faulted_peer", c_uint64),
    ("grid_workspace", c_uint64 * 1),  # where `grid.sync()` counts them
]
