"""TOM's time for each member, by phase: a compiled ensemble against one eager member, on one core.

The work is one period between fits, with the presets' sizes and a fixed number of epochs.
MBPO does the same, less the weighting.
"""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import fnrl
from fnrl.core import random
from fnrl.core.call import Call, direct
from fnrl.core.tree import take, tree_map
from fnrl.engine.calls import make_call
from fnrl.envs.source import resolve
from fnrl.training.model_based import ModelBasedTrainer

MEMBERS = {"Pendulum-v1": 16, "Hopper-v5": 4}
EPOCHS, TIMED_UPDATES, REPEATS = 4, 50, 2
RESULTS = Path("bench/results/model_speed.json")


class OneEager:
    """Plain calls for one member, with no vmap and no mask.

    `overhead` is the time spent removing and adding the member axis, which is not counted.
    """

    def __init__(self) -> None:
        self.overhead = 0.0

    def __call__(self, phase: Any, *args: Any) -> Any:
        return self._run(phase, args)

    def step(self, phase: Any, *args: Any, where: Any = None) -> Any:
        return self._run(phase, args)

    def scan(self, phase: Any, carry: Any, xs: Any, *args: Any, where: Any = None) -> Any:
        if isinstance(xs, int):
            return self._run(lambda c, *rest: direct.scan(phase, c, xs, *rest), (carry, *args))
        return self._run(lambda *rest: direct.scan(phase, *rest), (carry, xs, *args))

    def any(self, flag: torch.Tensor) -> bool:
        return direct.any(flag)

    def _run(self, function: Any, args: Any) -> Any:
        began = time.process_time()
        inputs = take(args, 0)
        entered = time.process_time()
        outputs = function(*inputs)
        left = time.process_time()
        outputs = tree_map(lambda x: x[None], outputs)
        self.overhead += entered - began + time.process_time() - left
        return outputs


def seconds_by_phase(env: str, members: int, call: Call) -> dict[str, float]:
    algo: Any = fnrl.preset("tom", env).replace(model_epochs=EPOCHS, model_patience=EPOCHS)
    trainer = ModelBasedTrainer(
        [algo] * members, range(members), resolve(env), call, torch.device("cpu")
    )
    while trainer.steps < algo.learning_starts:
        trainer.iterate()
    keys = random.bits(random.key(0), (members,))
    weights = trainer.weigh(keys)

    def fastest(work: Callable[[], object]) -> float:
        """The first repeat may compile."""
        times = []
        for _ in range(REPEATS):
            began = time.process_time() - getattr(call, "overhead", 0)
            work()
            times.append(time.process_time() - getattr(call, "overhead", 0) - began)
        return min(times) / members

    updates = algo.model_interval * algo.gradient_steps / algo.train_freq
    seconds = {
        "weighting": fastest(lambda: trainer.weigh(keys)),
        "model fit": fastest(lambda: trainer.fit(weights, keys)),
        "rollouts": fastest(lambda: trainer.roll_out(weights, keys)),
        "SAC updates": fastest(lambda: trainer.practise(TIMED_UPDATES)) * updates / TIMED_UPDATES,
    }
    trainer.close()
    return seconds | {"all": sum(seconds.values())}


def main() -> None:
    torch.set_num_threads(1)
    results = {}
    for env, members in MEMBERS.items():
        eager = seconds_by_phase(env, 1, OneEager())
        compiled = seconds_by_phase(env, members, make_call(True))
        rows = {
            phase: {
                "eager_ms": round(1e3 * eager[phase], 1),
                "compiled_ms": round(1e3 * compiled[phase], 1),
                "speedup": round(eager[phase] / compiled[phase], 1),
            }
            for phase in eager
        }
        results[env] = {"members": members, "phases": rows}
        print(f"{env}, {members} members: eager ms, compiled ms for each member, ratio")
        for phase, row in rows.items():
            print(f"  {phase:12}", *(f"{value:9.1f}" for value in row.values()), flush=True)
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
