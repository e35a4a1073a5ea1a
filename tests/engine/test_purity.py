"""Python state in a phase: it acts as it does eagerly, or it is refused with the user's line."""

import inspect
import itertools
import logging
import multiprocessing
import os
import random
import time
import warnings
from argparse import Namespace
from collections import Counter, deque
from functools import lru_cache, partial
from queue import SimpleQueue
from threading import Event, Thread
from types import MappingProxyType

import numpy as np
import pytest
import torch
from gymnasium import spaces

import fnrl
from fnrl.core.errors import FnrlError
from fnrl.core.tree import Static
from fnrl.engine import purity
from fnrl.engine.calls import make_call
from fnrl.engine.compiled import expect_changes
from fnrl.engine.recording import Repeated
from fnrl.nets.scan import scan
from tests.engine.rehearsal import rehearsal

X = torch.arange(6.0).reshape(2, 3)
CALLS, SCALE = 0, 2.0
BACKENDS = [
    pytest.param(True, "cpu", marks=pytest.mark.compiled),
    pytest.param("inductor", "cpu", marks=pytest.mark.inductor),
    pytest.param(True, "cuda", marks=[pytest.mark.compiled, pytest.mark.gpu]),
]


def global_numpy():
    return lambda x: x * np.random.rand()  # here


def rare_coin():
    return lambda x: x * (random.random() > 1e-9)  # here


def held(make):
    generator = make(0)
    return lambda x: x * (generator.random() > 1e-9)  # here


def torchs():
    generator = torch.Generator()
    return lambda x: x * torch.rand((), generator=generator)  # here


def sampled_space():
    space = spaces.Discrete(1000)
    return lambda x: x * int(space.sample())  # here


def unseeded():
    return lambda x: x * np.random.default_rng().random()  # here


def clock():
    return lambda x: x * time.perf_counter_ns()  # here


def deadline():
    start = time.time()
    return lambda x: x * (time.time() - start > 600)  # here


def entropy():
    return lambda x: x * int.from_bytes(os.urandom(7))  # here


def global_counter():
    def phase(x):
        global CALLS
        CALLS += 1  # here
        return x * CALLS

    return phase


def counting(scale):
    calls = 0

    def phase(x):
        nonlocal calls
        calls += 1  # here
        return x * scale(calls)

    return phase


class Clocked:
    def __init__(self):
        self.log, self.t = [], 0

    def __call__(self, x):
        self.log.append(self.t)
        self.t += 1  # here
        return x * (self.t > 500)


class Slotted:
    __slots__ = ("rate",)

    def __init__(self):
        self.rate = 3.0

    def __call__(self, x):
        self.rate *= 0.999  # here
        return x * min(1.0, self.rate)


def tally():
    seen = Counter()

    def phase(x):
        seen["calls"] += 1  # here
        return x * (seen["calls"] > 500)

    return phase


def history(make):
    past = make()

    def phase(x):
        past.append(1.0)  # here
        return x * (len(past) > 500)

    return phase


def in_place(make):
    count = make(1)

    def phase(x):
        count[0] += 1  # here
        return x * bool(count[0] > 500)

    return phase


def iterator(scale):
    steps = itertools.count()
    return lambda x: x * scale(next(steps))  # here


def last_input():
    kept = {}

    def phase(x):
        before = kept.get("x", x)
        kept["x"] = x  # here
        return x - before

    return phase


def first_call():
    flags = {"is_first": True}

    def phase(x):
        scale, flags["is_first"] = flags["is_first"], False  # here
        return x * scale

    return phase


def in_a_scan():
    def step(total, x):
        return total + x * np.random.rand(), ()  # here

    return lambda x: scan(step, x[0], x)[0]


IMPURE = {
    "np.random": (global_numpy, "NumPy's global generator"),
    "a rare coin": (rare_coin, "generator of `random`"),
    "default_rng": (partial(held, np.random.default_rng), "draws from the generator in generator"),
    "RandomState": (partial(held, np.random.RandomState), "draws from the generator"),
    "Random": (partial(held, random.Random), "draws from the generator"),
    "torch.Generator": (torchs, "draws from"),
    "a space": (sampled_space, "draws from the generator in space"),
    "a scan's step": (in_a_scan, "NumPy's global generator"),
    "an unseeded generator": (unseeded, "differs from call to call"),
    "a clock": (clock, "differs from call to call"),
    "a deadline": (deadline, "differs from call to call"),
    "urandom": (entropy, "differs from call to call"),
    "a global": (global_counter, "changes CALLS"),
    "a warm-up": (partial(counting, lambda n: n > 5000), "changes calls"),
    "a period": (partial(counting, lambda n: n % 97 == 50), "changes calls"),
    "one call": (partial(counting, lambda n: n == 777), "changes calls"),
    "a window": (partial(counting, lambda n: 100 < n < 200), "changes calls"),
    "a staircase": (partial(counting, lambda n: 0.5 ** int(n / 1000)), "changes calls"),
    "an attribute": (Clocked, "changes Clocked.t,"),
    "a slot": (Slotted, "changes Slotted.rate"),
    "an entry": (tally, r"changes seen\['calls'\]"),
    "a list": (partial(history, list), "changes past"),
    "a deque": (partial(history, deque), "changes past"),
    "an array": (partial(in_place, np.zeros), "changes count"),
    "a tensor": (partial(in_place, torch.zeros), "changes count"),
    "count": (partial(iterator, float), "differs from call to call"),
    "count, with a threshold": (partial(iterator, lambda n: n > 500), "differs from call to call"),
    "the last input": (last_input, "changes kept"),
    "the first call": (first_call, "changes flags"),
}


def marked_line(definition):
    lines, first = inspect.getsourcelines(getattr(definition, "func", definition))
    return first + next(n for n, line in enumerate(lines) if line.endswith("# here\n"))


@pytest.mark.parametrize("compile", [True, "inductor"])
@pytest.mark.parametrize("case", IMPURE)
def test_what_would_be_frozen_is_refused_with_its_line(case, compile):
    make, cause = IMPURE[case]

    with pytest.raises(FnrlError, match=rf"test_purity.py:{marked_line(make)}: .*{cause}"):
        make_call(compile)(make(), X)


def cached():
    cache = {}

    def phase(x):
        if x.shape not in cache:
            cache[x.shape] = torch.empty(x.shape, device=x.device).fill_(1) * 2
        return x * cache[x.shape]

    return phase


def drawn_once():
    two = lru_cache(lambda: 2.0 + 0 * np.random.rand())
    return lambda x: x * two()


def logged():
    log, notes = [], Namespace(calls=0, seconds=0.0, last=None, total=np.zeros(1))
    numbers = itertools.count()

    def phase(x):
        start = time.perf_counter()
        log.append((next(numbers), x))
        notes.calls, notes.last = notes.calls + 1, x * notes.calls
        notes.total += 1
        if notes.calls % 100 == 0:
            print("calls:", notes.calls, len(log))
        logging.getLogger(__name__).debug("call %d", notes.calls)
        notes.seconds += time.perf_counter() - start
        return x * 2.0

    return phase


def seeded_inside():
    return lambda x: x * float(2 + np.random.default_rng(0).integers(1))


def seeded_again():
    generator = random.Random()

    def phase(x):
        generator.seed(0)
        return x * float(round(generator.random() + 1))

    return phase


@pytest.mark.parametrize("make", [cached, drawn_once, logged, seeded_inside, seeded_again])
@pytest.mark.parametrize(("compile", "device"), BACKENDS)
def test_harmless_python_goes_on_working(make, compile, device):
    call, phase, x = make_call(compile, device), make(), X.to(device)

    for _ in range(3):
        assert call(phase, x).equal(2 * x)
    assert len(call.compilations) == 1


def test_the_trials_leave_no_mark(capsys):
    log = []

    def phase(x):
        log.append(len(log))
        print("called")
        return x

    def backend(*_):
        raise NotImplementedError

    call = rehearsal()
    call._backend = backend
    with pytest.raises(NotImplementedError):
        call(phase, X)

    assert (log, capsys.readouterr().out) == ([0], "called\n")


def by_a_global(monkeypatch):
    return lambda x: x * SCALE, partial(monkeypatch.setitem, globals(), "SCALE")


def by_an_attribute(_):
    config = Namespace(scale=2.0)
    return partial(lambda x, config: x * config.scale, config=config), partial(
        setattr, config, "scale"
    )


def by_a_tensor(_):
    scale = torch.tensor(2.0)
    return lambda x: x * scale.item(), scale.data.fill_


def by_an_array(_):
    table = np.full(200_000, 2.0)
    return lambda x: x * float(table[123_457]), partial(table.put, 123_457)


def by_a_new_key(_):
    overrides = {}

    def change(value):
        overrides.clear()
        overrides["scale" if value != 2.0 else "other"] = value

    return lambda x: x * overrides.get("scale", 2.0), change


@pytest.mark.compiled
@pytest.mark.parametrize(
    "way", [by_a_global, by_an_attribute, by_a_tensor, by_an_array, by_a_new_key]
)
def test_a_change_from_outside_reaches_a_recording(way, monkeypatch):
    phase, change = way(monkeypatch)
    call, repeated = make_call(True), Repeated(lambda call, x: (x, call(phase, x)))

    for scale in (2.0, 3.0):
        repeated.run(call, X, 3)
        change(scale)
        expect_changes(call)
        repeated.run(call, X)
        assert repeated.log.equal(scale * X)
    repeated.run(call, X, 3)

    assert len(call.compilations) == 2 and repeated._recording


@pytest.mark.parametrize(("compile", "device"), BACKENDS)
def test_changes_that_go_on_take_effect_and_their_cost_is_told(compile, device, monkeypatch):
    phase, change = by_a_global(monkeypatch)
    call, x = make_call(compile, device), X.to(device)
    repeated = Repeated(lambda call, x: (x, call(phase, x)))

    with pytest.warns(RuntimeWarning, match=r"test_purity.py:\d+: SCALE keeps changing"):
        for scale in (2.0, 3.0, 2.0):
            change(scale)
            repeated.run(call, x, 4)
            assert repeated.log.equal(scale * x)


@pytest.mark.compiled
def test_an_ensemble_follows_an_array_that_is_changed_between_calls():
    phase, change = by_an_array(None)
    batched = fnrl.ensemble(phase)

    for scale in (2.0, 2.0, 3.0):
        change(scale)
        assert batched(X).equal(scale * X)


def test_a_change_that_the_phase_does_not_read_is_checked_only_once(monkeypatch):
    notes = Namespace(scale=2.0, updates=0, logs=([], np.zeros(1)))
    call, runs = rehearsal(), []

    def phase(x):
        return x * notes.scale

    call(phase, X)
    fingerprint = purity.Fingerprint
    monkeypatch.setattr(purity, "Fingerprint", lambda *args: runs.append(0) or fingerprint(*args))
    with warnings.catch_warnings(action="error"):
        for _ in range(100):
            notes.updates += 1
            notes.logs[0].append(0)
            notes.logs[1][0] += 1
            call(phase, X)
    assert (len(runs), len(call.compilations)) == (2, 1)

    notes.scale = 3.0
    call(phase, X)
    assert len(call.compilations) == 2


def test_a_change_that_matters_only_later_is_not_forgotten():
    notes, call = Namespace(step=0), rehearsal()

    def phase(x):
        return x * (notes.step in {5, 6})

    compiled = []
    for notes.step in range(8):
        with warnings.catch_warnings(action="ignore"):
            call(phase, X)
        compiled.append(len(call.compilations))

    assert compiled == [1, 1, 1, 1, 1, 2, 2, 3]


def test_state_in_a_static_argument_is_seen():
    with pytest.raises(FnrlError, match=r"changes Clocked\.t"):
        make_call(True)(lambda x, clocked: clocked.value(x), X, Static(Clocked()))


@pytest.mark.compiled
def test_fnrls_own_phases_are_not_looked_at(monkeypatch):
    monkeypatch.setattr(purity, "Fingerprint", None)
    ppo = fnrl.PPO(hidden=(4,), num_envs=2, rollout_steps=8, batch_size=16, epochs=1)

    run = fnrl.train(ppo, "CartPole-v1", steps=32, progress=False)

    assert run.members[0].status == "finished"


class Monitored:
    def __init__(self):
        self.weight, self.samples, self.count = 2.0, [], 0
        self.asked, self.answered = SimpleQueue(), SimpleQueue()

    def monitor(self):
        while self.asked.get():
            self.samples.append(self.count)
            self.count += 1
            self.answered.put(True)

    def phase(self, x):
        self.asked.put(True)
        self.answered.get(timeout=10)
        return x * self.weight


@pytest.mark.compiled
def test_what_another_thread_keeps_is_left_alone():
    kept, call = Monitored(), make_call(True, "cpu")
    (thread := Thread(target=kept.monitor, daemon=True)).start()
    try:
        torch.testing.assert_close(call(kept.phase, X), 2 * X)
        before = kept.count
        kept.weight = 3.0
        expect_changes(call)
        torch.testing.assert_close(call(kept.phase, X), 3 * X)
    finally:
        kept.asked.put(False)
        thread.join()

    assert kept.samples == list(range(kept.count))
    assert kept.count > before > 2  # no trial's sample was taken back


def test_a_large_table_does_not_hide_a_counter_beyond_it():
    rows, far = [[n] for n in range(30_000)], [[[Namespace(calls=0)]]]

    def phase(x):
        far[0][0][0].calls += 1
        return x * rows[1][0] * (far[0][0][0].calls > 100)

    with pytest.raises(FnrlError, match="each call changes"):
        make_call(True, "cpu")(phase, X)


@pytest.mark.compiled
def test_a_change_behind_an_object_of_the_standard_library_is_followed(monkeypatch):
    settings, event, shared = {"gain": 1.0}, Event(), multiprocessing.Value("d", 1.0)
    view, call = MappingProxyType(settings), make_call(True, "cpu")
    changes = [
        partial(monkeypatch.setenv, "GAIN", "2"),
        partial(settings.update, gain=2.0),
        event.set,
        partial(setattr, shared, "value", 2.0),
    ]

    def phase(x):
        return x * (
            float(os.getenv("GAIN", "1")) * view["gain"] * 2 ** event.is_set() * shared.value
        )

    call(phase, X)
    for count, change in enumerate(changes, 1):
        change()
        expect_changes(call)
        with warnings.catch_warnings(action="ignore"):  # of the cost
            torch.testing.assert_close(call(phase, X), X * 2**count)
