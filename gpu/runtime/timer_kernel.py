"""The kernel that reads the device's clock for a profile."""

from gpu.runtime.own_kernels import KernelSource

_PTX = """
// `times` has two words a row. The first word of all is the clock's last reading.
.visible .entry tick(.param .u64 times, .param .u32 row) {
    .reg .u32 number;
    .reg .u64 at, now, last, total, calls;
    mov.u64 now, %globaltimer;
    ld.param.u64 at, [times];
    ld.global.u64 last, [at];
    st.global.u64 [at], now;
    ld.param.u32 number, [row];
    mad.wide.u32 at, number, 16, at;
    ld.global.v2.u64 {total, calls}, [at];
    sub.u64 now, now, last;
    add.u64 total, total, now;
    add.u64 calls, calls, 1;
    st.global.v2.u64 [at], {total, calls};
    ret;
}
"""
TIMER_KERNEL = KernelSource(_PTX, {"tick": "QI"})
