"""Inductor's code at real sizes. A kernel then spans many blocks, so that a race can show."""

from collections import Counter

import pytest
import torch

import fnrl
from fnrl.engine import inductor
from fnrl.engine.calls import make_call
from fnrl.engine.compiled import CompiledCall
from fnrl.engine.cuda.first_call import checked_call
from fnrl.engine.reproducible import reproducible
from tests.engine import moved_carries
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


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHARDS)
def test_each_phase_gives_every_member_eager_torchs_results(name, device):
    algo, env, members, steps = SHARDS[name]
    members = members if device == "cuda" else 3
    calls = Counter()

    def compared(phase, examples, masked):
        compiled = inductor.compile_with_inductor(phase, examples, masked)
        fast = compiled.step

        def step(*tensors):
            if calls[phase] == COMPARED_CALLS or (masked and not tensors[-1].all()):
                return fast(*tensors)
            calls[phase] += 1
            return checked_call(phase, fast, tensors, slice(None))

        compiled.step = step
        return compiled

    with reproducible("float32", device):
        call = CompiledCall(compared, torch.device(device))
        shard = [algo.replace(schedule_steps=10**5)] * members
        advanced(new_trainer(shard, range(members), env, call, device), steps)

    assert len(calls) > 3


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.inductor), pytest.param("cuda", marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("shape", [(80_000, 5, 5), (64, 256, 256)])
@pytest.mark.parametrize("phase", moved_carries.PHASES)
def test_a_carry_may_be_read_at_other_places_than_it_is_written(phase, shape, device):
    call = make_call("inductor", device)
    for _ in range(5):
        x = torch.rand(shape, device=device)
        expected = torch.func.vmap(phase)(x)[0].clone()
        assert call.step(phase, x)[0].equal(expected)
