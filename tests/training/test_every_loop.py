"""What holds for whole training runs of every algorithm."""

import warnings

import pytest
import torch
from torch.testing import assert_close

from fnrl.algorithms.table import ALGORITHMS
from fnrl.core.tree import named_leaves, take
from fnrl.training.evaluation import Evaluator
from fnrl.training.loop_state import NEVER
from fnrl.training.sources import by_task
from tests.support import EVERY_FORM, trained

every_algorithm = pytest.mark.parametrize("name", ALGORITHMS)


def assert_same_bits(first, second):
    assert_close(named_leaves(first), named_leaves(second), atol=0, rtol=0)


@every_algorithm
def test_a_member_depends_on_its_own_seed_and_settings_alone(name):
    generator = torch.get_rng_state()
    calm = trained(name, [3, 4], steps=32)
    beside_a_wreck = trained(name, [3, 5], steps=32, lr=[calm.algo.lr, 1e30])
    assert_same_bits(take(beside_a_wreck.state, 0), take(calm.state, 0))
    beside_a_wreck.freeze_diverged()
    assert beside_a_wreck.diverged_at.tolist() == [NEVER, 32]
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.compiled
@every_algorithm
def test_compiled_training(name):
    trainer = trained(name, [0, 1, 2], compile=True)
    assert_close(
        named_leaves(trainer.state),
        named_leaves(trained(name, [0, 1, 2]).state),
        atol=2e-4,
        rtol=2e-3,
    )
    # On a CPU, neither the slot nor the width of the shard changes a bit.
    assert_same_bits(take(trained(name, [2], compile=True).state, 0), take(trainer.state, 2))

    compilations = trainer.call.compilations
    before = len(compilations)
    while trainer.steps < 600:  # schedules end, replay wraps and episodes finish
        trainer.advance()
    assert len(compilations) == before
    assert [(each.name, each.fallback) for each in compilations if each.fallback] == []
    assert trainer.current.alive.all()
    assert all(len(episodes.slot) for episodes in trainer.drain().episodes.values())


@pytest.mark.compiled
@pytest.mark.parametrize(
    "name",
    [n if n == "ppo" else pytest.param(n, marks=pytest.mark.inductor) for n in EVERY_FORM],
)
def test_training_through_torch_compile(name):
    trainers = [trained(name, [0, 1], compile) for compile in ("inductor", False)]
    assert {each.backend for each in trainers[0].call.compilations} == {"inductor"}
    assert_close(*(each.snapshot() for each in trainers), atol=2e-4, rtol=2e-3)

    state = trainers[1].state
    plays = [
        Evaluator(each.algo.for_task(task), source, 2, each.call).play(state, [0, 1], "final")
        for each in trainers
        for task, source in list(by_task(each.env).items())[-1:]
    ]
    # Over a long episode of CartPole, rounding grows until it changes an action.
    assert_close(*(returns.clip(max=100) for returns in plays), atol=0, rtol=1e-2)


@pytest.mark.gpu
@every_algorithm
def test_eager_training_on_a_gpu_follows_the_cpu(name, device):
    on_gpu = trained(name, [0, 1], device=device)
    assert_close(
        named_leaves(on_gpu.state),
        named_leaves(trained(name, [0, 1]).state),
        atol=1e-3,
        rtol=1e-2,
        check_device=False,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted(ALGORITHMS.keys() - {"mbpo", "tom"}))
def test_iterations_wait_for_the_gpu_only_to_report(name):
    trainer, waits = trained(name, [0, 1], compile=True, steps=1024, device="cuda"), []
    for steps in (1536, 4096):
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            trainer.advance(steps)
            torch.cuda.set_sync_debug_mode("default")
        waits.append(len(caught))
    assert waits[0] == waits[1]
    assert trainer.state.experience.steps.tolist() == [4096] * 2
