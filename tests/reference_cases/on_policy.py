"""Replays the on-policy golden vectors. Each function takes a case and an `updater`."""

from fnrl import PPO, random
from fnrl.core.tree import tree_map
from fnrl.kernels.returns import gae
from tests.reference_cases.support import (
    assert_matches,
    loaded,
    network_settings,
    spaces,
    transitions,
)


def rollout(batch):
    """Stored rows in time order, as the rollout of one environment."""
    rows = transitions(batch, sample=batch["action"], log_prob=batch["old_log_prob"])
    return tree_map(lambda x: x[:, None], rows._replace(action=rows.action.tanh()))


def check_gae(case, updater):
    for step in case["steps"]:
        advantage, returns = gae(**step["batch"], **step["hyper"])
        assert_matches({"advantage": advantage, "returns": returns}, step["expected"])


def check_ppo(case, updater):
    first = case["steps"][0]
    algo = PPO(
        **case["hyper"],
        **network_settings(case, case["init"]["actor"]),
        num_envs=1,
        rollout_steps=len(first["batch"]["obs"]),
        batch_size=1,
        state_dependent_std=True,
        squash=True,
        max_grad_norm=None,
    )
    state = algo.init(random.key(0), *spaces(first["batch"]))
    state = state._replace(
        actor=loaded(state.actor, case["init"]["actor"]),
        critic=loaded(state.critic, case["init"]["value"]),
    )
    update = updater(algo)
    for step in case["steps"]:
        batch, expected = rollout(step["batch"]), step["expected"]
        rows = algo.prepare(state, batch)[0]
        assert_matches(rows.returns, expected["returns"])
        assert_matches(rows.returns - rows.value, expected["advantage"])
        state, metrics = update(state, batch, step["minibatches"])
        for name in ("policy_loss", "value_loss", "entropy", "loss"):
            assert_matches(metrics[name], expected[name])
    assert_matches(state.actor, case["final"]["actor"])
    assert_matches(state.critic, case["final"]["value"])


CHECKS = {"gae": check_gae, "ppo": check_ppo}
