"""Policies as ONNX, and their episodes as films."""

import ctypes.util
from functools import partial

import gymnasium as gym
import imageio.v3 as iio
import numpy as np
import onnxruntime
import pytest

import fnrl
from fnrl.cli.main import main
from fnrl.core.tree import leaves, named_leaves, tree_map
from tests.experiment.runs import PPO, SAC, Point, run_python, train
from tests.masked import Panel

pytestmark = pytest.mark.slow


class Mixed(gym.Env):
    observation_space = gym.spaces.Dict(
        seen=gym.spaces.Box(0, 255, (8, 8, 3), np.uint8),
        place=gym.spaces.Tuple(
            [gym.spaces.Discrete(3, start=1), gym.spaces.Box(-1, 1, (2,), float)]
        ),
    )
    action_space = gym.spaces.Discrete(4, start=-1)

    def reset(self, seed=None, **_):
        self.observation_space.seed(seed or 0)
        return self.observation_space.sample(), {"action_mask": np.ones(4, np.int8)}

    def step(self, action):
        obs, info = self.reset()
        return obs, 1.0, True, False, info


@pytest.mark.parametrize(
    ("algo", "env"),
    [
        (SAC.replace(normalize_obs=True), Point),
        (PPO.replace(encoder="cnn", memory="lstm", memory_size=4, action_mask=True), Mixed),
        (PPO.replace(memory="gru", memory_size=4, action_mask=True), partial(Panel, masked=True)),
    ],
)
def test_onnxruntime_takes_the_same_actions(algo, env):
    policy, memory, random = (
        train(algo, env, seeds=1).members[0].policy(),
        None,
        np.random.default_rng(0),
    )
    policy.export("a.ONNX")
    session = onnxruntime.InferenceSession("a.ONNX")
    shapes = {each.name: each.shape for each in session.get_inputs()}
    fed = {"memory": np.zeros((7, shapes["memory"][1]), np.float32)} if "memory" in shapes else {}
    policy.observation_space.seed(0)
    for _ in range(3):
        obs = tree_map(
            lambda *x: np.stack(x), *(policy.observation_space.sample() for _ in range(7))
        )
        mask = {"mask": random.random((7, shapes["mask"][1])) < 0.6} if "mask" in shapes else {}
        if mask:
            mask["mask"][:, np.cumsum(policy._mask.counts) - 1] = True
        action, memory = policy.step(obs, memory, **mask)
        results = session.run(None, named_leaves({"obs": obs}) | fed | mask)
        got = dict(zip((each.name for each in session.get_outputs()), results, strict=True))
        for name, expected in named_leaves({"action": action}).items():
            np.testing.assert_allclose(got[name], expected, atol=1e-5)
        if fed:
            fed = {"memory": got["next_memory"]}
            np.testing.assert_allclose(*leaves((fed, memory)), atol=1e-5)


class Drawn(Point):
    """Each frame is one grey, which says the time. Its sides are odd."""

    def render(self):
        return np.full((15, 21, 3), 60 * self.time, np.uint8)


@pytest.mark.parametrize("name", ["a.mp4", "a.GIF"])
def test_a_video_has_each_frame_of_each_episode(name, tmp_path):
    path = train(env=Drawn).members[0].video(name, episodes=2)
    frames = iio.imread(path, index=None, plugin="pyav" if "mp4" in name else "pillow")
    np.testing.assert_allclose(frames.mean((1, 2, 3)), [0, 60, 120, 180] * 2, atol=4)
    assert [each.name for each in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(
    ("env", "name", "message"),
    [
        (Drawn, "a.avi", "must end in .mp4 or .gif"),
        (Drawn, "no/a.gif", "there is no directory"),
        (Point, "a.mp4", "gives no picture"),
        ("fnrl/StagedPoint-v0", "a.gif", "cannot draw one episode"),
    ],
)
def test_a_video_that_cannot_be_made_says_why(env, name, message, tmp_path):
    with pytest.raises(fnrl.FnrlError, match=message):
        train(env=env).members[0].video(name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "env",
    [
        "CartPole-v1",
        pytest.param(
            "InvertedPendulum-v5",
            marks=pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs OSMesa"),
        ),
    ],
)
def test_gymnasiums_tasks_are_filmed_with_no_display(env, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    train(env=env, dir="run", keep_every=8)
    run_python("from fnrl.cli.main import main; exit(main('export run:best a.mp4 --at 8'.split()))")
    frames = iio.imread("a.mp4", index=None, plugin="pyav")
    assert len(frames) > 2 and frames[0].std() > 5 and (frames[0] != frames[-1]).any()


def test_the_command_line_exports_and_evaluates(capsys):
    run = train(env="CartPole-v1", dir="run")
    assert main(["export", "run:1", "a.onnx"]) == 0
    obs = np.float32([[0, 1, 0, 1], [0, -1, 0, -1]])
    (action,) = onnxruntime.InferenceSession("a.onnx").run(None, {"obs": obs})
    assert (action == run.members[1].policy().act(obs)).all()
    assert main(["export", "run", "a.onnx"]) == main(["export", "run:0", "a.txt"]) == 2
    assert main(["evaluate", "run", "--sample", "--episodes", "2"]) == 0
    scores = [float(line.split(",")[-1]) for line in capsys.readouterr().out.splitlines()[1:]]
    assert scores == run.evaluate(2, greedy=False).mean(1).tolist()
