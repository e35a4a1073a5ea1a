"""Replays the off-policy golden vectors. Each function takes a case and an `updater`."""

from fnrl import SAC, random
from fnrl.algorithms.sac import SACNoise
from fnrl.optim.learner import Learner
from tests.reference_cases.support import (
    assert_matches,
    loaded,
    network_settings,
    spaces,
    transitions,
)


def renamed(hyper):
    """The vectors write `lr_actor` where fnrl has `actor_lr`."""
    return {f"{n[3:]}_lr" if n.startswith("lr_") else n: value for n, value in hyper.items()}


def twins(holders, stored, suffix=""):
    return tuple(loaded(h, stored[f"critic{i}{suffix}"]) for i, h in enumerate(holders, 1))


def assert_twins(holders, stored, suffix=""):
    for i, holder in enumerate(holders, 1):
        assert_matches(holder, stored[f"critic{i}{suffix}"])


def check_sac(case, updater):
    init, final = case["init"], case["final"]
    form, temperature = ("raw", "alpha") if "alpha" in init else ("log", "log_alpha")
    algo = SAC(**renamed(case["hyper"]), **network_settings(case, init["actor"]), alpha_form=form)
    state = algo.init(random.key(0), *spaces(case["steps"][0]["batch"]))
    state = state._replace(
        actor=loaded(state.actor, init["actor"]),
        critics=twins(state.critics, init),
        targets=twins(state.targets, init, "_target"),
        temperature=Learner.of(init[temperature]),
    )
    update = updater(algo)
    for step in case["steps"]:
        state, metrics = update(state, transitions(step["batch"]), SACNoise(**step["noise"]))
        metrics["critic1_loss"], metrics["critic2_loss"] = metrics["critic_loss"]
        for name, expected in step["expected"].items():
            assert_matches(metrics[name], expected)
    assert_matches(state.actor, final["actor"])
    assert_twins(state.critics, final)
    assert_twins(state.targets, final, "_target")
    assert_matches(state.temperature, final[temperature])


CHECKS = {"sac_alpha": check_sac, "sac_alpha_raw": check_sac}
