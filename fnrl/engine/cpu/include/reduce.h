// Reductions.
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
