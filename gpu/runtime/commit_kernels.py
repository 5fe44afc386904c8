"""The kernels that send a replay's changes of state to the host, in pieces of 256 bytes.

A block has 256 threads. A thread moves 16 bytes, so 16 neighbours move a piece. The marks, the list
and its length lie where a client's overrun can reach, so no value of theirs leads out of the slot.
"""

from __future__ import annotations

from string import Template

from gpu.runtime.own_kernels import KernelSource

THREADS_A_PIECE = 16
MARKS_A_THREAD = 8

_FIND = """
// Marks the pieces that differ from the committed copy, and brings the copy up to date.
.visible .entry compare(
    .param .u64 state, .param .u64 committed, .param .u64 marks, .param .u64 count
) {
    .reg .pred past, same;
    .reg .u32 block, thread;
    .reg .u64 index, end, from, to, offset, low, high, old_low, old_high;
    $wait
    mov.u32 block, %ctaid.x;
    mov.u32 thread, %tid.x;
    cvt.u64.u32 index, thread;
    mad.wide.u32 index, block, 256, index;
    ld.param.u64 end, [count];
    setp.ge.u64 past, index, end;
    @past ret;
    ld.param.u64 from, [state];
    mad.lo.u64 from, index, 16, from;
    ld.param.u64 to, [committed];
    mad.lo.u64 to, index, 16, to;
    ld.global.v2.u64 {low, high}, [from];
    ld.global.v2.u64 {old_low, old_high}, [to];
    setp.eq.u64 same, low, old_low;
    setp.eq.and.u64 same, high, old_high, same;
    @same ret;
    st.global.v2.u64 [to], {low, high};
    ld.param.u64 to, [marks];
    shr.u64 offset, index, 4;
    add.u64 to, to, offset;
    st.global.u8 [to], 1;
    ret;
}

// Appends the marked pieces to the list, and clears their marks. A thread takes eight.
.visible .entry collect(
    .param .u64 marks, .param .u32 first, .param .u32 count,
    .param .u64 list, .param .u64 length, .param .u32 room
) {
    .reg .pred past, clean;
    .reg .u32 block, thread, index, end, piece, place;
    .reg .u64 at, eight, mark, counter, entries;
    $wait
    mov.u32 block, %ctaid.x;
    mov.u32 thread, %tid.x;
    mad.lo.u32 index, block, 256, thread;
    ld.param.u32 end, [count];
    setp.ge.u32 past, index, end;
    @past ret;
    ld.param.u32 piece, [first];
    mad.lo.u32 piece, index, 8, piece;
    ld.param.u64 at, [marks];
    mad.wide.u32 at, piece, 1, at;
    ld.global.u64 eight, [at];
    setp.eq.u64 clean, eight, 0;
    @clean ret;
    st.global.u64 [at], 0;
    ld.param.u64 counter, [length];
    ld.param.u64 entries, [list];
    ld.param.u32 end, [room];
NEXT:
    and.b64 mark, eight, 255;
    setp.eq.u64 clean, mark, 0;
    @clean bra SKIP;
    atom.global.add.u32 place, [counter], 1;
    setp.ge.u32 past, place, end;
    @past ret;
    mad.wide.u32 at, place, 4, entries;
    st.global.u32 [at], piece;
SKIP:
    add.u32 piece, piece, 1;
    shr.u64 eight, eight, 8;
    setp.ne.u64 past, eight, 0;
    @past bra NEXT;
    ret;
}
"""
_SEND = Template("""
// Copies the listed pieces, their numbers and their count to the slot.
.visible .entry $name(
    .param .u64 state, .param .u32 last, .param .u64 list, .param .u64 length, .param .u32 room,
    .param .u64 slot_count, .param .u64 slot_pieces, .param .u64 slot_contents
) {
    .reg .pred first, past;
    .reg .u32 block, thread, entry, part, count, limit, piece;
    .reg .u64 at, low, high;
    $$wait
    mov.u32 block, %ctaid.x;
    mov.u32 thread, %tid.x;
    and.b32 part, thread, 15;
    shr.u32 entry, thread, 4;
    mad.lo.u32 entry, block, 16, entry;
    ld.param.u64 at, [length];
    ld.global.u32 count, [at];
    ld.param.u32 limit, [room];
    min.u32 count, count, limit;
    or.b32 thread, thread, block;
    setp.eq.u32 first, thread, 0;
    ld.param.u64 at, [slot_count];
    cvt.u64.u32 low, count;
    @first st.global.u64 [at], low;
NEXT:
    setp.ge.u32 past, entry, count;
    @past ret;
    ld.param.u64 at, [list];
    mad.wide.u32 at, entry, 4, at;
    ld.global.u32 piece, [at];
    ld.param.u32 limit, [last];
    min.u32 piece, piece, limit;
    ld.param.u64 at, [slot_pieces];
    mad.wide.u32 at, entry, 4, at;
    setp.eq.u32 first, part, 0;
    @first st.global.u32 [at], piece;
    ld.param.u64 at, [state];
    mad.wide.u32 at, piece, 256, at;
    mad.wide.u32 at, part, 16, at;
    ld.global.v2.u64 {low, high}, [at];
    ld.param.u64 at, [slot_contents];
    mad.wide.u32 at, entry, 256, at;
    mad.wide.u32 at, part, 16, at;
    st.global.v2.u64 [at], {low, high};
    $then
}
""")
_STRIDE = "mov.u32 block, %nctaid.x; mad.lo.u32 entry, block, 16, entry; bra NEXT;"

COMMIT_KERNELS = KernelSource(
    _FIND
    + _SEND.substitute(name="send_any", then=_STRIDE)
    + _SEND.substitute(name="send_all", then="ret;"),  # For a list whose length is fixed.
    {"compare": "QQQQ", "collect": "QIIQQI", "send_any": "QIQQIQQQ", "send_all": "QIQQIQQQ"},
)
