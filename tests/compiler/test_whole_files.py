"""Files as nvcc takes them: with host code, launches, and headers that are not here."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu.compiler.binary import Source
from gpu.compiler.draft import Draft
from gpu.compiler.lines import source_line
from gpu.compiler.outline import Outline
from gpu.errors import Code, Failure

pytestmark = pytest.mark.host

PROGRAM = r"""#include <unistd.h>
#include <cublas_v2.h>
#include <torch/extension.h>
#include "helper_cuda.h"
#include <vector>
#define CHECK(call) do { if (call) { fprintf(stderr, "}"); exit(1); } } while (0)
#define KERNEL __global__ void
#define BIND(name) \
    void bind_##name(torch::Tensor t) { name<<<1, 1>>>(t.data_ptr<float>()); }

static std::vector<float> data;
static cublasHandle_t handle;
class Timer {
  public:
    Timer() : started{clock_now()}, laps{} { CHECK(cudaEventCreate(&event)); }
    virtual ~Timer();
  private:
    std::vector<double> laps;
    cudaEvent_t event;
};
Timer::~Timer() { cudaEventDestroy(event); }

struct Gain {
    float by;
    explicit Gain(const std::string& text);
    std::string show() const { return std::to_string(by); }
    __host__ __device__ float operator()(float x) const { return by * x; }
    void upload() { CHECK(cudaMemcpy(this, this, 4, cudaMemcpyDefault)); }
};
__device__ float widen(c10::Half x) { return x; }
__device__ float widen(__half x) { return __half2float(x); }
inline int blocks(int n) { return (n + 255) / 256; }

namespace app {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
KERNEL scale(float* data, const __half* x, Gain gain) {
#else
KERNEL scale(float* __restrict__ data, const __half* x, Gain gain) {
#endif
    register int at = blocks(1);
    data[at] = gain(widen(*x));
}
void scale(float* y) { app::scale<<<blocks(9), 256>>>(y, nullptr, Gain("2")); }
}
__global__ void parent(float* y) { app::scale<<<1, 1>>>(y, nullptr, *(Gain*)y); }
BIND(parent)
BIND(other)

int main(int argc, char** argv) {
    const char* usage = R"(a { that never closes)";
    for (auto& each : data) std::cout << each << '}' << 1'000;
    try { Timer timer; } catch (...) { return getpid(); }
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("parent", &bind_parent); }
"""


def refusal(compiler, source, code=Code.NvrtcCompilation):
    with pytest.raises(Failure) as raised:
        compiler.compile(source, 90)
    assert raised.value.code is code, raised.value
    return raised.value


def first_error(compiler, text):
    failure = refusal(compiler, Source(text, ("k",)))
    return failure.members["diagnostics"][0] | {"hint": failure.hint}


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_host_code_does_no_harm(compiler, ending):
    binary = compiler.compile(Source(PROGRAM.replace("\n", ending), ("app::scale",)), 90)
    assert [p.size for p in binary.kernels["app::scale"].parameters] == [8, 8, 4]
    store = binary.ptx.index("st.global")
    line = PROGRAM[: PROGRAM.index("data[at]")].count("\n") + 1
    assert source_line(binary.ptx, binary.ptx.count("\n", 0, store) + 1, ["source.cu"]) == (
        "source.cu",
        line,
    )
    assert binary.ptx.count(".entry") == 1


def test_an_error_in_a_launched_kernel_has_its_true_line(compiler):
    text = PROGRAM.replace("gain(widen", "gian(widen")
    failure = refusal(compiler, Source(text, ("app::scale",)))
    [error] = failure.members["diagnostics"]
    assert text.split("\n")[error["line"] - 1] == error["text"]
    assert "gian" in error["text"]


@pytest.mark.parametrize(
    "needed",
    [
        "float f() { return getpid(); }",
        "static inline __device__ float f() { return getpid(); }",
        "template <class T = int> __device__ float f() { return T(getpid()); }",
        "struct S { float g() { return getpid(); } };\n__device__ float f() { return S().g(); }",
        "const int id = getpid();\n__device__ float f() { return id; }",
    ],
    ids=range(5),
)
def test_what_a_kernel_needs_of_the_host_is_shown_where_it_stands(compiler, needed):
    text = f"#include <unistd.h>\n{needed}\n__global__ void k(float* y) {{ *y = f(); }}"
    error = first_error(compiler, text)
    assert (error["file"], error["line"]) == ("source.cu", 2)
    assert "getpid" in error["message"]
    assert "unistd.h" in error["hint"]


@pytest.mark.parametrize(
    "broken",
    [
        "__device__ float f(float x) { return x + oops; }",
        "__device__ float f(oops x) { return x; }",
        "static __device__ float f(float x) { return oops; }",
    ],
    ids=range(3),
)
def test_a_broken_overload_is_never_passed_over(compiler, broken):
    text = f"""{broken}
        __device__ float f(int x) {{ return x; }}
        __global__ void k(float* y) {{ *y = f(*y); }}
        int main() {{ k<<<1, 1>>>(0); }}"""
    assert first_error(compiler, text)["line"] == 1


def test_a_struct_never_loses_a_member(compiler):
    text = """#include <string>
        struct Item {
            std::string name;
            float weight;
        };
        __global__ void k(Item* items, float* y) { *y = items[1].weight; }"""
    assert "string" in first_error(compiler, text)["message"]


def test_an_unknown_header_is_skipped_only_where_it_could_change_nothing(compiler):
    kernel = "\n__global__ void k(int* y) { *y = TILE; }"
    assert compiler.compile(Source('#include "util.h"\n#define TILE 4' + kernel, ("k",)), 90).cubin
    default = '#include "util.h"\n#ifndef TILE\n#define TILE 4\n#endif'
    assert "util.h" in first_error(compiler, default + kernel)["message"]


@pytest.mark.parametrize("name", ["../common/gain.h", "common/gain.h"])
def test_a_header_may_lie_above_the_source(compiler, name):
    text = '#include "../common/gain.h"\n__global__ void k(float* y) { *y = gain(*y); }'
    headers = {
        name: '#include "base.h"\n__device__ float gain(float x) { return BASE * x + 1; }',
        name.replace("gain", "base"): "#define BASE 3",
    }
    assert f'"{name}"' in compiler.compile(Source(text, ("k",), headers=headers), 90).ptx


def test_an_error_of_the_assembler_has_the_users_line(compiler):
    text = '__device__ void f() {\n  asm("nonsense;");\n}\n__global__ void k() { f(); }'
    error = first_error(compiler, text)
    assert (error["file"], error["line"], error["text"]) == ("source.cu", 2, '  asm("nonsense;");')


def test_names_are_found_in_every_kind_of_declaration():
    text = """
        template <class T, int N = (3 > 2)> __global__ void __launch_bounds__(N) a(T* x) {}
        extern "C" { typedef struct __align__(8) b { int x; } c, *d; }
        enum class e : int { f = 1, g };
        static const float h[2] = {1, 2}, i = 3;
        using j = Pair<int, float>;
        template <> struct k<int> final : Base<int> { k() : x{1} {} };
        ATTRIBUTE(1) auto ns::l(int (*callback)(int)) noexcept -> int { return 1; }
        inline void __m__(int) {}
        void (*n(int))(int) {}
        bool operator<(b, b);"""
    found = [{name.text for name in each.names} for each in Outline(text).declarations]
    assert found == [
        *map(set, ["a", "bcd", "efg", "hi", "j", "k", "l"]),
        {"__m__"},
        set(),
        {"operator"},
    ]


@settings(max_examples=150)
@given(
    st.integers(0, len(PROGRAM)), st.integers(0, 60), st.text("{}()<>;:,=#\"'/*\\\n", max_size=3)
)
def test_damaged_text_keeps_its_lines(start, length, inserted):
    text = PROGRAM[:start] + inserted + PROGRAM[start + length :]
    draft = Draft(Source(text, ("app::scale",)), lambda _: False)
    draft.drop_host_code()
    assert draft.files["source.cu"].count("\n") == text.count("\n")
