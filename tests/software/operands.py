"""PTX's types as Python values: their bits, their edge values, and exact rounding."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

MODES = ("rn", "rz", "rm", "rp")


class Integer:
    def __init__(self, name):
        self.bits = int(name[1:])
        self.signed = name[0] == "s"
        self.min = -(1 << self.bits - 1) if self.signed else 0
        self.max = self.min + (1 << self.bits) - 1
        top = 1 << self.bits - 1
        edges = [0, 1, 2, 7, 100, 255, -1, -2, -7, -129, top, top - 1, top + 1, 1 << self.bits // 2]
        edges += [(1 << 24) + 1, (1 << 53) + 1, 0x0123456789ABCDEF, 0xF0E1D2C3B4A59687]
        self.edges = sorted({self.decode(edge) for edge in edges})

    def encode(self, value):
        return int(value) % (1 << self.bits)

    def decode(self, bits):
        return (bits - self.min) % (1 << self.bits) + self.min

    def clamp(self, value):
        return max(self.min, min(self.max, value))


class Predicate(Integer):
    def __init__(self):
        super().__init__("u32")
        self.edges = [0, 1]


class Float:
    def __init__(self, dtype):
        self.dtype = np.dtype(dtype)
        self.bits = 8 * self.dtype.itemsize
        self._unsigned = np.dtype(f"u{self.dtype.itemsize}")
        info = ml_dtypes.finfo(dtype)
        self.fraction_bits, self.least_exponent = info.nmant, info.minexp
        self.max, self.normal, eps = float(info.max), float(info.smallest_normal), float(info.eps)
        sizes = [0.0, self.normal * eps, self.normal * (1 - eps), self.normal, eps / 2, 1 / 3, 0.5]
        sizes += [1.0, 1 + eps, 1.5, 2.5, 3.0, 255.5, self.max]
        sizes = [self.round(size) for size in sizes] + [math.inf]
        self.edges = [*sizes, *(-size for size in sizes), math.nan]

    def encode(self, value):
        return int(self.dtype.type(value).view(self._unsigned))

    def decode(self, bits):
        return float(self._unsigned.type(bits % (1 << self.bits)).view(self.dtype))

    def round(self, exact, mode="rn"):
        """IEEE 754's rounding of an exact number."""
        if exact == 0 or (isinstance(exact, float) and not math.isfinite(exact)):
            return float(exact)
        size = abs(Fraction(exact))
        exponent = size.numerator.bit_length() - size.denominator.bit_length()
        exponent -= size < Fraction(2) ** exponent
        unit = Fraction(2) ** (max(exponent, self.least_exponent) - self.fraction_bits)
        outward = mode == ("rp" if exact > 0 else "rm")
        size = unit * (round if mode == "rn" else math.ceil if outward else math.floor)(size / unit)
        if size > self.max:
            size = math.inf if mode == "rn" or outward else self.max
        return float(size) if exact > 0 else -float(size)

    def flush(self, value):
        return math.copysign(0, value) if abs(value) < self.normal else value


class Packed:
    """Its values are tuples, the lowest lane first."""

    def __init__(self, lane, count):
        self.lane, self.count, self.bits = lane, count, lane.bits * count
        edges = lane.edges
        self.edges = [
            tuple(edges[(i + 5 * k) % len(edges)] for k in range(count)) for i in range(len(edges))
        ]

    def encode(self, value):
        return sum(self.lane.encode(part) << k * self.lane.bits for k, part in enumerate(value))

    def decode(self, bits):
        return tuple(self.lane.decode(bits >> k * self.lane.bits) for k in range(self.count))


TYPES = {
    **{f"{kind}{bits}": Integer(f"{kind}{bits}") for kind in "bsu" for bits in (8, 16, 32, 64)},
    "pred": Predicate(),
    "e4m3": Float(ml_dtypes.float8_e4m3fn),
    "e5m2": Float(ml_dtypes.float8_e5m2),
    "f16": Float(np.float16),
    "bf16": Float(ml_dtypes.bfloat16),
    "f32": Float(np.float32),
    "f64": Float(np.float64),
}
TYPES |= {f"{n}x2": Packed(TYPES[n], 2) for n in ("e4m3", "e5m2", "f16", "bf16", "s16", "u16")}
TYPES |= {f"{n}x4": Packed(TYPES[n], 4) for n in ("s8", "u8")}


def exactly(operation, values, mode):
    """The exact sum, product or quotient, as IEEE 754 signs its zeros and infinities."""
    if all(map(math.isfinite, values)):
        try:
            if exact := operation(*map(Fraction, values)):
                return exact
        except ZeroDivisionError:
            pass
        else:
            # Opposite terms cancel to +0, but to -0 when rounding down.
            sign = -1 if mode == "rm" else 1
            return sign * float(operation(*(_SignedZero(value, sign) for value in values)))
    with np.errstate(all="ignore"):
        signs = (math.copysign(1, v) if v and math.isfinite(v) else v for v in values)
        return float(operation(*map(np.float64, signs)))


class _SignedZero:
    """Tracks only the sign through an operation whose result is zero."""

    def __init__(self, value, cancelled):
        self.sign, self.cancelled = math.copysign(1, value), cancelled

    def _with(self, sign):
        return _SignedZero(sign, self.cancelled)

    def __add__(self, other):
        return self._with(self.sign if self.sign == other.sign else self.cancelled)

    def __sub__(self, other):
        return self + self._with(-other.sign)

    def __mul__(self, other):
        return self._with(self.sign * other.sign)

    __truediv__ = __mul__

    def __float__(self):
        return 0.0 * self.sign * self.cancelled


def saturated(value):
    return 0.0 if math.isnan(value) or value <= 0 else min(value, 1.0)


def lanewise(function):
    return lambda *values: tuple(map(function, *values))
