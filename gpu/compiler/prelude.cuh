// Comes before every source. It holds what nvcc gets from the host's C library and NVRTC lacks,
// and includes nothing, since every compile pays for it.
#pragma once

#ifdef __graphreel_no_host
#undef __host__
#define __host__
#endif

// No host code runs here, so nothing could tell the difference.
#undef __managed__
#define __managed__ __device__

// C++17 dropped it, which nvcc only warns of.
#define register

// The same types as in libcu++, which declares them again.
typedef signed char int8_t, int_least8_t, int_fast8_t;
typedef short int16_t, int_least16_t, int_fast16_t;
typedef int int32_t, int_least32_t, int_fast32_t;
typedef long long int64_t, int_least64_t, int_fast64_t, intptr_t, intmax_t;
typedef unsigned char uint8_t, uint_least8_t, uint_fast8_t;
typedef unsigned short uint16_t, uint_least16_t, uint_fast16_t, ushort;
typedef unsigned int uint32_t, uint_least32_t, uint_fast32_t, uint;
typedef unsigned long long uint64_t, uint_least64_t, uint_fast64_t, uintptr_t, uintmax_t;
typedef unsigned long ulong;
typedef long ssize_t;

#define CHAR_BIT 8
#define SCHAR_MIN (-128)
#define SCHAR_MAX 127
#define UCHAR_MAX 255
#define CHAR_MIN ('\xff' < 0 ? SCHAR_MIN : 0)
#define CHAR_MAX ('\xff' < 0 ? SCHAR_MAX : UCHAR_MAX)
#define SHRT_MIN (-SHRT_MAX - 1)
#define SHRT_MAX 0x7fff
#define USHRT_MAX 0xffff
#define INT_MIN (-INT_MAX - 1)
#define INT_MAX 0x7fffffff
#define UINT_MAX 0xffffffff
#define LONG_MIN (-LONG_MAX - 1)
#define LONG_MAX 0x7fffffffffffffffL
#define ULONG_MAX 0xffffffffffffffffUL
#define LLONG_MIN (-LLONG_MAX - 1)
#define LLONG_MAX 0x7fffffffffffffffLL
#define ULLONG_MAX 0xffffffffffffffffULL

#define INT8_MIN SCHAR_MIN
#define INT8_MAX SCHAR_MAX
#define UINT8_MAX UCHAR_MAX
#define INT16_MIN SHRT_MIN
#define INT16_MAX SHRT_MAX
#define UINT16_MAX USHRT_MAX
#define INT32_MIN INT_MIN
#define INT32_MAX INT_MAX
#define UINT32_MAX UINT_MAX
#define INT64_MIN LLONG_MIN
#define INT64_MAX LLONG_MAX
#define UINT64_MAX ULLONG_MAX
#define INTPTR_MIN INT64_MIN
#define INTPTR_MAX INT64_MAX
#define UINTPTR_MAX UINT64_MAX
#define INTMAX_MIN INT64_MIN
#define INTMAX_MAX INT64_MAX
#define UINTMAX_MAX UINT64_MAX
#define PTRDIFF_MIN LONG_MIN
#define PTRDIFF_MAX LONG_MAX
#define SIZE_MAX ULONG_MAX
#define INT8_C(value) value
#define INT16_C(value) value
#define INT32_C(value) value
#define INT64_C(value) value##LL
#define UINT8_C(value) value
#define UINT16_C(value) value
#define UINT32_C(value) value##U
#define UINT64_C(value) value##ULL

#define FLT_RADIX 2
#define FLT_MANT_DIG 24
#define FLT_DIG 6
#define FLT_MIN_EXP (-125)
#define FLT_MAX_EXP 128
#define FLT_MIN_10_EXP (-37)
#define FLT_MAX_10_EXP 38
#define FLT_EPSILON 1.1920928955078125e-7F
#define FLT_TRUE_MIN 1.4012984643248171e-45F
#define FLT_MIN 1.1754943508222875e-38F
#define FLT_MAX 3.4028234663852886e38F
#define DBL_MANT_DIG 53
#define DBL_DIG 15
#define DBL_MIN_EXP (-1021)
#define DBL_MAX_EXP 1024
#define DBL_MIN_10_EXP (-307)
#define DBL_MAX_10_EXP 308
#define DBL_EPSILON 2.2204460492503131e-16
#define DBL_TRUE_MIN 4.9406564584124654e-324
#define DBL_MIN 2.2250738585072014e-308
#define DBL_MAX 1.7976931348623157e308

#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#define NAN __builtin_bit_cast(float, 0x7fc00000)
#define HUGE_VALF __builtin_bit_cast(float, 0x7f800000)
#define HUGE_VAL __builtin_bit_cast(double, 0x7ff0000000000000)
#define M_E 2.7182818284590452354
#define M_LOG2E 1.4426950408889634074
#define M_LOG10E 0.43429448190325182765
#define M_LN2 0.69314718055994530942
#define M_LN10 2.30258509299404568402
#define M_PI 3.14159265358979323846
#define M_PI_2 1.57079632679489661923
#define M_PI_4 0.78539816339744830962
#define M_1_PI 0.31830988618379067154
#define M_2_PI 0.63661977236758134308
#define M_2_SQRTPI 1.12837916709551257390
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440

#define RAND_MAX INT_MAX
#define offsetof(type, member) ((size_t)__INTADDR__(&((type*)0)->member))

namespace std {
using ::size_t; using ::ptrdiff_t; using ::intptr_t; using ::uintptr_t;
using ::int8_t; using ::int16_t; using ::int32_t; using ::int64_t;
using ::uint8_t; using ::uint16_t; using ::uint32_t; using ::uint64_t;
using ::memcpy; using ::memset; using ::printf; using ::malloc; using ::free;
using ::abs; using ::fabs; using ::fmin; using ::fmax; using ::fdim; using ::fma; using ::fmod;
using ::remainder; using ::remquo; using ::copysign; using ::nextafter; using ::modf;
using ::nan; using ::nanf;
using ::ceil; using ::floor; using ::trunc; using ::round; using ::lround; using ::llround;
using ::rint; using ::lrint; using ::llrint; using ::nearbyint;
using ::frexp; using ::ldexp; using ::scalbn; using ::ilogb; using ::logb;
using ::sqrt; using ::cbrt; using ::hypot; using ::pow;
using ::exp; using ::exp2; using ::expm1; using ::log; using ::log2; using ::log10; using ::log1p;
using ::sin; using ::cos; using ::tan; using ::asin; using ::acos; using ::atan; using ::atan2;
using ::sinh; using ::cosh; using ::tanh; using ::asinh; using ::acosh; using ::atanh;
using ::erf; using ::erfc; using ::lgamma; using ::tgamma;
using ::isfinite; using ::isinf; using ::isnan; using ::signbit;
using ::fabsf; using ::fminf; using ::fmaxf; using ::floorf; using ::ceilf; using ::sqrtf;
using ::powf; using ::expf; using ::logf; using ::sinf; using ::cosf; using ::tanhf;
}

// What signatures.py reads. The names are reserved ones, out of reach of the source's macros.
namespace __graphreel {

// Declared type, element type, is a pointer, points to const, alignment of the element.
template <class, class, bool, bool, int> struct __p;
template <class...> struct __list;

template <class _Tp, bool = __is_enum(_Tp)> struct __stored { typedef _Tp __type; };
template <class _Tp> struct __stored<_Tp, true> { typedef __underlying_type(_Tp) __type; };

template <class _Tp, class = void> struct __aligned { enum { __to = 1 }; };
template <class _Tp> struct __aligned<_Tp, decltype(void(sizeof(_Tp)))> {
  enum { __to = alignof(_Tp) };
};

template <class _Dp, class _Tp, bool _Const = false> struct __pointee {
  typedef __p<_Dp, typename __stored<_Tp>::__type, true, _Const, __aligned<_Tp>::__to> __type;
};
template <class _Dp, class _Tp, bool _Const>
struct __pointee<_Dp, const _Tp, _Const> : __pointee<_Dp, _Tp, true> {};
template <class _Dp, class _Tp, bool _Const>
struct __pointee<_Dp, volatile _Tp, _Const> : __pointee<_Dp, _Tp, _Const> {};
template <class _Dp, class _Tp, bool _Const>
struct __pointee<_Dp, const volatile _Tp, _Const> : __pointee<_Dp, _Tp, true> {};

template <class _Tp> struct __element { typedef _Tp __type; };
template <class _Tp, size_t _Np> struct __element<_Tp[_Np]> : __element<_Tp> {};

template <class _Tp> struct __parameter {
  typedef __p<_Tp, typename __stored<_Tp>::__type, false, false, 1> __type;
};
template <class _Tp> struct __parameter<_Tp*> : __pointee<_Tp*, typename __element<_Tp>::__type> {};
template <class _Tp> struct __parameter<_Tp&> : __pointee<_Tp&, typename __element<_Tp>::__type> {};

template <class> struct __describe { typedef __list<> __type; };
template <class... _Ts> struct __describe<void(_Ts...)> {
  typedef __list<typename __parameter<_Ts>::__type...> __type;
};

template <class> __global__ void __probe() {}

}
