"""Runs a table of single instructions over the edge values of their operands."""

import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest

from tests.software.launching import module_of
from tests.software.operands import TYPES

_MOST_ROWS = 1000
_BLOCK = 128


@dataclass
class Case:
    """`code` is an opcode, or statements over sources a, b, c, e, f and results d, q.

    Statements may use an 8-byte cell of their own: `cell` is its global address, `tile` that of
    one in shared memory. `types` reads like "s64 <- s32 s32". `expect` gives the result, or a list
    of them, and None where the PTX ISA leaves it open. `values` replaces some sources' edge values.
    """

    code: str
    types: str
    expect: Callable
    values: dict = field(default_factory=dict)
    relative: float = 0
    absolute: float = 0
    name: str = ""

    def __post_init__(self):
        results, sources = (side.split() for side in self.types.split("<-"))
        self.results = dict(zip("dq", results, strict=False))
        self.sources = dict(zip("abcef", sources, strict=False))
        self.name = self.name or self.code.removesuffix(";")
        if " " not in self.code:
            self.code += f" d, {', '.join(self.sources)};"

    def rows(self):
        columns = [self.values.get(name, TYPES[kind].edges) for name, kind in self.sources.items()]
        if math.prod(map(len, columns)) <= _MOST_ROWS:
            return list(itertools.product(*columns))
        choose = random.Random(0).choice
        return [tuple(map(choose, columns)) for _ in range(_MOST_ROWS)]

    def kernel(self, name):
        lines = [".reg .b32 flag, tile; .reg .b64 cell; mov.b64 cell, %2; mov.b32 tile, %3;"]
        for register, kind in (self.sources | self.results).items():
            lines.append(f".reg .{_register_type(kind)} {register};")
        for slot, (register, kind) in enumerate(self.sources.items()):
            target = "flag" if kind == "pred" else register
            lines.append(f"ld.b{TYPES[kind].bits} {target}, [%0+{8 * slot}];")
            lines += [f"setp.ne.b32 {register}, flag, 0;"] * (kind == "pred")
        lines.append(self.code)
        for slot, (register, kind) in enumerate(self.results.items()):
            source = "flag" if kind == "pred" else register
            lines += [f"selp.b32 flag, 1, 0, {register};"] * (kind == "pred")
            lines.append(f"st.b{TYPES[kind].bits} [%1+{8 * slot}], {source};")
        return f"""
        __global__ void {name}(const uint64_t* in, uint64_t* out, uint64_t* cells, int n) {{
            __shared__ uint64_t tiles[{_BLOCK}];
            int i = blockIdx.x * blockDim.x + threadIdx.x;
            if (i < n) asm volatile("{{ {" ".join(lines)} }}" ::
                "l"(in + i * {len(self.sources)}), "l"(out + i * {len(self.results)}),
                "l"(__cvta_generic_to_global(cells + i)),
                "r"((unsigned)__cvta_generic_to_shared(tiles + threadIdx.x)) : "memory");
        }}"""

    def check(self, module, kernel):
        rows = self.rows()
        sources = [TYPES[kind] for kind in self.sources.values()]
        results = [TYPES[kind] for kind in self.results.values()]
        encoded = [[t.encode(value) for t, value in zip(sources, row, strict=True)] for row in rows]
        out = np.zeros((len(rows), len(results)), np.uint64)
        arrays = np.array(encoded, np.uint64), out, np.zeros(len(rows), np.uint64)
        module.run(kernel, *arrays, np.int32(len(rows)), grid=-(-len(rows) // _BLOCK), block=_BLOCK)
        wrong, checked = [], 0
        for row, bits in zip(rows, out.tolist(), strict=True):
            expected = self.expect(*row)
            expected = expected if isinstance(expected, list) else [expected]
            for kind, wanted, got in zip(results, expected, map(int, bits), strict=True):
                checked += wanted is not None
                if not self._agrees(kind, wanted, kind.decode(got)):
                    wrong.append(f"{row} gave {kind.decode(got)}, not {wanted}")
        assert checked
        assert not wrong, f"{len(wrong)} of {checked}: {'; '.join(wrong[:4])}"

    def _agrees(self, kind, wanted, got):
        if wanted is None:
            return True
        if isinstance(wanted, tuple):
            return all(map(self._agrees, itertools.repeat(kind.lane), wanted, got))
        if isinstance(got, float) and (math.isnan(wanted) or math.isnan(got)):
            return math.isnan(wanted) and math.isnan(got)
        if self.relative or self.absolute:
            return math.isclose(wanted, got, rel_tol=self.relative, abs_tol=self.absolute)
        return kind.encode(wanted) == kind.encode(got)


def _register_type(kind):
    return "pred" if kind == "pred" else f"b{max(TYPES[kind].bits, 16)}"


def table(cases):
    """A module fixture and a test for each case. All the cases are compiled as one source."""
    cases = {f"k{number}": case for number, case in enumerate(cases)}

    @pytest.mark.parametrize("kernel", cases, ids=[case.name for case in cases.values()])
    def test(module, kernel):
        cases[kernel].check(module, kernel)

    return module_of("".join(case.kernel(name) for name, case in cases.items()), arch=90), test
