"""What a kernel may do before it has waited: for the kernels before it, or for its own copies."""

import numpy as np
import pytest

from gpu.driver.interface import DriverError
from tests.software.direct import Kernels, kernel_ptx

pytestmark = pytest.mark.software

WAIT = "griddepcontrol.wait;"
READ, WRITE = "ld.global.u32 %r1, [%rd1];", "st.global.u32 [%rd1+4], 7;"
ODD = "mov.u32 %r2, %tid.x; and.b32 %r2, %r2, 1; setp.eq.u32 %p1, %r2, 1;"
DECLARATIONS = (
    ".shared .align 16 .b32 tile[64]; .func (.reg .b32 r) peek(.reg .b64 p) { ld.u32 r, [p]; ret; }"
)
FETCH = "cp.async.ca.shared.global [tile], [%rd1], 4;"


def run(body, x, **options):
    with Kernels(kernel_ptx(body, DECLARATIONS)) as kernels:
        kernels.run("k", x, **options)


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (READ + WAIT, "read a tensor before"),
        (WRITE + WAIT, "wrote a tensor before"),
        ("atom.add.u32 %r1, [%rd1], 1;" + WAIT, "wrote a tensor before"),
        (FETCH + WAIT, "read a tensor before"),
        ("call (%r1), peek, (%rd1);" + WAIT, "read a tensor before"),
        (f"{ODD} @%p1 {WAIT} {READ} {WAIT}", "read a tensor before"),
        (f"{ODD} @%p1 bra LATE; {WAIT} LATE: bar.sync 0; {READ} {WAIT}", "read a tensor before"),
        (f"{ODD} @%p1 ret; {WAIT}", "ended behind a programmatic edge"),
        (f"{WAIT} {READ} ld.global.nc.u32 %r1, [%rd1];", "ld.global.nc"),
    ],
)
def test_a_race_with_the_kernel_before_is_a_fault(body, said):
    x = np.zeros(4, np.int32)
    run(body, x)
    with pytest.raises(DriverError, match=said):
        run(body, x, programmatic=True)


@pytest.mark.parametrize(
    "body",
    [
        "st.shared.u32 [tile], 1; cvta.shared.u64 %rd2, tile; ld.u32 %r1, [%rd2];" + WAIT,
        f"{ODD} @%p1 {WAIT} @!%p1 {WAIT} bar.sync 0; {READ}",
        "prefetch.global.L2 [%rd1];" + WAIT,
        f"{WAIT} {ODD} @%p1 ret; call (%r1), peek, (%rd1);",
    ],
)
def test_what_needs_no_wait_or_follows_one(body):
    run(body + WRITE, x := np.zeros(4, np.int32), programmatic=True)
    assert x[1] == 7


@pytest.mark.parametrize("early", [READ, FETCH, "ld.global.nc.u32 %r1, [%rd1];"])
def test_a_constant_may_be_read_at_any_time(early):
    constant = np.zeros(4, np.int32)
    constant.flags.writeable = False
    run(early + WAIT + early, constant, programmatic=True)
    with pytest.raises(DriverError, match="may only read"):
        run(WAIT + WRITE, constant, programmatic=True)


@pytest.mark.parametrize(
    ("wait", "arrived"),
    [("", 0), *((f"cp.async.wait_group {n};", 2 - n) for n in range(3)), ("cp.async.wait_all;", 3)],
)
def test_an_asynchronous_copy_is_junk_until_it_is_waited_for(wait, arrived):
    copies = [f"cp.async.ca.shared.global [tile+{4 * i}], [%rd1+{4 * i}], 4;" for i in range(3)]
    show = "ld.shared.v4.u32 {%r1, %r2, %r3, %r4}, [tile];"
    show += "st.global.v4.u32 [%rd1], {%r1, %r2, %r3, %r4};"
    x = np.arange(4, dtype=np.uint32)
    run("cp.async.commit_group;".join(copies) + wait + show, x, block=(1,))
    assert x.tolist() == [*range(arrived), *[0xCDCDCDCD] * (4 - arrived)]
