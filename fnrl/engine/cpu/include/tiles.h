// Products of bfloat16 pairs on AMX's tiles, for dense layers and convolutions alike.
#pragma once
#include "axes.h"
#include "matmul.h"

// One of the two walks that `Axes` describes.
template <class Of, bool Second> struct Walk {
  static constexpr i64 SIZE = Of::SIZE, STEP = Second ? Of::STEPS.second : Of::STEPS.first;
  INLINE i64 at(unsigned index) { return Second ? Of::at(index).second : Of::at(index).first; }
  // Whether the 16 places from `index`, a multiple of 16, all exist and are `STEP` apart.
  INLINE bool is_even(unsigned index) {
    return SIZE % 32 == 0 && Of::RUN % 16 == 0 || (index < SIZE && index % Of::RUN + 16 <= Of::RUN);
  }
};

struct alignas(64) Square { i32 at[16][16]; };
struct Place { const i32* start; i64 pitch; };

// The 16 by 16 entries p[Down::at(i) + Across::at(j)] from (top, left), with zeros past either end.
// They are copied to `spare` unless a tile can load them where they are.
template <class Down, class Across>
INLINE Place square(const i32* p, i64 top, i64 left, Square& spare) {
  if (Across::STEP == 1 && Across::is_even(left)) {
    p += Across::at(left);
    if (Down::is_even(top)) return {p + Down::at(top), Down::STEP * 4};
    for (int i = 0; i < 16; ++i) {
      Vec<i32, 16> row{};
      if (top + i < Down::SIZE) row = load<16, 1>(p + Down::at(top + i), Count<16>());
      store<1>(spare.at[i], row, Count<16>());
    }
  } else if (Down::STEP == 1 && Down::is_even(top)) {
    Square turned{};
    for (int j = 0; j < least(16, Across::SIZE - left); ++j)
      __builtin_memcpy(turned.at[j], p + Down::at(top) + Across::at(left + j), 64);
    transpose<16, 16, 16, 16>((f32*)turned.at, (f32*)spare.at);
  } else {
    spare = {};
    for (int i = 0; i < least(16, Down::SIZE - top); ++i)
      for (int j = 0; j < least(16, Across::SIZE - left); ++j)
        spare.at[i][j] = p[Down::at(top + i) + Across::at(left + j)];
  }
  return {spare.at[0], 64};
}

// The sum over depth of a[row + depth] b[depth + n], for n < N. As in `Matmul`, each vector of the
// result goes to `finish(row, column, vector, count)`.
template <i64 N, class Rows, class Depth> struct Tiles {
  using Columns = Walk<Axes<Axis<N, 1, 0>>, false>;
  static constexpr i64 M = Rows::SIZE;

  // Four tiles hold the sums, and two hold each operand.
  LOOP block(TileUnit& unit, const i32* a, const i32* b, i64 row, i64 column, f32 (*sums)[32]) {
    Square spare[4];
    unit.zero<0>(), unit.zero<1>(), unit.zero<2>(), unit.zero<3>();
    UNROLL(1) for (i64 k = 0; k < Depth::SIZE; k += 16) {
      Place of_a[2], of_b[2];
      EACH(h, 2) {
        of_a[h] = square<Walk<Rows, false>, Walk<Depth, false>>(a, row + 16 * h, k, spare[h]);
        of_b[h] = square<Walk<Depth, true>, Columns>(b, k, column + 16 * h, spare[2 + h]);
      }
      unit.load<4>(of_a[0].start, of_a[0].pitch), unit.load<6>(of_b[0].start, of_b[0].pitch);
      unit.multiply<0, 4, 6>();
      unit.load<7>(of_b[1].start, of_b[1].pitch), unit.multiply<1, 4, 7>();
      unit.load<5>(of_a[1].start, of_a[1].pitch), unit.multiply<2, 5, 6>();
      unit.multiply<3, 5, 7>();
    }
    unit.store<0>(sums[0], 128), unit.store<1>(sums[0] + 16, 128);
    unit.store<2>(sums[16], 128), unit.store<3>(sums[16] + 16, 128);
  }

  template <class F> INLINE void run(Part part, const i32* a, const i32* b, const F& finish) {
    TileUnit unit;
    const auto [rows, columns] = part.of((M + 31) / 32, (N + 31) / 32);
    UNROLL(1) for (i64 column = 32 * columns.first; column < 32 * columns.last; column += 32)
      UNROLL(1) for (i64 row = 32 * rows.first; row < 32 * rows.last; row += 32) {
        alignas(64) f32 sums[32][32];
        block(unit, a, b, row, column, sums);
        UNROLL(1) for (int r = 0; r < least(32, M - row); ++r) EACH(h, 2) {
          const i64 at = column + 16 * h;
          const auto vector = load<16, 1>(sums[r] + 16 * h, Count<16>());
          if (N % 32 == 0 || at + 16 <= N) finish(row + r, at, vector, Count<16>());
          else if constexpr (N % 16 > 0) {
            if (at < N) finish(row + r, at, vector, Count<N % 16>());
          }
        }
      }
  }
};

// As `Contraction`.
template <i64 N, class Rows, class Depth, bool Add> struct TiledContraction {
  LOOP run(Part part, const i32* a, const i32* b, f32* to) {
    Tiles<N, Rows, Depth>::run(part, a, b, [=](i64 row, i64 column, auto sum, auto count) LAMBDA {
      f32* at = to + Rows::at(row).second + column;
      store<1>(at, Add ? sum + load<16, 1>(at, count) : sum, count);
    });
  }
};
