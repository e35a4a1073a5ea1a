import torch

from fnrl.core.flat import ravel, unravel


def test_a_tree_goes_to_a_vector_in_key_order_and_back():
    tree = {"b": torch.tensor([[1.0, 2.0], [3.0, 4.0]]), "a": (torch.tensor(0.0),)}
    assert ravel(tree).tolist() == [0, 1, 2, 3, 4]
    torch.testing.assert_close(unravel(ravel(tree), tree), tree)
