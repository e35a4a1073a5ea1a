// The rows and the depth of a product, where each runs over several strided axes.
#pragma once
#include "vector.h"

// The steps of one axis in the left operand, and in the target (a row) or the right one (depth).
template <i64 Size, i64 First, i64 Second> struct Axis {
  static constexpr i64 SIZE = Size, FIRST = First, SECOND = Second;
};
struct Offsets { i64 first, second; };

// Nested axes, the outermost first. `RUN` is the size of the innermost.
template <class... Inner> struct Axes {
  static constexpr i64 SIZE = 1, RUN = 1;
  static constexpr Offsets STEPS = {0, 0};
  INLINE Offsets at(unsigned) { return {0, 0}; }
  template <class F> INLINE void each(i64 first, i64 second, const F& visit) { visit(first, second); }
};
template <class Outer, class... Inner> struct Axes<Outer, Inner...> {
  using Rest = Axes<Inner...>;
  static constexpr i64 SIZE = Outer::SIZE * Rest::SIZE;
  static constexpr i64 RUN = sizeof...(Inner) ? Rest::RUN : Outer::SIZE;
  static constexpr Offsets STEPS =
      sizeof...(Inner) ? Rest::STEPS : Offsets{Outer::FIRST, Outer::SECOND};

  INLINE Offsets at(unsigned index) {
    const i64 outer = index / unsigned(Rest::SIZE);
    const Offsets rest = Rest::at(index % unsigned(Rest::SIZE));
    return {outer * Outer::FIRST + rest.first, outer * Outer::SECOND + rest.second};
  }

  template <class F> INLINE void each(i64 first, i64 second, const F& visit) {
    if constexpr (sizeof...(Inner) == 0) {
      UNROLL(4) for (i64 i = 0; i < Outer::SIZE; ++i)
        visit(first + i * Outer::FIRST, second + i * Outer::SECOND);
    } else {
      UNROLL(1) for (i64 i = 0; i < Outer::SIZE; ++i)
        Rest::each(first + i * Outer::FIRST, second + i * Outer::SECOND, visit);
    }
  }
};
