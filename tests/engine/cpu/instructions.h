// In place of the compiler's own `instructions.h`: the same instructions in plain C++, as Intel's
// manual (volume 2, VDPBF16PS and TDPBF16PS) describes them.
#pragma once
#include "vector.h"

static f32 half_of(i32 pair, int high) {
  const unsigned bits = high ? pair & 0xffff0000u : unsigned(pair) << 16;
  f32 x;
  __builtin_memcpy(&x, &bits, 4);
  return x;
}

static void add_each_pair(f32* sum, const i32* a, const i32* b, int lanes) {
  for (int l = 0; l < lanes; ++l)
    for (int high = 1; high >= 0; --high) sum[l] += half_of(a[l], high) * half_of(b[l], high);
#ifdef PLANTED_FAULT
  sum[3] = 0;
#endif
}

template <class V, class Pairs> __attribute__((noinline)) V add_pairs(V sum, Pairs a, Pairs b) {
  add_each_pair((f32*)&sum, (i32*)&a, (i32*)&b, LANES<V>);
  return sum;
}

template <class Pairs> LOOP store_chosen_halves(i32* p, Pairs x, unsigned chosen) {
  for (int h = 0; h < 32; ++h)
    if (chosen >> h & 1) ((i16*)p)[h] = ((i16*)&x)[h];
}

struct TileUnit {
  i32 tiles[8][16][16];

  template <int T> void zero() { __builtin_memset(tiles[T], 0, sizeof tiles[T]); }
  template <int T> void load(const void* p, i64 pitch) {
    for (int r = 0; r < 16; ++r) __builtin_memcpy(tiles[T][r], (const char*)p + r * pitch, 64);
  }
  template <int T> void store(void* p, i64 pitch) {
    for (int r = 0; r < 16; ++r) __builtin_memcpy((char*)p + r * pitch, tiles[T][r], 64);
  }
  template <int Sums, int A, int B> void multiply() {
    for (int m = 0; m < 16; ++m)
      for (int k = 0; k < 16; ++k) {
        const auto a = splat<16>(tiles[A][m][k]);
        add_each_pair((f32*)tiles[Sums][m], (const i32*)&a, tiles[B][k], 16);
      }
  }
};
