// Arithmetic on single elements, where NumPy's meaning differs from C++'s.

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;

template <class T> constexpr bool is_signed = T(-1) < T(0);
template <class T> constexpr bool is_real = T(0) < T(0.5) && T(0.5) < T(1);
template <class T> constexpr int bits = 8 * sizeof(T);

template <class T> __device__ T infinity() { return __int_as_float(0x7f800000); }
template <class T> __device__ T not_a_number() { return __int_as_float(0x7fc00000); }

template <class T> __device__ T highest() {
    if constexpr (is_real<T>) return infinity<T>();
    else return T(~0ULL >> (64 - bits<T> + is_signed<T>));
}
template <class T> __device__ T lowest() {
    return is_signed<T> ? T(-highest<T>() - 1) : T(0);
}

template <class T> __device__ constexpr T cdiv(T size, int unit) { return (size + unit - 1) / unit; }

// A NaN on either side wins.
template <class T> __device__ T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> __device__ T maximum(T a, T b) { return a > b || a != a ? a : b; }

template <class T> __device__ T sign(T a) { return a != a ? a : T((a > 0) - (a < 0)); }
template <class T> __device__ T magnitude(T a) { return a < 0 ? T(-uint64(a)) : a; }

__device__ inline int compare(int64 a, uint64 b) { return a < 0 || uint64(a) < b ? -1 : a != b; }
__device__ inline int compare(uint64 a, int64 b) { return -compare(b, a); }

template <class T, class Real> __device__ T saturate(Real a) {
    const T low = lowest<T>(), high = highest<T>();
    return a != a ? T(0) : a <= Real(low) ? low : a >= Real(high) ? high : T(a);
}

// Integer division rounds down, and by zero gives zero. -1 is apart since it can overflow.
template <class T> __device__ T truncated_modulo(T a, T b) {
    return b == 0 || (is_signed<T> && b == T(-1)) ? T(0) : T(a % b);
}
template <class T> __device__ T modulo(T a, T b) {
    const T rest = truncated_modulo(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? T(rest + b) : rest;
}
template <class T> __device__ T quotient(T a, T b) {
    if (b == 0) return 0;
    if (is_signed<T> && b == T(-1)) return T(-uint64(a));
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

template <class T> __device__ T real_modulo(T a, T b) {
    const T rest = fmod(a, b);
    return rest == 0 ? copysign(T(0), b) : (rest < 0) != (b < 0) ? rest + b : rest;
}
template <class T> __device__ T real_quotient(T a, T b) {
    if (b == 0) return a / b;
    const T rest = fmod(a, b);
    const T close = (a - rest) / b - T(rest != 0 && (rest < 0) != (b < 0));
    if (close == 0) return copysign(T(0), a / b);
    return floor(close) + T(close - floor(close) > T(0.5));
}

template <class T> __device__ T power(T base, T exponent) {
    uint64 result = 1, square = base;
    for (uint64 left = exponent; left; left >>= 1, square *= square)
        if (left & 1) result *= square;
    return T(result);
}

template <class T> __device__ T shift_left(T a, T by) {
    return uint64(by) < bits<T> ? T(uint64(a) << by) : T(0);
}
template <class T> __device__ T shift_right(T a, T by) {
    return uint64(by) < bits<T> ? T(a >> by) : a < 0 ? T(-1) : T(0);
}

template <class T> __device__ T log_add_exp(T a, T b) {
    return a == b ? a + T(0.6931471805599453) : maximum(a, b) + log1p(exp(-fabs(a - b)));
}

template <class T> __device__ void add_product(T& total, T a, T b) {
    if constexpr (is_real<T>) total = fma(a, b, total);
    else total += a * b;
}

// Fails the replay without a fault. The kernel goes on with a harmless value.
struct Alarm {
    uint32* status;
    uint32 number;
    __device__ int raise() const { return atomicCAS(status, 0, number), 0; }
};

template <class T> __device__ int64 checked_id(T id, int64 size, Alarm alarm) {
    const uint64 position = id < 0 ? uint64(id) + size : uint64(id);
    return position < uint64(size) ? int64(position) : alarm.raise();
}
// Python's integers never wrap around. `roughly` is the same result, worked out in doubles.
__device__ inline int64 checked_integer(int64 result, double roughly, Alarm alarm) {
    return fabs(roughly) < 0x1.ffffp62 ? result : alarm.raise();
}
template <class T> __device__ T checked_exponent(T exponent, Alarm alarm) {
    return exponent < 0 ? alarm.raise() : exponent;
}
