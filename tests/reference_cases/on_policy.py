"""Replays the on-policy golden vectors. Each function takes a case and an `updater`."""

from dataclasses import replace

import torch

from fnrl import PPO, TRPO, SharedPPO, Transition
from fnrl.algorithms.common.philosophers import Philosophers
from fnrl.algorithms.ppo import PPONoise
from fnrl.core.call import direct
from fnrl.core.flat import ravel
from fnrl.core.tree import stack, take, tree_map, under
from fnrl.kernels.returns import gae
from fnrl.optim.learner import Learner
from tests.reference_cases.support import (
    KEY,
    assert_matches,
    box,
    loaded,
    network_settings,
    sizes,
    spaces,
    transitions,
)

ROLES = {"actor": "actor", "critic": "value"}  # fnrl's names, and those of the vectors


def rollout(batch):
    """Stored rows in time order, as the rollout of one environment."""
    rows = transitions(batch, sample=batch["action"], log_prob=batch["old_log_prob"])
    return tree_map(lambda x: x[:, None], rows._replace(action=rows.action.tanh()))


def check_gae(case, updater):
    for step in case["steps"]:
        advantage, returns = gae(**step["batch"], **step["hyper"])
        assert_matches({"advantage": advantage, "returns": returns}, step["expected"])


def ppo_settings(case, batch):
    return case["hyper"] | {
        "num_envs": 1,
        "rollout_steps": len(batch["obs"]),
        "batch_size": 1,
        "state_dependent_std": True,
        "squash": True,
        "max_grad_norm": None,
    }


def assert_ppo_step(estimates, metrics, expected):
    returns, value = estimates["returns"].flatten(), estimates["value"].flatten()
    actual = metrics | {"returns": returns, "advantage": returns - value}
    for name, value in expected.items():
        assert_matches(actual[name], value)


def check_ppo(case, updater):
    init, final, first = case["init"], case["final"], case["steps"][0]["batch"]
    spares = init.get("philosophers", [])
    algo = PPO(
        **ppo_settings(case, first),
        **network_settings(case, init["actor"]),
        philosophers=len(spares),
    )
    state = algo.init(KEY, *spaces(first))
    critic = state.critic.params
    state = state._replace(
        actor=loaded(state.actor, init["actor"]),
        critic=loaded(state.critic, init["value"]),
    )
    if spares:
        queue = stack([loaded(state.critic, spare) for spare in spares])
        state = state._replace(philosophers=Philosophers(queue, torch.tensor(0)))
    update = updater(algo)
    for step in case["steps"]:
        batch, index = rollout(step["batch"]), step["minibatches"]
        noise = PPONoise(index, KEY.repeat(len(index)))
        if spares:
            fresh = loaded(critic, step.get("new_philosopher", critic.weights))
            noise = noise._replace(newcomer=fresh)
        estimates, *_ = algo._prepare(state, batch, ())
        state, metrics = update(state, batch, noise)
        assert_ppo_step(estimates, metrics, step["expected"])
    assert_matches(state.actor, final["actor"])
    assert_matches(state.critic, final["value"])
    for place, spare in enumerate(final.get("philosophers", [])):
        assert_matches(take(state.philosophers.queue, place), spare)


def stacked_heads(block):
    return stack([under(str(h), block) for h in range(len({n.split(".")[0] for n in block}))])


def by_task(records):
    return {f"task{index:03}": record for index, record in enumerate(records)}


def stored_parts(stored, role):
    """The weights of one role, laid out as `fnrl.nets.shared.Parts`."""
    nets = by_task(task[role] for task in stored["tasks"])
    parts = {
        "first": {task: stack([under("first", net)]) for task, net in nets.items()},
        "private": {task: stacked_heads(under("private", net)) for task, net in nets.items()},
        "top": {task: under("top", net) for task, net in nets.items()},
        "shared": {pair: stacked_heads(both[role]) for pair, both in stored["shared"].items()},
    }
    return {part: weights for part, weights in parts.items() if weights}


def check_shared_ppo(case, updater):
    actor, first = case["init"]["tasks"][0]["actor"], by_task(case["steps"][0]["tasks"])
    heads = stacked_heads(under("private", actor))
    first_width, *head_widths = sizes(take(heads, 0))
    algo = SharedPPO(
        **ppo_settings(case, first["task000"]["batch"]),
        **network_settings(case, under("top", actor)),
        first_width=first_width,
        head_widths=head_widths,
        heads=len(heads["0.bias"]),
    )
    both = {task: spaces(inputs["batch"]) for task, inputs in first.items()}
    state = algo.init(KEY, *({t: s[i] for t, s in both.items()} for i in (0, 1)))
    for name, role in ROLES.items():
        learners = getattr(state, name)
        for part, nets in stored_parts(case["init"], role).items():
            built = learners[part].params
            learners[part] = Learner.of({n: loaded(built[n], w) for n, w in nets.items()})
    update = updater(algo)
    for step in case["steps"]:
        tasks = by_task(step["tasks"])
        batch = {task: rollout(inputs["batch"]) for task, inputs in tasks.items()}
        rollouts, *_ = algo._prepare_tasks(state, batch)
        state, metrics = update(state, batch, {t: x["minibatches"] for t, x in tasks.items()})
        for task, expected in by_task(step["expected"]).items():
            found = {
                name.removeprefix(f"{task}/"): x for name, x in metrics.items() if task in name
            }
            assert_ppo_step(rollouts[task].extras, found, expected)
    for name, role in ROLES.items():
        for part, nets in stored_parts(case["final"], role).items():
            for net, weights in nets.items():
                assert_matches(getattr(state, name)[part].params[net], weights)


def last_steps(obs, reward, sample, log_prob):
    """A rollout in which every step terminates, so that its returns are its rewards."""
    ended = torch.ones_like(reward, dtype=torch.bool)
    extras = {"sample": sample, "log_prob": log_prob}
    rows = Transition(obs, sample.clamp(-1, 1), reward, obs, ended, ~ended, extras)
    return tree_map(lambda x: x[:, None], rows)


def check_trpo_critic(case, updater):
    hyper, weights = dict(case["hyper"]), case["init"]["value"]
    algo = TRPO(critic_iters=hyper.pop("iters"), **hyper, **network_settings(case, weights))
    state = algo.init(KEY, box(sizes(weights)[0]), box(1))
    state = state._replace(critic=loaded(state.critic, weights))
    update = updater(algo)
    for step in case["steps"]:
        obs, returns = step["batch"]["obs"], step["batch"]["returns"]
        zeros = torch.zeros_like(returns)
        batch = last_steps(obs, returns, zeros[:, None], zeros)
        state, metrics = update(state, batch, algo.update_noise(state, KEY))
        assert_matches(metrics["value_loss"], step["expected"]["losses"])
    assert_matches(state.critic, case["final"]["value"])


def check_trpo_policy(case, updater):
    weights = case["init"]["actor"]
    settings = case["hyper"] | network_settings(case, weights)
    base = TRPO(**settings, lr=0, critic_iters=1, normalize_advantage=False)
    state = base.init(KEY, *spaces(case["steps"][0]["batch"]))
    # A critic that stays at zero makes the rewards the advantages.
    critic = tree_map(torch.zeros_like, state.critic)
    state = state._replace(actor=loaded(state.actor, weights), critic=critic)
    updates = {check: updater(replace(base, check_kl=check)) for check in (False, True)}
    for step in case["steps"]:
        given, expected = step["batch"], step["expected"]
        batch = last_steps(given["obs"], given["advantage"], given["action"], given["old_log_prob"])
        rows, origin, solver, _ = base._prepare(state, batch)
        solver, _ = direct.scan(base._cg_step, solver, base.cg_iters, state, rows.obs)
        product = base._fisher_product(state, rows.obs, ravel(step["v"]))
        assert_matches(origin.gradient, ravel(expected["gradient"]))
        assert_matches(product, ravel(expected["fvp"]))
        assert_matches(solver.solution, ravel(expected["cg_solution"]))
        update = updates[step["hyper"]["check_kl"]]
        state, metrics = update(state, batch, base.update_noise(state, KEY))
        for name in ("surrogate_before", "step_size", "step_fraction", "surrogate_after", "kl"):
            assert_matches(metrics[name], expected[name])
        assert metrics["search_failed"] == (expected["step_fraction"] == 0)
        assert_matches(state.actor, expected["actor"])
    assert_matches(state.actor, case["final"]["actor"])


CHECKS = {
    "gae": check_gae,
    "ppo": check_ppo,
    "ppo_philosophers": check_ppo,
    "ppo_shared": check_shared_ppo,
    "trpo_critic": check_trpo_critic,
    "trpo_policy": check_trpo_policy,
    "trpo_policy_rejected": check_trpo_policy,
}
