import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu.compiler.binary import Ptx, Source, Variable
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


def read(text, arch=90):
    return read_ptx(Ptx(text, ("first", "second"), ("taps", "total", "spare", "steps")), arch)


def failure_of(text, arch=90):
    with pytest.raises(Failure) as raised:
        read(text, arch)
    return raised.value


def test_declarations_are_read():
    binary = read(PTX, 90)
    first, second = binary.kernels["first"], binary.kernels["second"]
    assert [p.size for p in first.parameters] == [8, 24, 1]
    assert first.max_threads == 128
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
    assert read(dirty, 90) == read(PTX, 90)
    assert read(dirty, 90).ptx.count("\n") == PTX.count("\n")


@pytest.mark.parametrize(
    ("target", "fits", "misfits"),
    [("sm_80", 120, 75), ("sm_90a", 90, 100), ("sm_100f", 103, 120), ("gfx90a", None, 90)],
)
def test_a_target_must_run_on_the_device(target, fits, misfits):
    text = PTX.replace("sm_80", target)
    assert fits is None or read(text, fits).kernels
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
        (PTX.replace("steps[]", "steps[n]"), "an array has"),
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
        binary = read(PTX[:start] + inserted + PTX[start + length :], 90)
    except Failure as failure:
        assert failure.stage == "load" or failure.code is Code.KernelNotFound
    else:
        assert binary.ptx.isascii()


def module(body="", before="", version="8.0", target="sm_80", directives=""):
    return f""".version {version}
.target {target}
.address_size 64
{before}
.visible .entry k(.param .u64 p) {directives}
{{
    .reg .b64 a; .reg .b32 r;
    ld.param.u64 a, [p];
    {body}
    ret;
}}"""


def refusal(compiler, unit):
    with pytest.raises(Failure) as raised:
        compiler.compile(unit, 90)
    return raised.value


def test_the_assembler_takes_current_versions_and_no_later(compiler):
    assert compiler.compile(Ptx(module(version="9.5"), ("k",)), 90).cubin.startswith(b"\x7fELF")
    failure = refusal(compiler, Ptx(module(version="9.99"), ("k",)))
    assert (failure.code, failure.members) == (Code.InvalidPtxVersion, {"major": 9, "minor": 99})


@pytest.mark.parametrize(
    ("body", "words"),
    [("add.u32 r, r, a;", "mismatch"), ("frob r;", "frob"), ("call gone;", "Unresolved")],
)
def test_what_a_gpu_would_refuse_is_refused_at_its_line(compiler, body, words):
    unused = ".entry unused() { ret; } .extern .func gone();"
    failure = refusal(compiler, Ptx(module(body, unused), ("k",)))
    assert failure.code is Code.PtxLoad
    assert failure.members["log"].startswith("line 9: ")
    assert words in failure.members["log"]


@pytest.mark.parametrize(
    "unit",
    [
        Ptx(module(version="6.0", target="sm_50"), ("k",)),
        Ptx(module("st.u32 [a], 1; griddepcontrol.wait;", target="sm_90"), ("k",)),
        Source('__global__ void k(int* p) { *p = 1; asm("griddepcontrol.wait;"); }', ("k",)),
        Source("__global__ void k(int* p) { *p = 1; }", ("k",), trust_waits=True),
    ],
)
def test_a_kernel_waits_before_all_else(compiler, unit):
    binary = compiler.compile(unit, 90)
    assert binary.kernels["k"].waits
    assert binary.ptx.partition(".entry")[2].partition("{")[2].startswith("griddepcontrol.wait;")
    assert isinstance(unit, Source) or binary.ptx.count("\n") == unit.text.count("\n")


def test_a_trusted_wait_stays_where_it_is(compiler):
    text = """__global__ void k(int* p) {
        int early;
        asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(early) : "l"(p));
        asm volatile("griddepcontrol.wait;" ::: "memory");
        *p = early + __ldg(p + 1);
    }"""
    binary = compiler.compile(Source(text, ("k",), trust_waits=True), 90)
    before, after = binary.ptx.split("griddepcontrol.wait")
    assert binary.kernels["k"].waits
    assert ".loc\t1 3 " in before
    assert ("ld.global.nc" in before, "ld.global" in after, ".nc" in after) == (True, True, False)
    assert ".nc" not in compiler.compile(Source(text, ("k",)), 90).ptx


def test_code_that_cannot_wait_says_so(compiler):
    old = module("shfl.idx.b32 r, r, 0, 31; st.u32 [a], r;", version="6.0", target="sm_50")
    for text, arch in (module(), 80), (old, 90):
        binary = compiler.compile(Ptx(text, ("k",)), arch)
        assert binary.cubin
        assert not binary.kernels["k"].waits
        assert "griddepcontrol" not in binary.ptx


def test_launch_directives_are_in_the_signature(compiler):
    text = module(target="sm_90", directives=".reqntid 64, 2 .reqnctapercluster 2")
    kernel = compiler.compile(Ptx(text, ("k",)), 90).kernels["k"]
    assert (kernel.block, kernel.cluster, kernel.cooperative) == ((64, 2, 1), (2, 1, 1), False)


def test_a_card_newer_than_the_tools_gets_portable_ptx(compiler):
    binary = compiler.compile(Source("__global__ void k(int* p) { *p = 1; }", ("k",)), 150)
    assert binary.cubin == b""
    assert ".target sm_121\n" in binary.ptx
    assert binary.kernels["k"].registers


def test_a_division_is_no_call_between_functions(compiler):
    source = Source(
        "__global__ void k(float* x) { *x = 1 / x[1] + __shfl_sync(1, *x, 0); }", ("k",)
    )
    built = compiler.compile(source, 90)
    for binary in built, compiler.compile(Ptx(built.ptx, ("k",)), 90):
        assert binary.kernels["k"].registers < 24  # The least that the calling convention takes.
