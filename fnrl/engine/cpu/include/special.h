// Special functions that libm lacks, computed lane by lane in double precision.
#pragma once
#include "maths.h"

constexpr f64 PI = 3.14159265358979323846;

// The n-th derivative of digamma for x > 0. The recurrence carries x up to where the asymptotic
// series in Bernoulli numbers is exact (DLMF 5.5.2, 5.11.2, 5.15.5 and 5.15.9).
static inline f64 polygamma_above_zero(int n, f64 x) {
  constexpr f64 BERNOULLI[] = {1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66, -691. / 2730, 7. / 6};
  auto over_power = [n](f64 x) {  // n! / x^(n + 1)
    f64 inverse = 1 / x, result = inverse;
    for (int k = 1; k <= n; ++k) result *= k * inverse;
    return result;
  };
  f64 total = 0;
  for (; x < 12 + 2 * n; x += 1) total += over_power(x);
  f64 first = over_power(x), term = first * (n + 1) / (2 * x);
  total += (n == 0 ? -__builtin_log(x) : __builtin_isinf(x) ? 0 : first * x / n) + first / 2;
  for (int k = 1; k <= 7; ++k) {
    total += BERNOULLI[k - 1] * term;
    term *= (2. * k + n) * (2 * k + n + 1) / ((2 * k + 1) * (2 * k + 2) * x * x);
  }
  return n % 2 ? total : -total;
}

// Below zero it reflects (DLMF 5.15.6), with the derivative of cot as a polynomial in cot.
static inline f64 polygamma(int n, f64 x) {
  if (!(x <= 0)) return polygamma_above_zero(n, x);
  if (n == 0 && x == 0) return -1 / x;
  const f64 fraction = x - __builtin_rint(x), pole = __builtin_inf();
  if (fraction == 0) return n == 0 ? __builtin_nan("") : n % 2 ? pole : -pole;
  f64 powers[n + 3];
  for (int k = 0; k < n + 3; ++k) powers[k] = k == 1 ? PI : 0;
  for (int order = 0; order < n; ++order) {
    f64 lower = 0;
    for (int k = 0; k <= n + 1; ++k) {
      f64 next = -PI * ((k + 1) * powers[k + 1] + (k - 1) * lower);
      lower = powers[k], powers[k] = next;
    }
  }
  f64 cot = 1 / __builtin_tan(PI * fraction), derivative = 0;
  for (int k = n + 1; k >= 0; --k) derivative = derivative * cot + powers[k];
  return (n % 2 ? -1 : 1) * polygamma_above_zero(n, 1 - x) - derivative;
}

// Halley's method on erf, or in the tails on erfc, which keeps its digits there. It starts from
// the leading terms of the expansion at 0 or at 1.
static inline f64 inverse_erf(f64 y) {
  const f64 size = __builtin_fabs(y), rest = 1 - size, half_root_pi = 0.88622692545275801365;
  if (!(size < 1)) return size == 1 ? y * __builtin_inf() : __builtin_nan("");
  const bool tail = size > 0.8;
  f64 x = half_root_pi * size * (1 + PI / 12 * size * size);
  if (tail) {
    f64 square = -__builtin_log(rest);
    x = __builtin_sqrt(square - __builtin_log(PI * square) / 2);
  }
  for (int step = 0; step < 3; ++step) {
    f64 error = tail ? rest - __builtin_erfc(x) : __builtin_erf(x) - size;
    f64 newton = error * half_root_pi * __builtin_exp(x * x);
    x -= newton / (1 + x * newton);
  }
  return __builtin_copysign(x, y);
}

BINARY(polygamma_, return polygamma(a, b);)
template <class V> INLINE V digamma_(V x) { return polygamma_(V{}, x); }
template <class V> static inline V erfinv_(V x) {
  for (int l = 0; l < LANES<V>; ++l) x[l] = inverse_erf(x[l]);
  return x;
}
