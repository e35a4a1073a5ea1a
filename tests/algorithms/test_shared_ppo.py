import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

from fnrl import FnrlError, SharedPPO, random
from fnrl.core.tree import named_leaves
from fnrl.nets.net import named_weights
from tests.algorithms.rollouts import CONTINUOUS, DISCRETE, SMALL, rollout, same_bits

TASKS = {"b": (3, CONTINUOUS), "c": (5, DISCRETE), "a": (2, Box(-1, 1, (1,), np.float64))}


def shared(**settings):
    sizes = {"first_width": 4, "heads": 2, "head_widths": (3, 2), "batch_size": 16, "epochs": 1}
    return SharedPPO(**{**SMALL, **sizes, **settings})


def member(algo, names="bca"):
    observations = {name: Box(-1, 1, TASKS[name][:1], np.float64) for name in names}
    state = algo.init(random.key(0), observations, {name: TASKS[name][1] for name in names})
    batch = {name: rollout(algo.for_task(name), state, 0, TASKS[name][0]) for name in names}
    return state, batch, algo.update_noise(state, random.key(0))


def changed(before, after):
    before, after = named_weights(before), named_weights(after)
    differing = (name for name in before if not torch.equal(before[name], after[name]))
    return {".".join(name.split(".")[:3]) for name in differing}


def test_each_task_acts_in_its_own_spaces():
    algo = shared()
    state, batch, _ = member(algo)
    for name, shape in {"a": (4, 4, 1), "b": (4, 4, 2), "c": (4, 4)}.items():
        greedy = algo.for_task(name).greedy(state, batch[name].obs)
        assert greedy.shape == batch[name].action.shape == shape
        assert greedy.is_floating_point() == (name != "c")


def test_a_tasks_data_moves_its_own_layers_and_only_the_blocks_that_it_shares():
    algo = shared(max_grad_norm=None)
    state, batch, noise = member(algo)
    other = batch | {"c": batch["c"]._replace(reward=-batch["c"].reward)}
    moved = changed(algo.update(state, batch, noise)[0], algo.update(state, other, noise)[0])
    parts = "first.c", "private.c", "top.c", "shared.0-2", "shared.1-2"
    assert moved == {f"{role}.{part}" for role in ("actor", "critic") for part in parts}


@pytest.mark.parametrize(
    ("rate", "parts"),
    [("lr_first", {"first"}), ("lr_shared", {"shared"}), ("lr_rest", {"private", "top"})],
)
def test_each_rate_moves_its_own_parts(rate, parts):
    algo = shared(lr=0.0, **{rate: 0.01})
    state, batch, noise = member(algo, "ab")
    moved = changed(state, algo.update(state, batch, noise)[0])
    assert {name.split(".")[1] for name in moved} == parts


def test_the_order_of_the_tasks_does_not_matter():
    algo = shared(batch_size=8)
    one, other = (algo.update(*member(algo, names)) for names in ("bca", "cab"))
    assert named_leaves(one).keys() == named_leaves(other).keys()
    assert same_bits(one, other)


def test_one_task_is_its_private_block_alone():
    algo = shared()
    state, batch, noise = member(algo, "c")
    moved = changed(state, algo.update(state, batch, noise)[0])
    assert {name.split(".", 1)[1] for name in moved} == {"first.c", "private.c", "top.c"}
    assert algo.greedy(state, batch["c"].obs).shape == (4, 4)


def test_each_task_has_its_own_normaliser_and_steps_count_one_task():
    algo = shared(normalize_obs=True)
    state, batch, noise = member(algo, "ab")
    batch["a"] = batch["a"]._replace(obs=batch["a"].obs + 1000)
    state, _ = algo.observe(state, batch)

    assert state.experience.steps == 16
    for name in "ab":
        mean = state.experience.tasks[name].moments["obs"].mean
        torch.testing.assert_close(mean, batch[name].obs.mean((0, 1)))
    batch = {name: rollout(algo.for_task(name), state, 1, TASKS[name][0]) for name in "ab"}
    assert algo.update(state, batch, noise)[1]["approx_kl"].abs() < 1e-7


def test_target_kl_stops_all_tasks_when_one_passes_it():
    algo = shared(target_kl=0.01)
    state, batch, noise = member(algo, "ab")
    extras = batch["b"].extras | {"log_prob": batch["b"].extras["log_prob"] + 1}
    after, metrics = algo.update(state, batch | {"b": batch["b"]._replace(extras=extras)}, noise)
    assert metrics["a/approx_kl"] < 0.01 < metrics["b/approx_kl"]
    assert same_bits(after, state)


def test_acting_needs_a_known_task():
    algo = shared()
    state, batch, _ = member(algo, "ab")
    with pytest.raises(FnrlError, match="one task at a time"):
        algo.greedy(state, batch["a"].obs)
    with pytest.raises(FnrlError, match="unknown task 'aa'; did you mean 'a'"):
        algo.for_task("aa").greedy(state, batch["a"].obs)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"actor_network": nn.Linear}, "takes no actor_network"),
        ({"critic_network": nn.Linear}, "takes no critic_network"),
        ({"philosophers": 2}, "takes no philosophers"),
        ({"extra_loss": lambda nets, batch, key: 0}, "takes no extra_loss"),
        ({"memory": "gru"}, "takes no memory"),
        ({"head_widths": ()}, "at least one layer"),
    ],
)
def test_settings_that_it_cannot_use_are_refused(settings, message):
    with pytest.raises(FnrlError, match=message):
        shared(**settings)


def test_spaces_that_are_not_by_task_and_too_many_tasks_are_refused():
    with pytest.raises(FnrlError, match="two dicts of spaces"):
        shared().init(random.key(0), CONTINUOUS, CONTINUOUS)
    many = dict.fromkeys(map(str, range(33)), CONTINUOUS)
    with pytest.raises(FnrlError, match="1 to 32 tasks; got 33"):
        shared().init(random.key(0), many, many)
