// Elementwise functions. The common float32 ones are vectorised; the rest call libm lane by lane.
#pragma once
#include "vector.h"

#define LIBM_1(name, function)                                                                  \
  template <class V> static inline V name(V x) {                                                \
    for (int l = 0; l < LANES<V>; ++l)                                                          \
      x[l] = sizeof(x[l]) == 4 && FLOATING<Element<V>> ? __builtin_##function##f(x[l])          \
                                                       : __builtin_##function(x[l]);            \
    return x;                                                                                   \
  }
#define UNARY(name) LIBM_1(name##_, name)
UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(asinh) UNARY(acosh)
UNARY(atanh) UNARY(erf) UNARY(erfc) UNARY(lgamma) UNARY(exp2) UNARY(log2) UNARY(log10)
LIBM_1(libm_exp, exp) LIBM_1(libm_expm1, expm1) LIBM_1(libm_log, log) LIBM_1(libm_log1p, log1p)
LIBM_1(libm_tanh, tanh) LIBM_1(libm_sin, sin) LIBM_1(libm_cos, cos) LIBM_1(libm_sqrt, sqrt)

#define ROUNDING(name)                                                                          \
  LIBM_1(libm_##name, name)                                                                     \
  template <class V> INLINE V name##_(V x) { return FLOATING<Element<V>> ? libm_##name(x) : x; }
ROUNDING(floor) ROUNDING(ceil) ROUNDING(trunc) ROUNDING(rint)

// `formula` of the scalars `a` and `b`, of type `T`, for each lane.
#define BINARY(name, ...)                                                                       \
  template <class V> static inline V name(V x, V y) {                                           \
    using T = Element<V>;                                                                       \
    for (int l = 0; l < LANES<V>; ++l) x[l] = [](T a, T b) -> T { __VA_ARGS__ }(x[l], y[l]);    \
    return x;                                                                                   \
  }
// Integer division never traps: a lane past the end of a row, or a diverged member, may hold 0.
BINARY(fmod_, if constexpr (FLOATING<T>) return __builtin_fmod(a, b);
       else return b == 0 || i64(b) == -1 ? 0 : a % b;)
BINARY(trunc_divide_, if constexpr (FLOATING<T>) return __builtin_trunc(a / b);
       else return b == 0 ? 0 : i64(b) == -1 ? -a : a / b;)
BINARY(atan2_, return __builtin_atan2(a, b);)
BINARY(pow_, if constexpr (FLOATING<T>) return __builtin_pow(a, b); else {
  T power = b < 0 && a != 1 && a != -1 ? 0 : 1;
  for (unsigned long rest = b; rest; rest >>= 1, a *= a) power *= rest & 1 ? a : 1;
  return power;
})

template <class V> INLINE V remainder_(V a, V b) {
  V rest = fmod_(a, b);
  return (rest != 0) & ((rest < 0) != (b < 0)) ? rest + b : rest;
}
template <class V> INLINE V floor_divide_(V a, V b) {
  V rest = fmod_(a, b);
  V below = (rest != 0) & ((rest < 0) != (b < 0)) ? all<V>(1) : V{};
  if constexpr (FLOATING<Element<V>>) return b == 0 ? a / b : rint_((a - rest) / b) - below;
  else return trunc_divide_(a, b) - below;
}

template <class V> INLINE V shift_left(V x, V places) {
  constexpr Element<V> top = 8 * sizeof(x[0]) - 1;
  return (places & ~top) == 0 ? x << (places & top) : V{};
}
template <class V> INLINE V shift_right(V x, V places) {
  constexpr Element<V> top = 8 * sizeof(x[0]) - 1;
  return (places & ~top) == 0 ? x >> (places & top) : x < 0 ? ~V{} : V{};
}

template <class V> INLINE V abs_(V x) {
  using Bits = decltype(x < x);
  if constexpr (FLOATING<Element<V>>) return V(Bits(x) & ~Bits(-V{}));
  else return x < 0 ? -x : x;
}
template <class V> INLINE V lerp_(V a, V b, V w) {
  return abs_(w) < Element<V>(0.5) ? a + w * (b - a) : b - (b - a) * (1 - w);
}

template <class V> constexpr bool SINGLE = sizeof(Element<V>) == 4 && FLOATING<Element<V>>;
#ifdef __AVX2__
template <class V> constexpr bool IN_REGISTER =
    SINGLE<V> && sizeof(V) >= 16 && sizeof(V) <= VECTOR_BYTES;
#define AVX(...) asm(__VA_ARGS__)
#else
template <class V> constexpr bool IN_REGISTER = false;
#define AVX(...) void()  // Clang for ARM refuses x86's registers even in a discarded branch
#endif

// Limits that let NaN through. Compilers spend two or three instructions where one will do.
template <class V> INLINE V at_most(V x, Element<V> high) {
  if constexpr (IN_REGISTER<V>) AVX("vminps %1, %2, %0" : "=v"(x) : "v"(x), "v"(all<V>(high)));
  else x = x > high ? all<V>(high) : x;
  return x;
}
template <class V> INLINE V at_least(V x, Element<V> low) {
  if constexpr (IN_REGISTER<V>) AVX("vmaxps %1, %2, %0" : "=v"(x) : "v"(x), "v"(all<V>(low)));
  else x = x < low ? all<V>(low) : x;
  return x;
}
template <class V> INLINE V within(V x, f32 low, f32 high) {
  return at_most(at_least(x, low), high);
}
template <class V> INLINE V relu_(V x) { return at_least(x, 0); }

template <class V> INLINE V sqrt_(V x) {
  if constexpr (IN_REGISTER<V>) AVX("vsqrtps %1, %0" : "=v"(x) : "v"(x));
  else x = libm_sqrt(x);
  return x;
}

// c0 + x * (c1 + x * ...)
template <class V, class... C> INLINE V series(V x, f32 first, C... rest) {
  if constexpr (sizeof...(rest) == 0) return all<V>(first);
  else return first + x * series(x, rest...);
}


constexpr f32 LN2_HIGH = 0.693359375f, LN2_LOW = -2.12194440e-4f;
constexpr f32 ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

// exp(x) = 2^power * (1 + rest), by Taylor's series on |r| <= ln(2) / 2.
template <class V> struct Exponential {
  using Bits = Vec<i32, LANES<V>>;
  Bits power;
  V rest;
  LAMBDA explicit Exponential(V x) {
    V shifted = x * 1.44269504f + ROUNDER, whole = shifted - ROUNDER;
    V r = x - whole * LN2_HIGH - whole * LN2_LOW;
    power = Bits(shifted) - Bits(all<V>(ROUNDER));
    rest = r + r * r * series(r, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f);
  }
  INLINE V two_to(Bits n) { return V((n + 127) << 23); }
};

template <class V> INLINE V exp_(V x) {
  if constexpr (SINGLE<V>) {
    Exponential<V> e(within(x, -105, 89));
    return (1 + e.rest) * e.two_to(e.power >> 1) * e.two_to(e.power - (e.power >> 1));
  } else return libm_exp(x);
}

template <class V> INLINE V expm1_(V x) {
  if constexpr (SINGLE<V>) {
    Exponential<V> e(within(x, -30, 89));
    V half = e.two_to(e.power - 1);
    return e.power == 0 ? e.rest : 2 * (half * e.rest + (half - 0.5f));
  } else return libm_expm1(x);
}

template <class V> INLINE V sigmoid_(V x) { return 1 / (1 + exp_(-x)); }

// x P(x^2) / Q(x^2), fitted on [0, 9] by Lawson's iteration to a relative error of 2.2e-8.
template <class V> INLINE V tanh_(V x) {
  if constexpr (SINGLE<V>) {
    using Bits = Vec<i32, LANES<V>>;
    V size = at_most(abs_(x), 9.5f), z = size * size;
    V p = series(z, 1, 0.133839804f, 0.00349899624f, 2.06612653e-5f, 1.34198259e-8f);
    V q = series(z, 1, 0.467173019f, 0.025890207f, 3.29103864e-4f, 7.80473098e-7f);
    return V(Bits(at_most(size * p / q, 1)) | (Bits(x) & Bits(-V{})));
  } else return libm_tanh(x);
}

// x = 2^power * m with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1)).
template <class V> INLINE V log_(V x) {
  if constexpr (SINGLE<V>) {
    using Bits = Vec<i32, LANES<V>>;
    constexpr f32 infinity = __builtin_inff();
    Bits power = (Bits(x) - Bits(all<V>(0.70710678f))) >> 23;
    V f = V(Bits(x) - (power << 23)) - 1, s = f / (2 + f), z = s * s, n = cast<f32>(power);
    V near = f - s * (f - z * series(z, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f));
    V special = x == 0 ? all<V>(-infinity) : x < 0 ? all<V>(__builtin_nanf("")) : x;
    return (x > 0) & (x < infinity) ? n * LN2_HIGH + (n * LN2_LOW + near) : special;
  } else return libm_log(x);
}

template <class V> INLINE V log1p_(V x) {
  if constexpr (SINGLE<V>) {
    V u = 1 + x, lost = (x - (u - 1)) / u;
    return log_(u) + (lost == lost ? lost : V{});
  } else return libm_log1p(x);
}

// sin(x + quarters * pi / 2). The reduction is exact enough below 8192; libm takes the rest.
template <int Quarters, class V> INLINE V sine(V x) {
  if constexpr (SINGLE<V>) {
    using Bits = Vec<i32, LANES<V>>;
    Bits large = abs_(x) > 8192.f;
    i32 any = 0;
    EACH(l, LANES<V>) any |= large[l];
    V shifted = x * 0.636619772f + ROUNDER, n = shifted - ROUNDER;
    V r = x - n * 0x1.92p0f - n * 0x1.fb4p-12f - n * 0x1.444p-24f - n * 0x1.68c234p-39f, z = r * r;
    V sin = r + r * z * series(z, -1 / 6.f, 1 / 120.f, -1 / 5040.f, 1 / 362880.f);
    V cos = series(z, 1, -1 / 2.f, 1 / 24.f, -1 / 720.f, 1 / 40320.f, -1 / 3628800.f);
    Bits quarter = Bits(shifted) + Quarters;
    V result = V(Bits((quarter & 1) == 0 ? sin : cos) ^ ((quarter & 2) << 30));
    if (__builtin_expect(!any, 1)) return result;
  }
  return Quarters ? libm_cos(x) : libm_sin(x);
}
template <class V> INLINE V sin_(V x) { return sine<0>(x); }
template <class V> INLINE V cos_(V x) { return sine<1>(x); }
