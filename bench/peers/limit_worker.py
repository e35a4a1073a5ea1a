"""Times the limit: a loop of bare float32 multiply-adds in the widest vectors. A step is a FLOP."""

import ctypes

from bench.peers.protocol import Meter
from fnrl.engine.cpu import build
from fnrl.engine.toolchain import find_compiler

ROUNDS, CHAINS = 2_000_000, 12  # enough chains that no multiply-add waits for another
SOURCE = f"""
#include "vector.h"
extern "C" float spin(float start) {{
  using V = Vec<f32, VECTOR_BYTES / 4>;
  V sums[{CHAINS}], a = all<V>(start), b = all<V>(start / 2);
  EACH(i, {CHAINS}) sums[i] = all<V>(start + i);
  for (i64 round = 0; round < {ROUNDS}; ++round) EACH(i, {CHAINS}) sums[i] = sums[i] * a + b;
  EACH(i, {CHAINS}) a += sums[i];
  EACH(l, LANES<V>) start += a[l];
  return start;
}}
"""


def main() -> None:
    meter, compiler = Meter(), find_compiler()
    library, _ = build.load(SOURCE, compiler)
    while meter.record(2 * ROUNDS * CHAINS * compiler.vector_bytes // 4):
        library.spin(ctypes.c_float(0.5))


if __name__ == "__main__":
    main()
