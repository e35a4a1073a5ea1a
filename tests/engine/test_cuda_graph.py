"""The buffers around a CUDA graph, with a stand-in for the capture that runs on a CPU."""

import torch

from fnrl.engine.cuda_graph import Replayed


class FakeCapture:
    """Like a graph, it keeps to the tensors that it captured and reuses its outputs."""

    def __init__(self):
        self.count = 0

    def __call__(self, work, device):
        self.count += 1
        outputs = []

        def replay():
            fresh = work()
            outputs[:] = outputs or [torch.empty_like(x) for x in fresh]
            return [kept.copy_(x) for kept, x in zip(outputs, fresh, strict=True)]

        return replay


def test_steady_inputs_are_used_in_place_and_moving_ones_are_staged():
    seen = []

    def step(total, table, index):
        seen.append((total.data_ptr(), table.data_ptr()))
        total += table[index]
        return [total * 2]

    capture, total, table = FakeCapture(), torch.zeros(1), torch.arange(10.0)
    replayed = Replayed(step, [0], capture)
    indices = [torch.tensor([i]) for i in range(10)]

    results = [replayed(total, table, index)[0] for index in indices]

    assert torch.equal(torch.cat(results), 2 * table.cumsum(0))
    assert set(seen) == {(total.data_ptr(), table.data_ptr())}
    assert capture.count == 3


def test_a_carry_that_keeps_moving_is_still_written():
    def step(count):
        count += 1
        return []

    capture = FakeCapture()
    replayed, counts = Replayed(step, [0], capture), [torch.tensor([i]) for i in range(8)]

    for count in counts:
        replayed(count)

    assert torch.cat(counts).tolist() == list(range(1, 9))
    assert capture.count == 3
