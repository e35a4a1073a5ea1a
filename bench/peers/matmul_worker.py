"""Times a large float32 product in torch or NumPy, whichever is faster. A step is one FLOP."""

import timeit
from functools import partial

import numpy as np
import torch

from bench.peers.protocol import Meter

SIZE = 2048


def main() -> None:
    meter = Meter()
    left, right, out = np.random.default_rng(0).random((3, SIZE, SIZE), dtype=np.float32)
    products = [
        partial(np.matmul, left, right, out=out),
        partial(torch.mm, torch.tensor(left), torch.tensor(right), out=torch.tensor(out)),
    ]
    fastest = min(products, key=lambda product: min(timeit.repeat(product, number=1, repeat=3)))
    fastest()
    while meter.record(2 * SIZE**3):
        fastest()


if __name__ == "__main__":
    main()
