// Large matrix products that skip the zeros of their left operand, as a ReLU leaves them.
// Each sum takes its other terms in the dense order, so the choice changes no result.
#pragma once
#include "matmul.h"

// As `Matmul`, for eight lanes of f32. A block of b is 64 by 64, and stays in the first cache.
template <i64 M, i64 N, i64 K, i64 ARow, i64 AStep, i64 BStep> struct Sparse {
  using V = Vec<f32, 8>;
  using Bits = unsigned long;  // of a row's 64 entries in a block: those that are not zero
  static constexpr int SIDE = 64, ROWS = least(M, 256), DEPTHS = K / SIDE;
  // The bound on K keeps the scratch arrays, on the stack, near 200 KB.
  static constexpr bool FITS = N % SIDE == 0 && K % SIDE == 0 && K <= 4096 && M >= 32 &&
                               M * N * K >= 1 << 22 && (AStep == 1 || (ARow == 1 && M % 8 == 0));

  // From a sample. The dense product is as fast when about 70% of the entries are not zero.
  INLINE bool pays(const f32* a) {
    constexpr unsigned SAMPLES = 256;
    unsigned kept = 0;
    UNROLL(1) for (unsigned i = 0; i < SAMPLES; ++i)
      kept += a[i * M / SAMPLES * ARow + i * 67 % K * AStep] != 0;
    return kept < SAMPLES * 0.62;
  }

  INLINE void mark(const f32* a, i64 rows, Bits (*bits)[ROWS]) {
    if constexpr (AStep == 1) {
      for (i64 r = 0; r < rows; ++r)
        for (i64 d = 0; d < DEPTHS; ++d) {
          Bits found = 0;
#ifdef __AVX2__
          EACH(v, 8) {
            const V x = load<8, 1>(a + r * ARow + d * SIDE + v * 8, Count<8>());
            found |= Bits(__builtin_ia32_movmskps256(V(x != 0))) << v * 8;
          }
#endif
          bits[d][r] = found;
        }
    } else {
      for (i64 d = 0; d < DEPTHS; ++d)
        for (i64 r = 0; r < rows; r += 8) {
          Vec<unsigned, 8> halves[2] = {};
          EACH(h, 2) UNROLL(4) for (int k = 31; k >= 0; --k) {
            const V x = load<8, 1>(a + r + (d * SIDE + h * 32 + k) * AStep, Count<8>());
            halves[h] = halves[h] + halves[h] - Vec<unsigned, 8>(x != 0);
          }
          EACH(l, 8) bits[d][r + l] = halves[0][l] | Bits(halves[1][l]) << 32;
        }
    }
  }

  // sums[rows, 64] = a[rows, K] b[K, 64]
  LOOP panel(const f32* a, const f32* b, i64 rows, const Bits (*bits)[ROWS], V (*sums)[8]) {
    UNROLL(1) for (i64 d = 0; d < DEPTHS; ++d) {
      V block[SIDE][8];
      Vec<i32, 8> unbounded{};
      for (i64 k = 0; k < SIDE; ++k) EACH(v, 8) {
        const V x = block[k][v] = load<8, 1>(b + (d * SIDE + k) * BStep + v * 8, Count<8>());
        unbounded |= x - x != 0;
      }
      Bits forced = 0;  // zero times an infinity is NaN, so then nothing is skipped
      EACH(l, 8) forced |= i64(unbounded[l]);
      UNROLL(1) for (i64 r = 0; r < rows; ++r) {
        const f32* row = a + r * ARow + d * SIDE * AStep;
        if constexpr (AStep == 1) EACH(line, 4) __builtin_prefetch(row + 2 * ARow + line * 16);
        V partial[8] = {};
        if (d) EACH(v, 8) partial[v] = sums[r][v];
        for (Bits left = bits[d][r] | forced; left; left &= left - 1) {
          const i64 k = __builtin_ctzl(left);
          const V weight = splat<8>(row[k * AStep]), *x = block[k];
          asm("" : "+r"(x));  // one address for the eight loads
          EACH(v, 8) partial[v] += weight * x[v];
        }
        EACH(v, 8) sums[r][v] = partial[v];
      }
    }
  }

  template <class F> INLINE void run(const f32* a, const f32* b, const F& finish) {
    Bits bits[DEPTHS][ROWS];
    V sums[ROWS][8];
    UNROLL(1) for (i64 first = 0; first < M; first += ROWS) {
      const i64 rows = least(ROWS, M - first);
      mark(a + first * ARow, rows, bits);
      UNROLL(1) for (i64 column = 0; column < N; column += SIDE) {
        panel(a + first * ARow, b + column, rows, bits, sums);
        for (i64 r = 0; r < rows; ++r)
          UNROLL(2) for (int v = 0; v < 8; ++v)
            finish(first + r, column + v * 8, sums[r][v], Count<8>());
      }
    }
  }
};

// The sparse form is tuned for AVX2, and is used nowhere else.
template <class T, int L, i64 M, i64 N, i64 K, i64 ARow, i64 AStep, i64 BStep, bool Padded>
struct DenseOrSparse {
  template <class F> INLINE void run(const T* a, const T* b, const F& finish) {
    using Skipping = Sparse<M, N, K, ARow, AStep, BStep>;
    if constexpr (VECTOR_BYTES == 32 && L == 8 && sizeof(T) == 4 && FLOATING<T>)
      if constexpr (Skipping::FITS)
        if (Skipping::pays(a)) return Skipping::run(a, b, finish);
    Matmul<T, L, M, N, K, ARow, AStep, BStep, Padded>::run(a, b, finish);
  }
};
