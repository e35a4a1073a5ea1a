"""Inductor's code at real sizes. A kernel then spans many blocks, so that a race can show."""

from collections import Counter

import pytest
import torch

import fnrl
from fnrl.engine import inductor
from fnrl.engine.calls import make_call
from fnrl.engine.compiled import CompiledCall
from fnrl.engine.reproducible import reproducible
from tests.pictures import Dot
from tests.support import advanced, new_trainer

pytestmark = pytest.mark.compiled

REPLAY = {"buffer_size": 2000, "learning_starts": 16}
SHARDS = {
    "ppo": (fnrl.PPO(), "CartPole-v1", 2048, 1024),
    "sac": (fnrl.SAC(hidden=(256, 256), **REPLAY), "Pendulum-v1", 256, 24),
    "dqn": (fnrl.DQN(prioritized=True, n_step=3, **REPLAY), "CartPole-v1", 1024, 64),
    "memory": (fnrl.PPO(memory="lstm", epochs=1), "CartPole-v1", 256, 1024),
    "pixels": (fnrl.PPO(encoder="cnn", epochs=1), Dot(), 64, 1024),
}
COMPARED_CALLS = 4


def share_that_differs(got, expected, before):
    """Of the entries, judged by how far the call moves them."""
    if not got.is_floating_point():
        return (got != expected).double().mean().nan_to_num().item()
    scale = (expected - before).nan_to_num(0, 0, 0).square().mean().sqrt().nan_to_num().item()
    close = got.isclose(expected, rtol=1e-5, atol=1e-2 * scale + 1e-7, equal_nan=True)
    return (~close).double().mean().nan_to_num().item()


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHARDS)
def test_each_phase_gives_eager_torchs_results(name, device):
    algo, env, members, steps = SHARDS[name]
    members = members if device == "cuda" else 3
    calls, worst = Counter(), Counter()

    def compared(phase, examples, masked):
        compiled = inductor.compile_with_inductor(phase, examples, masked)
        fast, eager = compiled._step, inductor.in_place_step(phase, masked)

        def step(*tensors):
            calls[phase] += 1
            if calls[phase] > COMPARED_CALLS:
                return fast(*tensors)
            before, copies = ([x.clone() for x in tensors] for _ in range(2))
            expected, got = eager(*copies), fast(*tensors)
            triples = zip([*tensors, *got], [*copies, *expected], before + [0] * 999, strict=False)
            shares = [share_that_differs(*each) for each in triples]
            worst[phase.name] = max(worst[phase.name], *shares)
            return got

        compiled._step = step
        return compiled

    with reproducible("float32", device):
        call = CompiledCall(compared, torch.device(device))
        shard = [algo.replace(schedule_steps=10**5)] * members
        advanced(new_trainer(shard, range(members), env, call, device), steps)

    # Rounding can flip a rare choice, or the sign of a gradient that is nearly zero.
    assert len(worst) > 2 and max(worst.values()) < 1e-3, worst


def transposed(x):
    return x.mT * 1.0, ()


def scattered_then_flipped(x):
    x = x.index_put((torch.arange(len(x), device=x.device),), 2 * x)
    return x + x.flip(0), ()


def shifted(x):
    return torch.cat([x[1:], x[:1] + 1]), ()


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.inductor), pytest.param("cuda", marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("shape", [(80_000, 5, 5), (64, 256, 256)])
@pytest.mark.parametrize("phase", [transposed, scattered_then_flipped, shifted])
def test_a_carry_may_be_read_at_other_places_than_it_is_written(phase, shape, device):
    """The first two are pytorch issues 198280 and 198270."""
    call = make_call("inductor", device)
    for _ in range(5):
        x = torch.rand(shape, device=device)
        expected = torch.func.vmap(phase)(x)[0].clone()
        assert call.step(phase, x)[0].equal(expected)
