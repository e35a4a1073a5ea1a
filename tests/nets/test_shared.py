import torch

from fnrl import random
from fnrl.nets.net import Net
from fnrl.nets.shared import Block


def test_a_block_joins_heads_that_differ_for_any_leading_axes():
    block = Net.init(Block((3, 4, 2), "tanh", heads=3), random.key(0))
    x, w = random.normal(random.key(1), (2, 5, 3)), block.weights
    heads = [((x @ w["0.weight"][h].T).tanh() @ w["1.weight"][h].T).tanh() for h in range(3)]

    torch.testing.assert_close(block(x), torch.cat(heads, -1))
    torch.testing.assert_close(block(x[0, 0]), block(x)[0, 0])
    assert not torch.allclose(heads[0], heads[1])
