"""Gymnasium environments that step in other processes."""

import os
import threading
from contextlib import closing

import pytest
import torch

from fnrl import FnrlError
from fnrl.envs.source import resolve
from tests.envs.toys import Counter

pytestmark = pytest.mark.slow


class Faulty(Counter):
    """Its second step fails, in any process but the caller's."""

    def __init__(self, dies, caller):
        super().__init__()
        self.dies, self.caller, self.steps = dies, caller, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 2 and os.getpid() != self.caller:
            os._exit(3) if self.dies else 1 / 0
        return super().step(action)


@pytest.mark.parametrize(
    ("dies", "message"),
    [(False, r"test_parts.py:\d+: .*ZeroDivisionError"), (True, "exit status 3")],
)
def test_a_fault_in_another_process_is_named(dies, message):
    action = torch.zeros(2, 1, dtype=torch.int64)
    source = resolve(Faulty, {"dies": dies, "caller": os.getpid()})

    with closing(source.open(torch.arange(2), 1, processes=2)) as envs:
        envs.step(action, None)
        with pytest.raises(FnrlError, match=message):
            envs.step(action, None)


def test_a_factory_that_cannot_be_sent_stays_here_with_a_warning():
    lock = threading.Lock()

    with pytest.warns(RuntimeWarning, match="one core"):
        envs = resolve(lambda: lock and Counter()).open(torch.arange(2), 1, processes=2)

    assert envs.observe().shape == (2, 1, 1)
