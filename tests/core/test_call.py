import torch

from fnrl.core.call import Masked, direct
from fnrl.engine.eager import Eager


def accumulate(total, x, scale):
    return total + scale * x, total


def test_scan_threads_the_carry_and_stacks_the_outputs():
    total, before = direct.scan(accumulate, torch.tensor(1.0), torch.tensor([1.0, 2.0]), 10)
    assert (total, before.tolist()) == (31, [1, 11])


def test_masks_combine_and_skipped_members_report_nan():
    call = Masked(Eager(), torch.tensor([True, True, False]))
    ones = torch.ones(3)
    total, out = call.step(accumulate, ones, ones, ones, where=torch.tensor([True, False, True]))
    assert total.tolist() == [2, 1, 1]
    assert out.isnan().tolist() == [False, True, True]
    assert not call.any(torch.tensor([False, False, True]))
