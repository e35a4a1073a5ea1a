"""Samplers in the replay loops: hindsight, their combinations, resuming, and a user's own."""

from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import fnrl
from fnrl import DDPG, DQN, SAC, TD3, random
from fnrl.core.tree import named_leaves, take
from fnrl.engine.calls import make_call
from fnrl.envs.source import resolve
from fnrl.parts import Sampler
from fnrl.training.footprint import working_bytes
from fnrl.training.trainer import Trainer
from tests.algorithms.off_policy_support import Still, assert_same, stored
from tests.engine.rehearsal import rehearsal
from tests.experiment.runs import assert_same_run, train
from tests.goals import PIT, TensorWalk, Walk, pay

SMALL = {"hidden": (4,), "num_envs": 2, "batch_size": 6, "buffer_size": 19, "learning_starts": 4}
SMALL |= {"schedule_steps": 100, "normalize_obs": True, "normalize_reward": True}
ALL = {"n_step": 3, "prioritized": True, "hindsight": 4}
ACHIEVED, DESIRED, EPISODE, TIME = range(4)


class Rarest(Sampler):
    """Draws the rows that it has had the least feedback on."""

    def init(self, capacity):
        return torch.full((capacity,), 1e9)

    def add(self, seen, replay, number):
        return seen.index_put((replay.place(number),), torch.zeros_like(number, dtype=seen.dtype))

    def sample(self, seen, replay, key, batch):
        number = replay.oldest + torch.arange(len(seen), device=key.device)
        order = seen[replay.place(number)].argsort(stable=True)
        return replay.read(number[order[: len(batch.reward)]])

    def feedback(self, seen, replay, number, td_error):
        return seen.index_put((replay.place(number),), seen[replay.place(number)] + 1)


EPISODIC = {"train_freq_unit": "episode", "gradient_steps": 2}
FORMS = {
    "n-step": (DDPG(**SMALL, n_step=3, train_freq=2), Still(ends=0.2, max_steps=4)),
    "priorities": (DQN(**SMALL, prioritized=True, priority_beta=0.5), "CartPole-v1"),
    "hindsight": (DQN(**SMALL, hindsight=2, train_freq=3), Walk),
    "all": (SAC(**SMALL, **ALL, train_freq=2), TensorWalk(continuous=True)),
    "all episodic frames": (
        TD3(**SMALL, **ALL, **EPISODIC),
        partial(Walk, continuous=True, picture=True),
    ),
    "own": (DDPG(**SMALL, **EPISODIC, sampler=Rarest(), n_step=2), Still(ends=0.3)),
}


def trained(algo, env, steps, call=None, seeds=(0, 1), most_steps=None):
    members = algo if isinstance(algo, list) else [algo] * len(seeds)
    trainer = Trainer(members, seeds, resolve(env), call or make_call(False), most_steps=most_steps)
    while trainer.steps < steps:
        trainer.advance(steps)
    return trainer


def batches(trainer):
    loop = trainer.current
    return trainer.loop.draw(trainer.call, loop, loop.alive)[1]


@pytest.mark.parametrize(("env", "steps"), [(Walk, 1), (Walk, 3), (TensorWalk(), 2)])
def test_a_relabelled_row_is_what_the_environment_would_have_given(env, steps):
    settings = {"batch_size": 500, "buffer_size": 60, "learning_starts": 99, "train_freq": 3}
    algo, gammas = DQN(**SMALL | settings, hindsight=3, n_step=steps), (0.5, 0.9)
    trainer = trained([algo.replace(gamma=gamma) for gamma in gammas], env, 54)
    batch, rows, gamma = take(batches(trainer), 1), stored(trainer, 1), gammas[1]
    obs, after, ends = rows.obs.tolist(), rows.next_obs.tolist(), rows.terminated.tolist()
    assert {after[i][ACHIEVED] for i in range(54) if ends[i]} == {PIT, 2}
    expected = []
    for number, goal in zip(batch.extras["number"], batch.obs[:, DESIRED].tolist(), strict=True):
        future = [i for i in range(number, 54) if obs[i][EPISODE] == obs[number][EPISODE]]
        assert goal in [2, *(after[i][ACHIEVED] for i in future)]
        total = 0.0
        for k, i in enumerate(future[:steps]):
            total -= gamma**k * abs(after[i][ACHIEVED] - goal)
            if terminated := after[i][ACHIEVED] in (goal, PIT):
                break
        expected.append((total, terminated, gamma ** (k + 1), after[i][TIME]))
    reward, terminated, discount, time = map(torch.tensor, zip(*expected, strict=True))
    assert_close((batch.reward, batch.terminated), (reward, terminated))
    assert_close(batch.next_obs[~terminated, TIME], time[~terminated])
    assert_close(batch.next_obs[:, DESIRED], batch.obs[:, DESIRED])
    if steps > 1:
        assert_close(batch.extras["discount"][~terminated], discount[~terminated])


def sparse(place, goal):
    return (place == goal).all(-1) * 1.0


def costly_walk(base, pays, goal, goal_ends):
    """It has no `compute_terminated`. A step up costs 0.25, and the pit at -3 costs 5."""

    def outcome(obs, is_up):
        place, aim = obs["achieved_goal"], obs["desired_goal"]
        fell = place[0] == -3
        ends = fell | (place[0] == aim[0]) & goal_ends
        return obs, pays(place, aim) - 0.25 * is_up - 5 * fell, ends

    class Costly(base):
        compute_terminated = None

        def compute_reward(self, achieved_goal, desired_goal, info):
            return pays(achieved_goal, desired_goal)

        def observe(self, *state):
            obs = super().observe(*state)
            return obs | {"desired_goal": 0 * obs["desired_goal"] + goal}

        def step(self, *args):
            if base is Walk:
                return *outcome(super().step(*args)[0], args[0]), self.time == 5, {}
            return outcome(self.observe(super().step(*args)[0]), args[1])

    return Costly if base is Walk else Costly()


@pytest.mark.parametrize(
    ("base", "steps", "pays", "goal", "goal_ends"),
    [
        (Walk, 1, sparse, 2, True),
        (TensorWalk, 3, sparse, 9, True),  # no real goal is ever reached
        (TensorWalk, 1, sparse, 2, False),
        (Walk, 3, pay, 2, True),
        (Walk, 2, pay, 2, False),
        (TensorWalk, 2, pay, 9, False),
    ],
)
def test_costs_and_endings_survive_relabelling(base, steps, pays, goal, goal_ends):
    settings = {"batch_size": 900, "buffer_size": 120, "learning_starts": 999, "train_freq": 6}
    algo = DQN(**SMALL | settings, hindsight=3, n_step=steps, gamma=0.5)
    env = costly_walk(base, pays, goal, goal_ends)
    trainer = trained(algo.replace(normalize_reward=False), env, 120, seeds=[0])
    batch, rows = take(batches(trainer), 0), stored(trainer, 0)
    episode, place, expected = rows.obs[:, EPISODE].tolist(), rows.next_obs[:, :1].numpy(), []
    assert -3 in place and (goal in place) == (goal == 2)
    for number, aim in zip(batch.extras["number"], batch.obs[:, DESIRED].tolist(), strict=True):
        total, future = 0.0, [i for i in range(number, 120) if episode[i] == episode[number]]
        for k, i in enumerate(future[:steps]):
            fell = place[i, 0] == -3
            total += 0.5**k * (pays(place[i], aim) - 0.25 * int(rows.action[i]) - 5 * fell)
            if ends := fell or (goal_ends and place[i, 0] == aim):
                break
        expected.append((float(total), bool(ends)))
    assert list(zip(batch.reward.tolist(), batch.terminated.tolist(), strict=True)) == expected


class Relay(Walk):
    """A step that reaches the goal is paid for it, and already shows the next one."""

    compute_terminated = None

    def step(self, action):
        _, reward, *_ = super().step(action)
        self.goal += 3 * (self.place == self.goal)
        return self.observe(), reward, False, self.time == 5, {}


def test_the_reward_for_a_goal_that_has_moved_on_is_not_taken_for_a_cost():
    settings = {"batch_size": 500, "buffer_size": 60, "learning_starts": 99, "train_freq": 6}
    trainer = trained(DQN(**SMALL | settings, hindsight=1000), Relay, 60, seeds=[0])
    batch = take(batches(trainer), 0)
    assert (stored(trainer, 0).next_obs[:, DESIRED] == 5).any() and not batch.terminated.any()
    assert_close(batch.reward, pay(batch.next_obs[:, :1], batch.obs[:, 1:2]))


@pytest.mark.parametrize("hindsight", [0, 1])
def test_normalize_reward_clamps_each_reward_of_a_window_and_not_their_sum(hindsight):
    settings = {"batch_size": 50, "buffer_size": 60, "learning_starts": 99, "train_freq": 5}
    algo = DQN(**SMALL | settings, n_step=5, hindsight=hindsight, gamma=1.0)

    class Steady(TensorWalk):
        rest_of_reward_ignores_goal = True
        compute_reward = compute_terminated = lambda self, achieved, *_: 0 * achieved.sum()

        def step(self, state, action, key):
            after = super().step(state, action, key)[0]
            return after, torch.where(after["observation"][1] == 5, 99.0, 2.0), False

    trainer = trained(algo, Steady(), 20, seeds=[0])
    trainer.state.experience.moments["return"].variance.fill_(0.25)
    batch = take(batches(trainer), 0)
    found = take(trainer.state.experience, 0).normalize(batch).reward
    assert_close(found, 4 * (4 - batch.obs[:, TIME]) + 10)


class Clock(TensorWalk):
    """It achieves the number of its steps, and never the real goal. Episodes end at random."""

    max_steps = 7

    def step(self, state, action, key):
        rest = state["observation"] + torch.arange(2)
        state = {"achieved_goal": rest[1:], "desired_goal": rest[1:] * 0 - 1, "observation": rest}
        return state, -rest[1] - 1, random.uniform(key, ()) < 0.15


def test_goals_are_uniform_over_the_rest_of_an_episode_in_a_ring_that_has_wrapped():
    settings = {"batch_size": 20_000, "buffer_size": 25, "learning_starts": 99, "train_freq": 4}
    trainer = trained(DQN(**SMALL | settings, hindsight=3), Clock(), 64, seeds=[2])
    batch = take(batches(trainer), 0)
    episode, goal = batch.obs[:, EPISODE], batch.obs[:, DESIRED]
    is_new = batch.next_obs[:, DESIRED] != -1
    assert is_new.float().mean() == pytest.approx(0.75, abs=0.01)
    assert batch.extras["number"].unique().tolist() == [*range(39, 64)]
    for number in range(39, 64):
        own = is_new & (batch.extras["number"] == number)
        later = (episode == episode[own][0]) & (batch.extras["number"] >= number)
        goals, counts = goal[own].unique(return_counts=True)
        assert torch.equal(goals, batch.next_obs[later, ACHIEVED].unique())
        assert counts.min() > 0.6 * counts.float().mean()


def test_one_step_and_no_priorities_are_the_plain_update():
    off = {"n_step": 1, "prioritized": False, "hindsight": 0}
    plain, same = (trained(DQN(**SMALL, **own), "CartPole-v1", 24) for own in ({}, off))
    assert_same(same.snapshot(), plain.snapshot())


@pytest.mark.slow
def test_frames_change_no_bit():
    algo, env = FORMS["all episodic frames"]
    source = resolve(env)
    framed, floats = (trained(algo, each, 24) for each in (source, replace(source, images=())))
    assert framed.current.frames and framed.state.updates.all()
    assert_same(framed.state, floats.state)


@pytest.mark.parametrize(
    "name", ["own", pytest.param("all episodic frames", marks=pytest.mark.slow)]
)
def test_a_member_ignores_a_neighbour_that_diverges_or_owes_other_updates(name):
    algo, env = FORMS[name]
    calm = trained(algo, env, 20, seeds=(0, 1))
    wild = trained([algo, algo.replace(lr=1e30)], env, 20, seeds=(0, 2))
    assert not wild.state.critics[0].params.weights["0.weight"][1].isfinite().all()
    assert_same(*(take((t.state, t.current.samplers), 0) for t in (calm, wild)))


def test_priorities_are_the_errors_of_the_update_and_stay_out_of_the_log():
    algo = DQN(**SMALL, prioritized=True, priority_alpha=0.5)
    trainer = trained(algo, "CartPole-v1", 8)
    batch, loop = batches(trainer), trainer.current
    error = algo.update(take(loop.state, 1), take(batch, 1), fnrl.random.key(0))[1]["td_error"]
    loop, [metrics] = trainer.loop.further_update(trainer.call, loop)
    leaves = loop.samplers["prioritized"].tree[-1][1].flatten()
    assert_close(leaves[batch.extras["number"][1]], (error + 1e-6).sqrt())
    assert "td_error" not in metrics and "critic_loss" in metrics


@pytest.mark.parametrize(
    "name",
    [
        name if name == "priorities" else pytest.param(name, marks=pytest.mark.slow)
        for name in FORMS
    ],
)
def test_a_run_resumes_exactly(name, tmp_path):
    algo, env = FORMS[name]
    options = {"env": env, "steps": 48}
    whole = train(algo, dir=tmp_path / "whole", **options)
    train(algo, dir=tmp_path / "parts", **options | {"steps": 24})
    parts = train(algo, dir=tmp_path / "parts", **options)
    assert_close(*([m.params for m in run.members] for run in (whole, parts)), atol=0, rtol=0)
    if "frames" not in name:  # a resume stores one frame again, so later ones get other numbers
        assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_a_snapshot_holds_only_what_is_used_and_restores_into_a_larger_replay():
    algo, env = DQN(**SMALL | {"buffer_size": 10**6}, **ALL), TensorWalk()
    whole, first = trained(algo, env, 24), trained(algo, env, 12, most_steps=12)
    second = trained(algo, env, 0, most_steps=40)
    second.restore(first.snapshot())
    ring = second.buffers["replay"]
    for path, column in named_leaves(ring.rows).items():
        column[:, :12] = named_leaves(first.buffers["replay"].rows)[path][:, :12]
    ring.added.fill_(12)
    second.advance(24)
    assert_same(second.state, whole.state)
    assert sum(x.nbytes for x in whole.snapshot().values()) < 10_000


def test_a_users_sampler_chooses_the_rows_and_gets_feedback():
    trainer = trained(DQN(**SMALL | {"batch_size": 2}, sampler=Rarest()), "CartPole-v1", 12)
    assert trainer.current.samplers["sampler"][0, :12].tolist() == [1] * 8 + [0] * 4


class Changing(Sampler):
    def __init__(self, change):
        self.change = change

    def sample(self, state, replay, key, batch):
        return self.change(batch)


@dataclass(frozen=True, kw_only=True)
class Silent(DQN):
    def run_update(self, call, state, batch, noise):
        return super().run_update(call, state, batch, noise)[0], {}


@dataclass(frozen=True, kw_only=True)
class Weighing(DQN):
    def act(self, state, carry, obs, noise):
        return *super().act(state, carry, obs, noise)[:2], {"weight": obs[:, 0]}


def column_weights(batch):
    return batch._replace(extras=batch.extras | {"weight": batch.reward[:, None]})


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: DQN(sampler=Rarest), "sampler must be an instance of fnrl.parts.Sampler"),
        (lambda: DQN(**SMALL, n_step=2, train_freq=10), "room for the 20 rows"),
        (lambda: DQN(**SMALL, sampler=Changing(tuple)), "must return a Transition"),
        (lambda: DQN(**SMALL, sampler=Changing(column_weights)), r"weight the shape \[6, 1\]"),
        (lambda: Silent(**SMALL, prioritized=True), "no metric 'td_error'"),
        (lambda: Weighing(**SMALL, n_step=2), "the name 'weight' in extras"),
    ],
)
def test_a_mistake_is_named(make, cause):
    with pytest.raises(fnrl.FnrlError, match=cause):
        trained(make(), "CartPole-v1", 6)


@pytest.mark.parametrize("name", [*ALL, "priority_alpha", "priority_beta", "sampler"])
def test_a_loss_keyword_named_like_a_setting_of_replay_is_refused(name):
    loss = eval(f"lambda q, target, *, {name}=0.5: {name} * (q - target).square().mean()")
    with pytest.raises(fnrl.FnrlError, match=f"'{name}'.*rename the parameter"):
        DQN(**SMALL, critic_loss=loss)


@pytest.mark.parametrize(
    ("name", "compile"),
    [
        *(pytest.param(name, True, marks=pytest.mark.compiled) for name in [*FORMS][3:]),
        pytest.param("all", "inductor", marks=[pytest.mark.compiled, pytest.mark.inductor]),
    ],
)
@pytest.mark.usefixtures("float64")
def test_compiled_training_equals_eager(name, compile):
    ours, eager = (trained(*FORMS[name], 60, make_call(way)) for way in (compile, False))
    assert_close(ours.snapshot(), eager.snapshot())
    assert not any(each.fallback for each in ours.call.compilations)
    with ours.call.taping() as tape:
        ours.advance(100)
    assert bool(tape) == (compile == "inductor" or name == "all episodic frames")


@pytest.mark.compiled
def test_compiled_priorities_are_written_in_place():
    """A result that cannot be would wait in scratch memory, and be copied at every step."""
    algo = DQN(**SMALL | {"buffer_size": 10**6}, **ALL)
    trainer = trained(algo, TensorWalk(), 0, make_call(True))
    trainer.advance(4)
    with trainer.call.taping() as tape:
        trainer.iteration(trainer.loop.learn, trainer.call, trainer.current)
    assert sum("feedback" in each.run.loop.record.name for each in tape) == 1
    assert max(each.run.loop.arena_bytes for each in tape) < 100_000


@pytest.mark.inductor
@pytest.mark.parametrize("name", ["all", "hindsight"])
def test_samplers_would_run_on_a_gpu(name):
    algo, env = FORMS[name]
    assert_close(*(named_leaves(trained(algo, env, 12, c).state) for c in (rehearsal(), None)))
    assert working_bytes(algo, resolve(env)) > 0
