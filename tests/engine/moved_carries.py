"""Phases that read their carry at other places than they write it.

The first two are pytorch issues 198280 and 198270.
"""

import torch


def transposed(x):
    return x.mT * 1.0, ()


def scattered_then_flipped(x):
    x = x.index_put((torch.arange(len(x), device=x.device),), 2 * x)
    return x + x.flip(0), ()


def shifted(x):
    return torch.cat([x[1:], x[:1] + 1]), ()


def transposed_and_reshaped(x):
    return x.mT.flatten().view(x.shape), ()


def repeated(x):
    return x.flatten()[3 : 3 + x.shape[1]].repeat(len(x)).view(x.shape), ()


PHASES = [transposed, scattered_then_flipped, shifted, transposed_and_reshaped, repeated]
