"""Every algorithm's loop, traced as it would be for a GPU."""

import pytest
from torch.testing import assert_close

from fnrl.core.tree import named_leaves
from fnrl.training.trainer import Trainer
from tests.engine.rehearsal import rehearsal
from tests.support import EVERY_FORM, advanced, new_trainer, tiny, trained


def rehearse(name, device):
    algo, env = tiny(name)
    members = [algo.replace(schedule_steps=100)] * 2
    return advanced(new_trainer(members, [0, 1], env, rehearsal(device), device), 32)


ALWAYS = {"ppo", "trpo", "sac", "td3", "dqn-parts", "mbpo"}  # the rest: `make test-inductor`


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [n if n in ALWAYS else pytest.param(n, marks=pytest.mark.inductor) for n in EVERY_FORM]
)
def test_no_phase_reads_a_value_or_uses_a_cpu_tensor(name):
    trainer = rehearse(name, "cpu")

    assert sum(record.flops > 0 for record in trainer.call.compilations) >= 2
    assert_close(named_leaves(trainer.state), named_leaves(trained(name, [0, 1], steps=32).state))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_loop_reads_no_value_between_its_phases(name, monkeypatch):
    monkeypatch.setattr(Trainer, "_log", lambda *_: None)  # reporting does read

    trainer = rehearse(name, "meta")

    assert all(leaf.is_meta for leaf in named_leaves(trainer.state).values())
