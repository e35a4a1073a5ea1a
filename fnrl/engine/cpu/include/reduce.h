// Reductions, and the routines that run along a row.
#pragma once
#include "vector.h"

template <class T> constexpr T highest() {
  if constexpr (FLOATING<T>) return __builtin_inf();
  else return T(-1) > 0 ? T(-1) : T(~0ul >> (65 - 8 * sizeof(T)));
}
template <class T> constexpr T lowest() {
  if constexpr (FLOATING<T>) return -highest<T>();
  else return T(~highest<T>());
}

#define REDUCER(name, start, combined)                                                          \
  struct name {                                                                                 \
    template <class T> INLINE T identity() { return start; }                                    \
    template <class V> INLINE V of(V a, V b) { return combined; }                               \
  };
REDUCER(Sum, 0, a + b)
REDUCER(Product, 1, a * b)
REDUCER(Or, 0, a | b)
REDUCER(And, -1, a & b)
REDUCER(Max, lowest<T>(), a != a ? a : a > b ? a : b)  // NaN in either gives NaN
REDUCER(Min, highest<T>(), a != a ? a : a < b ? a : b)

// Combines the halves of a vector until `Left` lanes remain.
template <class Op, int Left, class V> INLINE Vec<Element<V>, Left> fold(V x) {
  if constexpr (LANES<V> == Left) return x;
  else {
    union { V whole; Vec<Element<V>, LANES<V> / 2> halves[2]; } split{x};
    return fold<Op, Left>(Op::of(split.halves[0], split.halves[1]));
  }
}

// A running reduction, in `Ways` accumulators that take turns so that none waits for the last.
template <class Op, class T, int L, int Ways> struct Total {
  using V = Vec<T, L>;
  V parts[Ways];

  LAMBDA Total() { EACH(w, Ways) parts[w] = splat<L>(Op::template identity<T>()); }

  template <int N> LAMBDA void add(V x, Count<N>) {
    if constexpr (N < L) x = ramp<T, L>(0, 1) < T(N) ? x : splat<L>(Op::template identity<T>());
    V next = Op::of(parts[0], x);
    EACH(w, Ways - 1) parts[w] = parts[w + 1];
    parts[Ways - 1] = next;
  }

  LAMBDA V each() const {
    if constexpr (Ways == 1) return parts[0];
    else return Op::of(Op::of(parts[0], parts[1]), Op::of(parts[2], parts[3]));
  }

  LAMBDA Vec<T, 1> across() const { return fold<Op, 1>(each()); }
};

template <class Op, class T> static void accumulate(const T* in, T* out, i64 size) {
  out[0] = in[0];
  for (i64 i = 1; i < size; ++i) out[i] = Op::of(out[i - 1], in[i]);
}

// Sorts evenly spread integers, such as random keys, in linear time: into buckets by their top
// bits, then by insertion. Gives up, before it has cost much, if a bucket is crowded.
static bool sort_spread(const i64* keys, i64* order, i64 size) {
  constexpr i64 LARGEST = 1 << 14, CROWDED = 24;
  if (size > LARGEST) return false;
  const int bits = 65 - __builtin_clzl(size - 1);
  auto bucket = [&](i64 key) { return (key >> (64 - bits)) + (1 << (bits - 1)); };
  i32 starts[2 * LARGEST + 1];
  __builtin_memset(starts, 0, ((1 << bits) + 1) * sizeof(i32));
  for (i64 i = 0; i < size; ++i)
    if (++starts[bucket(keys[i]) + 1] > CROWDED) return false;
  for (i32 b = 1, total = 0; b < 1 << bits; ++b) starts[b] = total += starts[b];
  for (i64 i = 0; i < size; ++i) order[starts[bucket(keys[i])]++] = i;
  for (i64 i = 1; i < size; ++i) {
    i64 moving = order[i], at = i;
    for (; at > 0 && keys[order[at - 1]] > keys[moving]; --at) order[at] = order[at - 1];
    order[at] = moving;
  }
  return true;
}

// A stable merge sort, with NaN above every number.
template <bool Descending, class T> static void argsort(const T* keys, i64* order, i64 size) {
  if constexpr (!Descending && !FLOATING<T> && sizeof(T) == 8)
    if (sort_spread(keys, order, size)) return;
  struct Item { T key; i64 index; };
  Item* memory = (Item*)__builtin_malloc(2 * size * sizeof(Item));
  Item *from = memory, *to = memory + size;
  auto less = [](T a, T b) { return (a < b) | ((a == a) & (b != b)); };
  for (i64 i = 0; i < size; ++i) from[i] = {keys[i], i};
  for (i64 width = 1; width < size; width *= 2) {
    for (i64 start = 0; start < size; start += 2 * width) {
      i64 middle = start + width < size ? start + width : size;
      i64 end = middle + width < size ? middle + width : size;
      i64 a = start, b = middle, out = start;
      while (a < middle && b < end) {
        i64 second = Descending ? less(from[a].key, from[b].key) : less(from[b].key, from[a].key);
        to[out++] = from[a + ((b - a) & -second)];
        a += 1 - second, b += second;
      }
      while (a < middle) to[out++] = from[a++];
      while (b < end) to[out++] = from[b++];
    }
    Item* sorted = to;
    to = from, from = sorted;
  }
  for (i64 i = 0; i < size; ++i) order[i] = from[i].index;
  __builtin_free(memory);
}
