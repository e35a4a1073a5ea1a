import torch
from hypothesis import given
from hypothesis import strategies as st

from fnrl.core import random
from fnrl.core.tree import take
from fnrl.data.replay import empty_rings
from tests.support import with_rows


def rows(numbers, members=1):
    obs = torch.tensor(numbers).expand(members, -1)
    return {"obs": obs, "next_obs": obs + 0.5, "truncated": obs % 3 == 0}


def replay(members=1):
    return empty_rings(take(take(rows([0]), 0), 0), members, capacity=5, device=torch.device("cpu"))


def sampled(buffer, member=0):
    batch = take(buffer, member).sample(random.key(0), 200)
    assert torch.equal(batch["next_obs"], batch["obs"] + 0.5)
    assert torch.equal(batch["truncated"], batch["obs"] % 3 == 0)
    return set(batch["obs"].tolist())


def test_the_ring_wraps():
    buffer = replay()
    for added, held in [([1, 2, 3], (1, 4)), ([4, 5, 6], (2, 7)), ([7, 8, 9], (5, 10))]:
        buffer = with_rows(buffer, rows(added))
        assert sampled(buffer) == set(range(*held))


@given(st.lists(st.integers(1, 8) | st.lists(st.booleans(), min_size=1, max_size=8), max_size=6))
def test_each_member_holds_its_own_newest_rows(writes):
    buffer, history, number = replay(members=2), ([], []), 0
    for write in writes:
        mask = [True] * write if isinstance(write, int) else write
        numbers = list(range(number, number := number + len(mask)))
        where = None if isinstance(write, int) else torch.tensor([mask, [True] * len(mask)])
        buffer = with_rows(buffer, rows(numbers, members=2), where)
        history[0].extend(n for n, kept in zip(numbers, mask, strict=True) if kept)
        history[1].extend(numbers)
    assert buffer.added.tolist() == [len(seen) for seen in history]
    for member, seen in enumerate(history):
        assert not seen or sampled(buffer, member) == set(seen[-5:])
