// Sums of products whose rows and whose depth each run over several strided axes: convolutions.
#pragma once
#include "matmul.h"

// The steps of one axis in the left operand, and in the target (a row) or the right one (depth).
template <i64 Size, i64 First, i64 Second> struct Axis {
  static constexpr i64 SIZE = Size, FIRST = First, SECOND = Second;
};
struct Offsets { i64 first, second; };

// Nested axes, the outermost first.
template <class... Inner> struct Axes {
  static constexpr i64 SIZE = 1;
  INLINE Offsets at(unsigned) { return {0, 0}; }
  template <class F> INLINE void each(i64 first, i64 second, const F& visit) { visit(first, second); }
};
template <class Outer, class... Inner> struct Axes<Outer, Inner...> {
  using Rest = Axes<Inner...>;
  static constexpr i64 SIZE = Outer::SIZE * Rest::SIZE;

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

// to[row + n] = or += the sum over depth of a[row + depth] b[depth + n], for n < N.
template <class T, int L, i64 N, class Rows, class Depth, bool Add> struct Contraction {
  using V = Vec<T, L>;
  using Tiling = Matmul<T, L, Rows::SIZE, N, 1, 0, 0, 0, false>;
  // Each row of a tile takes a register for its address. Tiles differ in height by one at most.
  static constexpr i64 TILES = (Rows::SIZE + Tiling::TALL - 1) / Tiling::TALL;
  static constexpr int SHORT = Rows::SIZE / TILES, TALLER = Rows::SIZE % TILES;

  template <int Height, int Columns> INLINE void tile(const T* a, const T* b, T* to, unsigned row) {
    constexpr int Whole = Columns / L, Tail = Columns % L, Vectors = Whole + (Tail > 0);
    V sums[Height][Vectors];
    const T* starts[Height];
    EACH(r, Height) {
      starts[r] = a + Rows::at(row + r).first;
      EACH(v, Vectors) sums[r][v] = V{};
    }
    Depth::each(0, 0, [&](i64 in_a, i64 in_b) LAMBDA {
      V x[Vectors];
      EACH(v, Whole) x[v] = load<L, 1>(b + in_b + v * L, Count<L>());
      if constexpr (Tail > 0) x[Whole] = load<L, 1>(b + in_b + Whole * L, Count<Tail>());
      if constexpr (Height > 1 && IN_REGISTER<V>) EACH(v, Vectors) AVX("" : "+v"(x[v]));
      EACH(r, Height) {
        V weight = splat<L>(starts[r][in_a]);
        EACH(v, Vectors) sums[r][v] += weight * x[v];
      }
    });
    auto put = [](T* at, V sum, auto count) LAMBDA {
      store<1>(at, Add ? sum + load<L, 1>(at, count) : sum, count);
    };
    EACH(r, Height) {
      T* at = to + Rows::at(row + r).second;
      EACH(v, Whole) put(at + v * L, sums[r][v], Count<L>());
      if constexpr (Tail > 0) put(at + Whole * L, sums[r][Whole], Count<Tail>());
    }
  }

  template <int Columns> INLINE void panel(const T* a, const T* b, T* to) {
    unsigned row = 0;
    if constexpr (TALLER > 0) {
      UNROLL(1) for (; row < TALLER * (SHORT + 1); row += SHORT + 1)
        tile<SHORT + 1, Columns>(a, b, to, row);
    }
    UNROLL(1) for (; row < Rows::SIZE; row += SHORT) tile<SHORT, Columns>(a, b, to, row);
  }

  LOOP run(const T* a, const T* b, T* to) {
    constexpr i64 WIDTH = Tiling::WIDE * L, REST = Tiling::REST;
    UNROLL(1) for (i64 n = 0; n + WIDTH <= N; n += WIDTH) panel<WIDTH>(a, b + n, to + n);
    if constexpr (REST > 0) panel<REST>(a, b + N - REST, to + N - REST);
  }
};
