"""The check of a GPU's first calls. Here the compiled code is eager, with any fault planted."""

from contextlib import closing, nullcontext

import pytest
import torch
from torch.testing import assert_close

import fnrl
from fnrl.core.torch_private import DispatchMode, storage_id, without_dispatch_modes
from fnrl.core.tree import leaves, named_leaves
from fnrl.engine.compiled import CompiledCall
from fnrl.engine.cuda import first_call
from fnrl.engine.cuda.first_call import Miscompiled, compile_and_check, sample_of
from fnrl.engine.cuda.rounding import Float64Twin
from fnrl.experiment.running import job
from fnrl.experiment.store.checkpoints import last_checkpoint
from tests.engine.stand_in import uncompiled
from tests.gpu_forms import form
from tests.support import advanced, new_trainer


@pytest.fixture
def checking(monkeypatch):
    """Makes a `Call`. `spoil(tensors, outputs)` follows each call of the phases `named` so."""

    def make(spoil=None, named=""):
        def compile(phase, examples, masked):
            with without_dispatch_modes():
                compiled = uncompiled(phase, examples, masked)
            right = compiled.step

            def step(*tensors):
                with without_dispatch_modes():
                    outputs = right(*tensors)
                    if spoil and named in phase.name:
                        spoil(tensors, outputs)
                return outputs

            compiled.step = step
            return compiled

        monkeypatch.setattr(first_call, "compile_with_inductor", compile)
        return CompiledCall(compile_and_check, torch.device("cpu"))

    return make


def trained(name, call, steps=24, **changes):
    algo, env = form(name)
    members = [algo.replace(schedule_steps=100, **changes)] * 5
    with closing(new_trainer(members, range(5), env, call)) as trainer:
        return advanced(trainer, steps)


def layer(state, x):
    hidden = (x @ state["weight"]).tanh()
    return {"weight": state["weight"] + hidden.mean()}, {"hidden": hidden, "best": hidden.argmax()}


def layer_inputs():
    generator = torch.Generator().manual_seed(0)
    weight, x = (torch.randn(40, 16, 16, generator=generator) / 4 for _ in range(2))
    return {"weight": weight}, x


def one_weight(tensors, _):
    tensors[0][-1, 3, 5] += 1e-3


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (one_weight, "1 of 2,048 sampled entries of its carry weight"),
        (lambda _, outputs: outputs[1].mul_(1.001), "its output hidden"),
        (lambda _, outputs: outputs[1][-1, 0, 0].fill_(torch.nan), "such as nan"),
        (lambda _, outputs: outputs[0][-1].add_(1), "its output best"),
    ],
)
def test_a_wrong_result_is_an_error_that_names_the_phase_and_the_override(checking, spoil, words):
    with pytest.raises(Miscompiled, match=f"40 members on cpu, layer .*{words}.*FNRL_CHECK_GPU=0"):
        checking(spoil).step(layer, *layer_inputs())


def test_the_override_lets_it_pass(checking, monkeypatch):
    monkeypatch.setenv("FNRL_CHECK_GPU", "0")

    state, _ = checking(one_weight).step(layer, *layer_inputs())

    right, _ = torch.func.vmap(layer)(*layer_inputs())
    assert (state["weight"] != right["weight"]).sum() == 1


def test_only_the_first_call_that_moves_a_member_is_checked(checking):
    calls, none = [], torch.zeros(40, dtype=torch.bool)
    later = checking(lambda *given: calls.append(1) or (len(calls) > 1 and one_weight(*given)))

    later.step(layer, *layer_inputs(), where=none)
    with pytest.raises(Miscompiled):
        later.step(layer, *layer_inputs(), where=~none)

    calls.clear()
    for _ in range(3):
        later.step(layer, *layer_inputs(), where=~none)
    assert len(calls) == 3


def test_a_diverged_member_is_not_judged(checking):
    state, x = layer_inputs()
    state["weight"][-1, 0, 0] = torch.nan

    def spoil(member):
        return checking(lambda _, outputs: outputs[1][member].zero_())

    assert not spoil(-1).step(layer, {"weight": state["weight"].clone()}, x)[1]["hidden"][-1].any()
    with pytest.raises(Miscompiled):
        spoil(-2).step(layer, state, x)


def chosen_by_a_sum(x):
    return torch.where(x.sum() > 1, 100.0, 0.0)


def test_a_choice_that_rounding_can_flip_is_no_error(checking):
    def flip(_, outputs):
        outputs[0].copy_(100 - outputs[0])

    tenths, generator = torch.full((1, 10), 0.1), torch.get_rng_state()
    assert checking(flip)(chosen_by_a_sum, tenths) == 100 - chosen_by_a_sum(tenths)
    with pytest.raises(Miscompiled):
        checking(flip)(chosen_by_a_sum, tenths * 1.001)
    assert torch.get_rng_state().equal(generator)


def test_the_allowance_is_eager_torchs_own_error(checking):
    def cancelling(x):
        return (x + 1000) - 1000

    def exact(tensors, outputs):
        outputs[0].copy_(tensors[0])

    x = torch.linspace(0, 1e-3, 50)[None]
    assert checking(exact)(cancelling, x).equal(x) and not cancelling(x).allclose(x, rtol=0.01)
    with pytest.raises(Miscompiled):
        checking(lambda _, outputs: outputs[0].copy_(cancelling(x)))(torch.clone, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("step", [48_990, 49_000])
def test_a_quotient_of_integers_may_round_either_way(checking, step, dtype):
    def left(steps):
        return 1 - (steps / 49_000).to(dtype)

    def by_the_reciprocal(tensors, outputs):
        outputs[0].copy_(1 - (tensors[0] * (1 / 49_000)).to(dtype))

    steps = torch.tensor([step])
    assert not checking(by_the_reciprocal)(left, steps).allclose(left(steps), rtol=2e-6, atol=0)


def test_the_twin_follows_views_and_writes_in_place():
    def work(x):
        y = (x / 3).exp().T
        y[1:].mul_(x.T[:-1]).add_(1e-9)
        return y[torch.tensor([2, 0])].sum(0)

    x = torch.rand(4, 3, generator=torch.Generator().manual_seed(0))
    with Float64Twin() as twin:
        result = work(x)

    assert result.equal(work(x))
    assert_close(twin.precise(result), work(x.double()), rtol=1e-14, atol=0)


@pytest.mark.parametrize(
    ("active", "slots"),
    [
        ([True], [0]),
        ([True] * 6, [0, 5]),
        ([True] * 2048, [3, 295, 587, 879, 1171, 1463, 1755, 2047]),
        ([False] + [True] * 5 + [False], [5]),
    ],
)
def test_the_sample_is_of_active_members_up_to_the_last(active, slots):
    assert [*range(len(active))][sample_of(active)] == slots


@pytest.mark.parametrize("name", ["dqn-priorities", "dqn-pixels", "trpo"])
def test_the_check_changes_no_result(name, checking):
    checked = trained(name, checking())

    plain = trained(name, CompiledCall(uncompiled, torch.device("cpu")))
    assert_close(named_leaves(checked.state), named_leaves(plain.state), rtol=0, atol=0)


class Largest(DispatchMode):
    """The most entries of any new tensor that is made within a check."""

    entries = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        old = {storage_id(x) for x in leaves(args) if isinstance(x, torch.Tensor)}
        new = [x for x in leaves(result) if isinstance(x, torch.Tensor)]
        self.entries = max([self.entries, *(x.numel() for x in new if storage_id(x) not in old)])
        return result


def first_rewards(tensors, _):
    next(x for x in tensors if x.shape == (5, 30_001) and x.is_floating_point())[:, 1] += 1


@pytest.mark.parametrize(
    ("name", "spoil"), [("dqn-priorities", None), ("dqn-hindsight", None), ("sac", first_rewards)]
)
def test_replay_is_checked_and_never_copied(name, spoil, checking, monkeypatch):
    largest, unwatched = Largest(), first_call.checked_call

    def watched(*arguments):
        with largest:
            return unwatched(*arguments)

    monkeypatch.setattr(first_call, "checked_call", watched)
    with pytest.raises(Miscompiled, match="rows that it stores") if spoil else nullcontext():
        trained(name, checking(spoil, "store_rollout"), buffer_size=30_000)

    assert 0 < largest.entries < 3000


@pytest.mark.parametrize("phase", ["Actor.decide", "minibatch_step"])
def test_a_run_stops_with_the_error_and_saves_nothing(phase, checking, monkeypatch, tmp_path):
    call = checking(lambda _, outputs: outputs[-1].add_(1), phase)
    monkeypatch.setattr(job, "make_call", lambda *_, **__: call)

    with pytest.raises(fnrl.FnrlError, match=f"{phase} gives other results") as raised:
        fnrl.train(*form("ppo-gymnasium"), steps=64, dir="run", workers=1, progress=False)

    assert "accept_env_edits" not in str(raised.value)
    assert (shard := tmp_path / "run/shards/0000").is_dir() and not last_checkpoint(shard)
