import pytest
import torch

from fnrl import random
from fnrl.data.replay import empty_rings
from fnrl.training.model_based import replay_rows
from fnrl.training.model_based.replay_rows import CHUNK_ROWS, Lottery, for_each_row, holdout_split
from tests.support import with_rows


@pytest.mark.parametrize("capacity", [20, 57, 1000])
def test_a_row_that_was_trained_on_is_never_held_out(capacity, monkeypatch):
    monkeypatch.setattr(replay_rows, "MOST_HELD_OUT", 4)
    replay, trained = empty_rings(torch.tensor(0), 1, capacity, torch.device("cpu")), set()
    replay = with_rows(replay, torch.arange(20)[None])
    for added in range(27, 200, 7):
        replay = with_rows(replay, torch.arange(added - 7, added)[None])
        training, held = (replay.rows[0, places].tolist() for places in holdout_split(replay))
        trained |= set(training)
        assert sorted(training + held) == list(range(max(0, added - capacity), added))
        assert 1 <= len(held) <= 4
        assert not trained & set(held)


@pytest.mark.parametrize(("rows", "held"), [(1_000, 100), (60_000, 5_000)])
def test_a_tenth_is_held_out_up_to_a_limit(rows, held):
    replay = empty_rings(torch.tensor(0), 1, 10**6, torch.device("cpu"))
    replay = with_rows(replay, torch.arange(rows)[None])
    assert [len(places) for places in holdout_split(replay)] == [rows - held, held]


@pytest.mark.parametrize(("rows", "chunks"), [(1, 1), (CHUNK_ROWS, 1), (2 * CHUNK_ROWS + 1, 3)])
def test_rows_are_worked_on_in_chunks_of_one_shape(rows, chunks):
    places, seen = torch.arange(rows) + 7, []
    result = for_each_row(lambda index: seen.append(index) or -index, places, members=2)
    assert torch.equal(result, -places.expand(2, -1))
    assert [chunk.shape for chunk in seen] == [(2, CHUNK_ROWS)] * chunks
    assert torch.isin(torch.cat(seen), places).all()


def test_draws_follow_the_weights_and_are_uniform_when_those_are_useless():
    weights = torch.tensor([[0, 1, 3, 0.0], [0, 0, 0, 0], [1, torch.nan, 1, 1], [torch.inf] * 4])
    drawn = Lottery(torch.arange(10, 14), weights).draw(random.bits(random.key(0), (4,)), 100, 100)
    found = torch.stack([(row.flatten() - 10).bincount(minlength=4) / 10_000 for row in drawn])
    expected = torch.tensor([[0, 0.25, 0.75, 0]] + [[0.25] * 4] * 3)
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)
    assert found[0, [0, 3]].tolist() == [0, 0]
