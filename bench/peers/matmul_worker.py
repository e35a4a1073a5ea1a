"""Times float32 products in NumPy, torch or fnrl, whichever is fastest. A step is one FLOP.

fnrl's own product is among them because it can beat both libraries, and a peak must bound it.
"""

import timeit
from functools import partial

import numpy as np
import torch

import fnrl
from bench.peers.protocol import Meter

SIZE = 1024
BLOCK = 256  # fnrl's products are made for layers, so it gets the same FLOPs in this size


def main() -> None:
    meter = Meter()
    left, right, out = np.random.default_rng(0).random((3, SIZE, SIZE), dtype=np.float32)
    block = torch.rand(BLOCK, BLOCK).expand((SIZE // BLOCK) ** 3, -1, -1)
    products = [
        partial(np.matmul, left, right, out=out),
        partial(torch.mm, torch.tensor(left), torch.tensor(right), out=torch.tensor(out)),
        partial(fnrl.ensemble(torch.mm), block, block),
    ]
    fastest = min(products, key=lambda product: min(timeit.repeat(product, number=1, repeat=5)))
    while meter.record(2 * SIZE**3):
        fastest()


if __name__ == "__main__":
    main()
