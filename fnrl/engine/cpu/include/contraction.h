// Sums of products whose rows and whose depth each run over several strided axes: convolutions.
#pragma once
#include "axes.h"
#include "matmul.h"

// to[row + n] = or += the sum over depth of a[row + depth] b[depth + n], for n < N.
template <class T, int L, i64 N, class Rows, class Depth, bool Add> struct Contraction {
  using S = Summed<T>;
  using V = Vec<S, L>;
  using Tiling = Matmul<T, L, Rows::SIZE, N, 1, 0, 0, 0, false>;
  // Each row of a tile takes a register for its address. Tiles differ in height by one at most.
  static constexpr i64 TILES = (Rows::SIZE + Tiling::TALL - 1) / Tiling::TALL;
  static constexpr int SHORT = Rows::SIZE / TILES, TALLER = Rows::SIZE % TILES;

  template <int Height, int Columns> INLINE void tile(const T* a, const T* b, S* to, unsigned row) {
    constexpr int Whole = Columns / L, Tail = Columns % L, Vectors = Whole + (Tail > 0);
    V sums[Height][Vectors];
    const T* starts[Height];
    EACH(r, Height) {
      starts[r] = a + Rows::at(row + r).first;
      EACH(v, Vectors) sums[r][v] = V{};
    }
    Depth::each(0, 0, [&](i64 in_a, i64 in_b) LAMBDA {
      Vec<T, L> x[Vectors];
      EACH(v, Whole) x[v] = load<L, 1>(b + in_b + v * L, Count<L>());
      if constexpr (Tail > 0) x[Whole] = load<L, 1>(b + in_b + Whole * L, Count<Tail>());
      if constexpr (Height > 1 && IN_REGISTER<V>) EACH(v, Vectors) AVX("" : "+v"(x[v]));
      EACH(r, Height) {
        auto weight = splat<L>(starts[r][in_a]);
        EACH(v, Vectors) sums[r][v] = multiply_add(sums[r][v], weight, x[v]);
      }
    });
    auto put = [](S* at, V sum, auto count) LAMBDA {
      store<1>(at, Add ? sum + load<L, 1>(at, count) : sum, count);
    };
    EACH(r, Height) {
      S* at = to + Rows::at(row + r).second;
      EACH(v, Whole) put(at + v * L, sums[r][v], Count<L>());
      if constexpr (Tail > 0) put(at + Whole * L, sums[r][Whole], Count<Tail>());
    }
  }

  template <int Columns> INLINE void panel(const T* a, const T* b, S* to, Range tiles) {
    unsigned t = tiles.first;
    if constexpr (TALLER > 0) {
      UNROLL(1) for (; t < least(TALLER, tiles.last); ++t)
        tile<SHORT + 1, Columns>(a, b, to, t * (SHORT + 1));
    }
    UNROLL(1) for (; t < tiles.last; ++t) tile<SHORT, Columns>(a, b, to, t * SHORT + TALLER);
  }

  LOOP run(Part part, const T* a, const T* b, S* to) {
    constexpr i64 WIDTH = Tiling::WIDE * L, REST = Tiling::REST;
    const Range tiles = part.of(TILES);
    UNROLL(1) for (i64 n = 0; n + WIDTH <= N; n += WIDTH) panel<WIDTH>(a, b + n, to + n, tiles);
    if constexpr (REST > 0) panel<REST>(a, b + N - REST, to + N - REST, tiles);
  }
};
