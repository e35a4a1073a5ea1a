"""`precision="bfloat16"` as users choose it. `cpu/test_halves.py` has the kernels' tests."""

import json
from pathlib import Path

import pytest
import torch
from gymnasium import spaces
from torch.nn.functional import conv2d, linear

import fnrl
from fnrl.cli.main import main
from fnrl.core.errors import FnrlError
from fnrl.engine import calls
from fnrl.engine.cpu.target import Target
from fnrl.experiment.running import runner
from fnrl.experiment.running.job import Job
from tests.engine import differential
from tests.engine.support import normal
from tests.experiment.runs import assert_same_run, everything_stored, same_tensors, stop_at, train

pytestmark = pytest.mark.filterwarnings("ignore:precision='bfloat16' rounds")
WIDE = fnrl.SAC(hidden=(128, 128), batch_size=256, learning_starts=4, schedule_steps=1e6)


@pytest.mark.parametrize(
    ("layer", "x", "w", "is_rounded"),
    [
        (linear, (64, 64), (64, 64), True),
        (linear, (4, 16, 64), (64, 64), True),
        (linear, (63, 64), (64, 64), False),
        (linear, (512, 31), (512, 31), False),
        (linear, (1, 1024), (1024, 1024), False),
        (conv2d, (1, 8, 3, 5), (32, 8, 2, 2), True),
        (conv2d, (99, 8, 3, 4), (32, 8, 2, 2), False),
        (conv2d, (64, 4, 10, 10), (16, 4, 3, 3), False),
    ],
)
def test_one_members_shapes_say_what_is_rounded(layer, x, w, is_rounded):
    x, w, bias = normal(*x), normal(*w, seed=1), normal(w[0])

    found = fnrl.ensemble(layer, compile=False, precision=torch.bfloat16)(x, w, bias)

    operands = (each[1].bfloat16() if is_rounded else each[1] for each in (x, w))
    expected = layer(*(each.double() for each in operands), bias[1].double())
    torch.testing.assert_close(found[1], expected.float(), rtol=0, atol=2e-4)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.compiled)])
def test_forward_mode_rounds_its_tangents(compile):
    def slope(x, w, tangent):
        return torch.func.jvp(lambda x: (x @ w) * w, (x,), (tangent,))[1]

    x, w, tangent = (normal(64, 64, seed=seed) for seed in range(3))

    found = fnrl.ensemble(slope, compile=compile, precision="bfloat16")(x, w, tangent)

    expected = (tangent.bfloat16().float() @ w.bfloat16().float()) * w
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.mark.compiled
def test_torch_compile_keeps_the_rounding():
    a, b = normal(64, 64), normal(64, 64, seed=1)

    found = fnrl.ensemble(torch.mm, compile="inductor", precision="bfloat16")(a, b)

    torch.testing.assert_close(found, a.bfloat16().float() @ b.bfloat16().float())


@pytest.mark.compiled
@pytest.mark.parametrize("seed", [2, 3, 5])
def test_random_programs_stay_near_float32(seed):
    with differential.as_if_large(), differential.precision.phases_in("bfloat16"):
        assert differential.check(seed, basic=True) in ("equal", "unstable")


@pytest.mark.compiled
def test_a_run_records_it_and_resumes_exactly_on_any_number_of_threads(monkeypatch):
    options = {"env": "Pendulum-v1", "seeds": 1, "compile": True, "precision": "bfloat16"}
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    threads, run_job = [], Job.__call__
    monkeypatch.setattr(
        Job, "__call__", lambda job, *x: threads.append(job.threads) or run_job(job, *x)
    )

    for cores, more in {1: {"dir": "alone"}, 3: {"dir": "run", "callback": stop_at(8)}}.items():
        monkeypatch.setattr(runner, "usable_cores", lambda cores=cores: cores)
        train(WIDE, **options | more)
    with pytest.raises(FnrlError, match="precision"):
        train(WIDE, dir="run", **options | {"precision": "float32"})
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert main(["resume", "run", "--workers", "1", "--quiet"]) == 0
    member = train(WIDE, dir="many", **options | {"seeds": 3}).members[0]

    assert threads == [1, 3, 2, 1]
    assert_same_run("run", "alone")
    assert json.loads(Path("run/run.json").read_text())["options"]["precision"] == "bfloat16"
    assert same_tensors(member.params, member.replay().params)
    assert not any(x.equal(x.bfloat16().float()) for x in member.params.values() if x.ndim == 2)


class Mixing(fnrl.TensorEnv):
    """Its step is a large product, and its reward shows whether that was rounded."""

    observation_space, action_space, max_steps = spaces.Box(0, 1, (1,)), spaces.Box(-1, 1, (1,)), 2

    def reset(self, key):
        return torch.full([1], 1 - 2**-12) + 0 * key

    def observe(self, state):
        return state

    def step(self, state, action, key):
        square = state.expand(64, 64)
        return state, (square @ square)[0, 0], torch.tensor(False)


def test_only_learning_is_rounded():
    runs = {
        name: train(WIDE, Mixing(), steps=6, dir=name, precision=name) for name in calls.PRECISIONS
    }

    assert runs["bfloat16"].episodes()["return"].tolist() == pytest.approx([128 - 2**-4] * 6, 1e-6)
    assert not same_tensors(*map(everything_stored, runs))


@pytest.mark.parametrize(
    ("compile", "halves", "cause"),
    [(True, None, "on this CPU"), (True, "dots", None), (False, "dots", "with compile=False")],
)
def test_it_says_where_it_is_no_faster(compile, halves, cause, monkeypatch, recwarn):
    monkeypatch.setattr(calls, "target_of", lambda _: Target(64, True, halves))

    for precision in calls.PRECISIONS:
        calls.check_speed_of(precision, compile, torch.device("cpu"))

    assert [f"is no faster {cause}" in str(each.message) for each in recwarn] == [True] * bool(
        cause
    )


def test_other_precisions_are_refused(float64):
    with pytest.raises(FnrlError, match=r"'float16'.*bfloat16"):
        train(precision="float16")
    with pytest.raises(FnrlError, match=r"default dtype is torch.float64"):
        train(precision="bfloat16")
