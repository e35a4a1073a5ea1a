"""Replays the off-policy golden vectors. Each function takes a case and an `updater`."""

import torch
from gymnasium.spaces import Dict, Discrete

from fnrl import DDPG, SAC, SACV, TD3, MultiStage
from fnrl.algorithms.ddpg import DDPGNoise
from fnrl.algorithms.gsde import GSDE
from fnrl.algorithms.multistage import StageBatch
from fnrl.algorithms.sac import SACNoise
from fnrl.algorithms.sacv import SACVNoise
from fnrl.kernels.losses import mse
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

HORIZON = 10**12  # so long that a whole number of steps gives any share of it


def renamed(hyper):
    """The vectors write `lr_actor` where fnrl has `actor_lr`."""
    return {f"{n[3:]}_lr" if n.startswith("lr_") else n: value for n, value in hyper.items()}


def twins(holders, stored, suffix=""):
    return tuple(loaded(h, stored[f"critic{i}{suffix}"]) for i, h in enumerate(holders, 1))


def assert_twins(holders, stored, suffix=""):
    for i, holder in enumerate(holders, 1):
        assert_matches(holder, stored[f"critic{i}{suffix}"])


def assert_metrics(metrics, expected):
    """fnrl gives one entry for each critic where the vectors have a name for each."""
    metrics = metrics | {
        f"critic{i}_loss": x for i, x in enumerate(metrics["critic_loss"].reshape(-1), 1)
    }
    for name, value in expected.items():
        assert_matches(metrics[name].squeeze(), value)


def check_sac(case, updater):
    init, final = case["init"], case["final"]
    form, temperature = ("raw", "alpha") if "alpha" in init else ("log", "log_alpha")
    algo = SAC(**renamed(case["hyper"]), **network_settings(case, init["actor"]), alpha_form=form)
    state = algo.init(KEY, *spaces(case["steps"][0]["batch"]))
    state = state._replace(
        actor=loaded(state.actor, init["actor"]),
        critics=twins(state.critics, init),
        targets=twins(state.targets, init, "_target"),
        temperature=Learner.of(init[temperature]),
    )
    update = updater(algo)
    for step in case["steps"]:
        noise = SACNoise(**step["noise"], key=KEY)
        state, metrics = update(state, transitions(step["batch"]), noise)
        assert_metrics(metrics, step["expected"])
    assert_matches(state.actor, final["actor"])
    assert_twins(state.critics, final)
    assert_twins(state.targets, final, "_target")
    assert_matches(state.temperature, final[temperature])


def check_sac_v(case, updater):
    init, final = case["init"], case["final"]
    algo = SACV(**renamed(case["hyper"]), **network_settings(case, init["actor"]))
    state = algo.init(KEY, *spaces(case["steps"][0]["batch"]))
    singles = "actor", "value", "value_target"
    state = state._replace(
        critics=twins(state.critics, init),
        **{name: loaded(getattr(state, name), init[name]) for name in singles},
    )
    update = updater(algo)
    for step in case["steps"]:
        noise = SACVNoise(step["noise"]["action"], KEY)
        state, metrics = update(state, transitions(step["batch"]), noise)
        assert_metrics(metrics, step["expected"])
    assert_twins(state.critics, final)
    for name in singles:
        assert_matches(getattr(state, name), final[name])


def numbered(stored):
    """A lone critic as the first of twins."""
    return {
        name.replace("critic", "critic1") if "critic" in stored else name: weights
        for name, weights in stored.items()
    }


def load_unit(state, stored):
    """A DQN, DDPG or TD3 state with the stored networks."""
    if "q" in stored:
        return state._replace(
            critic=loaded(state.critic, stored["q"]),
            target=loaded(state.target, stored["q_target"]),
        )
    return state._replace(
        actor=loaded(state.actor, stored["actor"]),
        actor_target=loaded(state.actor_target, stored["actor_target"]),
        critics=twins(state.critics, numbered(stored)),
        targets=twins(state.targets, numbered(stored), "_target"),
    )


def assert_unit(state, stored):
    if "q" in stored:
        assert_matches(state.critic, stored["q"])
        assert_matches(state.target, stored["q_target"])
        return
    assert_matches(state.actor, stored["actor"])
    assert_matches(state.actor_target, stored["actor_target"])
    assert_twins(state.critics, numbered(stored))
    assert_twins(state.targets, numbered(stored), "_target")


def start_deterministic(case, **settings):
    cls = DDPG if "critic" in case["init"] else TD3
    algo = cls(
        **renamed(case["hyper"]), **network_settings(case, case["init"]["actor"]), **settings
    )
    state = algo.init(KEY, *spaces(case["steps"][0]["batch"]))
    return algo, load_unit(state, case["init"])


def check_deterministic(case, updater):
    algo, state = start_deterministic(case)
    update = updater(algo)
    for step in case["steps"]:
        noise = DDPGNoise(KEY, step["noise"]["target"] if isinstance(algo, TD3) else ())
        state, metrics = update(state, transitions(step["batch"]), noise)
        assert_metrics(metrics, step["expected"])
    assert_unit(state, case["final"])


def check_td3_split(case, updater):
    algo, state = start_deterministic(case, lr_schedule="linear", schedule_steps=HORIZON)
    critic_step, actor_step = updater(algo.critic_step), updater(algo.actor_step)
    for step in case["steps"]:
        hyper = step["hyper"]
        taus = {
            "critic_step_tau": hyper["tau_c"],
            "tau": hyper["tau_ac"],
            "actor_tau": hyper["tau_a"],
        }
        steps = torch.tensor(round((1 - hyper["progress"]) * HORIZON))
        state = state._replace(
            settings=algo.replace(**taus).setting_tensors(),
            experience=state.experience._replace(steps=steps),
        )
        batch, noise = transitions(step["batch"]), DDPGNoise(KEY, step["noise"]["target"])
        state, metrics = critic_step(state, batch, noise)
        state, actor_metrics = actor_step(state, batch._replace(obs=step["actor_obs"]), noise)
        assert_metrics(metrics | actor_metrics, step["expected"])
    assert_unit(state, case["final"])


def check_gsde(case, updater):
    init, final = case["init"], case["final"]
    features, *_, actions = sizes(init["actor"])
    algo = TD3(
        **{f"sde_{name}": value for name, value in case["hyper"].items()},
        **network_settings(case, init["actor"]),
        exploration="gsde",
        learning_starts=0,
    )
    state = algo.init(KEY, box(features), box(actions))
    state = state._replace(
        actor=loaded(state.actor, init["actor"]),
        exploration=GSDE(
            Learner.of(init["log_std"]), loaded(state.exploration.value, init["value"])
        ),
    )
    act, learn = updater(algo.act), updater(GSDE.step)
    for step in case["steps"]:
        obs, returns = step["batch"]["obs"], step["batch"]["returns"]
        noise = step["noise"]["matrix"].expand(len(obs), -1, -1), torch.zeros(len(obs), actions)
        action, _, extras = act(state, (), obs, noise)
        assert_matches(action, step["expected"]["action"].clamp(-1, 1))
        exploration, metrics = learn(
            state.exploration, state.actor.params, obs, extras["sample"], returns, state.settings
        )
        state, metrics["sde_action"] = state._replace(exploration=exploration), extras["sample"]
        for name, expected in step["expected"].items():
            assert_matches(metrics[f"sde_{name}"], expected)
    assert_matches(state.actor, final["actor"])
    assert_matches(state.exploration.log_std, final["log_std"])
    assert_matches(state.exploration.value, final["value"])


def staged_batch(batch, stage, stages):
    """The vectors flag the end of a stage, where fnrl reads it from the observations."""
    one_hot, rows = torch.eye(len(stages.kinds)), transitions(batch)
    following = (stage + batch["stage_done"].long()) % len(one_hot)
    rows = rows._replace(
        obs=torch.cat([one_hot[stage].expand(len(rows.obs), -1), rows.obs], -1),
        next_obs=torch.cat([one_hot[following], rows.next_obs], -1),
        action=rows.action if stages.parts is None else {stages.parts[stage]: rows.action},
    )
    return StageBatch(rows, ready=torch.tensor(True))


def mse_and_target(q, target):
    return mse(q, target), {"target": target}


def check_multistage(case, updater):
    init, actions = case["init"]["stages"], {}
    for kind, stored in zip(case["hyper"]["kinds"], init, strict=True):
        policy = stored["q" if kind == "dqn" else "actor"]
        actions[kind] = (Discrete if kind == "dqn" else box)(sizes(policy)[-1])
    algo = MultiStage(
        **renamed(case["hyper"]), **network_settings(case, policy), critic_loss=mse_and_target
    )
    state = algo.init(
        KEY,
        Dict(stage=Discrete(len(init)), state=box(sizes(policy)[0])),
        Dict(actions) if len(actions) > 1 else actions[kind],
    )
    state = state._replace(units=tuple(map(load_unit, state.units, init)))
    update = updater(algo)
    for step in case["steps"]:
        batch = tuple(staged_batch(b, k, state.stages) for k, b in enumerate(step["batches"]))
        state, metrics = update(state, batch, algo.update_noise(state, KEY))
        for stage, expected in enumerate(step["expected"]):
            found = {name.removeprefix(f"stage{stage}_"): value for name, value in metrics.items()}
            found["loss"], found["grad_norm"] = found["critic_loss"], found["critic_grad_norm"]
            assert_metrics(found, expected)
    for unit, stored in zip(state.units, case["final"]["stages"], strict=True):
        assert_unit(unit, stored)


CHECKS = {
    "ddpg": check_deterministic,
    "td3": check_deterministic,
    "td3_split": check_td3_split,
    "gsde": check_gsde,
    "sac_v": check_sac_v,
    "sac_alpha": check_sac,
    "sac_alpha_raw": check_sac,
    "multistage_ddpg": check_multistage,
    "multistage_dqn": check_multistage,
    "multistage_mixed": check_multistage,
}
