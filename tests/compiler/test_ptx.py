import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu.compiler.binary import Variable
from gpu.compiler.ptx import read_ptx
from gpu.errors import Code, Failure

pytestmark = pytest.mark.host

PTX = """// Written by hand; { not code }
.version 8.0
.target sm_80
.address_size 64

.const .align 4 .f32 taps[2][3] = {{1.0, 2.0, 3.0}, {4.0, 5.0, 6.0}};
.visible .global .u32 total, spare;
.global .u16 steps[] = {1, 2, 3};
.shared .align 16 .v4.f32 tile[0x10];
.extern .shared .align 16 .b8 dynamic[];

.func (.param .b32 out) tally (.param .b32 n)
{
    .reg .b64 a, b;
    mov.u64 a, total;
    cvta.global.u64 b, a;
again: @!p red.add.u32 [b], 1;
    ret;
}

.visible .entry first(.param .u64 .ptr .global .align 16 x, .param .align 8 .b8 s[24], .param .u8 c)
.maxntid 16, 8
.pragma "nounroll";
{
    .shared .b8 flags[32];
    /* st.global.u32 [spare], 0; */
    ld.const.f32 f, [taps+4];
    st.shared.f32 [tile], f;
    st.shared.f32 [dynamic], f;
    { call (r), tally, (n); }
}

.entry second { ld.global.u16 h, [steps]; }
"""


def failure_of(text, arch=90):
    with pytest.raises(Failure) as raised:
        read_ptx(text, arch)
    return raised.value


def test_declarations_are_read():
    binary = read_ptx(PTX, 90)
    first, second = binary.kernels["first"], binary.kernels["second"]
    assert binary.cubin == b""
    assert [p.size for p in first.parameters] == [8, 24, 1]
    assert (first.max_threads, first.static_shared) == (128, 288)
    assert (first.reads, first.writes) == ({"taps", "total"}, {"total"})
    assert (second.parameters, second.reads, second.writes) == ((), {"steps"}, set())
    assert list(binary.variables.values()) == [
        Variable("taps", 24, False),
        Variable("total", 4, True),
        Variable("spare", 4, False),
        Variable("steps", 6, False),
    ]


def test_a_bom_crlf_and_accents_change_nothing():
    dirty = "\ufeff" + PTX.replace("hand", "händ").replace("\n", "\r\n") + "\0"
    assert read_ptx(dirty, 90) == read_ptx(PTX, 90)
    assert read_ptx(dirty, 90).ptx.count("\n") == PTX.count("\n")


def test_a_newer_version_is_refused():
    failure = failure_of(PTX.replace("8.0", "9.1"))
    assert (failure.code, failure.members) == (Code.InvalidPtxVersion, {"major": 9, "minor": 1})


@pytest.mark.parametrize(
    ("target", "fits", "misfits"),
    [("sm_80", 120, 75), ("sm_90a", 90, 100), ("sm_100f", 103, 120), ("gfx90a", None, 90)],
)
def test_a_target_must_run_on_the_device(target, fits, misfits):
    text = PTX.replace("sm_80", target)
    assert fits is None or read_ptx(text, fits).kernels
    failure = failure_of(text, misfits)
    assert (failure.code, failure.members) == (Code.InvalidTarget, {"target": target})


@pytest.mark.parametrize(
    ("text", "log"),
    [
        ("__global__ void k() {}", "line 1: it must start with .version"),
        (PTX.replace("size 64", "size 32"), "it must declare .address_size 64"),
        (PTX.replace("[steps]; }", "[steps];"), "line 33: this '{' is never closed"),
        (PTX + "}", "line 34: a '}' closes nothing"),
        (PTX.replace(".param .u8 c", ".param c"), "line 21: '.param c' has no type"),
        (PTX.replace("flags[32]", "flags[n]"), "an array has"),
        (PTX.replace("again", "agaín"), "line 17: U+00ED"),
    ],
    ids=range(7),
)
def test_malformed_text_says_where(text, log):
    failure = failure_of(text)
    assert failure.code is Code.PtxLoad
    assert log in failure.members["log"]


@settings(max_examples=300)
@given(st.integers(0, len(PTX)), st.integers(0, 30), st.text('{}()[];,=."/*\n0x9 ', max_size=3))
def test_damaged_text_gives_a_binary_or_a_failure(start, length, inserted):
    try:
        binary = read_ptx(PTX[:start] + inserted + PTX[start + length :], 90)
    except Failure as failure:
        assert failure.stage == "load"
    else:
        assert binary.ptx.isascii()
