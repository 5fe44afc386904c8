"""What loads and what does not, the cache of native code, and unloading."""

import numpy as np
import pytest

from gpu.driver.interface import DriverError
from gpu.driver.status import Status
from gpu.software import jit
from gpu.software.memory import Memory
from gpu.software.module import Loader
from gpu.software.ptx.refusals import explaining
from tests.software.direct import HEADER, Kernels, kernel_ptx, shared_loader

pytestmark = pytest.mark.software

STORE_SEVEN = kernel_ptx("st.global.u32 [%rd1], 7;")


def refusal_of(ptx):
    with pytest.raises(DriverError) as caught:
        shared_loader().load(ptx)
    return caught.value


def first_word(kernels):
    out = np.zeros(1, np.uint32)
    kernels.run("k", out, block=(1,))
    return out[0]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("frobnicate.u32 %r1;", "no such instruction"),
        ("add.u32 %r1, %r2;", "too few operands"),
        ("add.u32 %r1, %r2, %r3, %r4;", "too many operands"),
        ("add.u32 %r1, %r2, %rd1;", "%rd1 is .b64"),
        ("add.u32 %r1, %r2, %r9;", "%r9 is not declared"),
        ("add.u32 %r1, %r2, 1.5;", "does not fit"),
        ("add.u32 %r1 %r2, %r3;", "expected ';'"),
        ("bra nowhere;", "nowhere is not a label"),
        ("here: here:", "defined twice"),
        ("call missing;", "not a declared device function"),
        ("ld.param.u64 %rd1, [p+4];", "outside p"),
        ("st.param.u64 [p], 1;", "cannot write"),
        ("mov.u32 %r1, 1/0;", "cannot evaluate"),
        ("{" * 5000, "nested too deeply"),
    ],
)
def test_malformed_ptx_names_its_line(body, words):
    error = refusal_of(kernel_ptx(body))
    assert error.status == Status.INVALID_PTX
    assert error.report["log"].startswith("line 6: ")
    assert words in error.report["log"]


@pytest.mark.parametrize(
    ("body", "feature"),
    [
        ("tex.1d.v4.f32.s32 {%f1, %f2, %f3, %f4}, [%rd1, {%r1}];", "textures"),
        ("sust.b.1d.b32.trap [%rd1, {%r1}], {%r2};", "surfaces"),
        ("barrier.cluster.arrive;", "clusters"),
        ("mov.u32 %r1, %cluster_ctarank;", "clusters"),
        ("wgmma.fence.sync.aligned;", "wgmma"),
        ("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%rd1, {%r1}], [%r2];", "TMA"),
        ("call cudaLaunchDeviceV2;", "dynamic parallelism"),
        ("add.mystery.u32 %r1, %r2, %r3;", "add.mystery.u32"),
    ],
)
def test_what_is_left_out_is_named(body, feature):
    error = refusal_of(kernel_ptx(body, ".extern .func cudaLaunchDeviceV2();"))
    assert error.status == Status.NOT_SUPPORTED
    assert feature in error.report["feature"]
    assert error.report["line"] == 6


def test_a_newer_version_or_target_is_refused():
    version = refusal_of(STORE_SEVEN.replace("9.0", "10.0"))
    assert (version.status, version.report) == (222, {"major": 10, "minor": 0})
    target = refusal_of(STORE_SEVEN.replace("sm_90", "sm_100a"))
    assert (target.status, target.report) == (209, {"target": "sm_100a"})


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (".local .b8 big[600000];", Status.INVALID_PTX),
        (".shared .b8 big[400000]; st.shared.u8 [big], 1;", Status.INVALID_PTX),
        (".global .b8 small[8]; .global .b8 big[0x7fffffffffffffff];", Status.OUT_OF_MEMORY),
    ],
)
def test_too_much_memory_is_refused_and_nothing_is_kept(body, status):
    used = shared_loader().memory.used
    assert refusal_of(kernel_ptx(body)).status == status
    assert shared_loader().memory.used == used


def test_line_ends_and_comments_make_no_difference():
    text = "\ufeff/* größe\n */ " + STORE_SEVEN.replace("\n", " // 数\r\n")
    with Kernels(text) as kernels:
        assert first_word(kernels) == 7


def test_initializers_hold_rows_expressions_and_addresses():
    variables = """
    .const .u32 grid[2][3] = {{1}, {(1 << 4) + 010, 5}};
    .global .u64 pointers[] = {0, generic(grid) + 12};
    """
    body = "ld.global.u64 %rd2, [pointers+8]; ld.u32 %r1, [%rd2]; st.u32 [%rd1], %r1;"
    with Kernels(kernel_ptx(body, variables)) as kernels:
        assert first_word(kernels) == 24


def test_functions_may_pass_registers_and_recur():
    factorial = """
    .func (.reg .u32 result) factorial(.reg .u32 n) {
        .reg .pred last; .reg .u32 less;
        mov.u32 result, 1;
        setp.le.u32 last, n, 1;
        @last ret;
        sub.u32 less, n, 1;
        call (less), factorial, (less);
        mul.lo.u32 result, less, n;
    }"""
    body = "call (%r1), factorial, (10); st.u32 [%rd1], %r1;"
    with Kernels(kernel_ptx(body, factorial)) as kernels:
        assert first_word(kernels) == 3628800


def test_vectors_and_sums_are_operands():
    swap = """.func (.reg .v2 .u32 out) swap(.reg .v2 .u32 in) {
        mov.u32 out.x, in.y; mov.u32 out.y, in.x;
    }"""
    body = """.reg .v2 .u32 pair<2>; mov.v2.u32 pair0, {3, 40}; call (pair1), swap, (pair0);
        mov.u32 %r1, pair1.x; st.u32 [%rd1], %r1 + 2;"""
    with Kernels(kernel_ptx(body, swap)) as kernels:
        assert first_word(kernels) == 42


def test_what_was_assembled_is_never_called_malformed():
    ptx = kernel_ptx("mov.u32 %r1, 1 ? 2 : 3;")
    with pytest.raises(DriverError) as caught, explaining(ptx, assembled=True):
        shared_loader().load(ptx)
    assert caught.value.status == Status.NOT_SUPPORTED
    assert (caught.value.report["line"], caught.value.report["kernel"]) == (6, "k")


def test_a_module_with_no_kernels_loads():
    with Kernels(HEADER) as kernels:
        assert kernels.module.kernels == {}


@pytest.fixture(scope="module")
def own_loader():
    return Loader(Memory(1 << 20), None)


@pytest.fixture
def caching(own_loader, tmp_path, monkeypatch):
    """A loader with an empty cache, and the list of the compiles that it goes on to ask for."""
    compiles, compile_ir = [], jit.compile_ir
    Kernels(STORE_SEVEN).module.close()  # so that the scheduler's own compile is not counted

    def counting(ir, **options):
        compiles.append(ir)
        return compile_ir(ir, **options)

    monkeypatch.setattr(jit, "compile_ir", counting)
    own_loader.cache_dir = tmp_path
    return own_loader, compiles


def test_native_code_is_cached_and_damage_is_noticed(caching, tmp_path):
    loader, compiles = caching
    for expected in (1, 1):
        with Kernels(STORE_SEVEN, loader) as kernels:
            assert (first_word(kernels), len(compiles)) == (7, expected)
    (entry,) = (tmp_path / "native").iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    with Kernels(STORE_SEVEN, loader) as kernels:
        assert (first_word(kernels), len(compiles)) == (7, 2)


def test_a_cache_that_cannot_be_written_is_no_error(caching, tmp_path):
    (tmp_path / "native").write_text("not a folder")
    with Kernels(STORE_SEVEN, caching[0]) as kernels:
        assert first_word(kernels) == 7


def test_unloading_frees_variables_and_code(caching):
    loader, _ = caching
    ptx = kernel_ptx("ld.u32 %r1, [v]; st.u32 [%rd1], %r1; st.u32 [v], 0;", ".global .u32 v = 7;")

    def code_mappings():
        with open("/proc/self/maps") as maps:
            return sum(line.split()[1] == "r-xp" and len(line.split()) == 5 for line in maps)

    before = code_mappings()
    for _ in range(50):
        with Kernels(ptx, loader) as kernels:
            assert (first_word(kernels), loader.memory.used) == (7, 4)
    assert (loader.memory.used, loader.functions) == (0, {})
    assert code_mappings() < before + 10
