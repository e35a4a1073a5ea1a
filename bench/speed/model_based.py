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
from fnrl.core.call import Call
from fnrl.engine.calls import make_call
from fnrl.engine.eager import Alone
from fnrl.envs.source import resolve
from fnrl.training.loop_state import LoopState
from fnrl.training.trainer import Trainer

MEMBERS = {"Pendulum-v1": 16}
EPOCHS, TIMED_UPDATES, REPEATS = 4, 50, 2
RESULTS = Path("bench/results/model_speed.json")


def seconds_by_phase(env: str, members: int, call: Call) -> dict[str, float]:
    algo: Any = fnrl.preset("tom", env).replace(model_epochs=EPOCHS, model_patience=EPOCHS)
    trainer = Trainer([algo] * members, range(members), resolve(env), call)
    while trainer.steps < algo.learning_starts:
        trainer.advance(algo.learning_starts)
    loop: Any = trainer.loop
    keys = random.bits(random.key(0), (members,))
    state, weights, _ = loop.weigh(call, trainer.current, keys)

    def fastest(work: Callable[[LoopState], LoopState], times: int = 1) -> float:
        """The first repeat may compile."""
        nonlocal state
        found = []
        for _ in range(REPEATS):
            began = time.process_time() - getattr(call, "overhead", 0)
            for _ in range(times):
                state = work(state)
            found.append(time.process_time() - getattr(call, "overhead", 0) - began)
        return min(found) / members / times

    updates = algo.model_interval * algo.gradient_steps / algo.train_freq
    seconds = {
        "weighting": fastest(lambda now: loop.weigh(call, now, keys)[0]),
        "model fit": fastest(lambda now: loop.fit(call, now, weights, keys)[0]),
        "rollouts": fastest(
            lambda now: loop.roll_out(call, now, weights, keys, algo.rollout_length)
        ),
        "SAC updates": fastest(lambda now: loop.further_update(call, now)[0], TIMED_UPDATES)
        * updates,
    }
    trainer.close()
    return seconds | {"all": sum(seconds.values())}


def main() -> None:
    torch.set_num_threads(1)
    results = {}
    for env, members in MEMBERS.items():
        eager = seconds_by_phase(env, 1, Alone())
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
