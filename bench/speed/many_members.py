"""What the layer above training costs: memory for many members, and time for storing and logging.

    python -m bench.speed.many_members memory [--members 10000] [--steps 2048]
    python -m bench.speed.many_members overhead
    python -m bench.speed.many_members episodes

`memory` runs `fnrl train` and `fnrl report` for PPO on CartPole, and samples the summed resident
memory of each command and its workers. The limit is 4 GB.

`overhead` trains presets at default settings in one process, and times every call that reports
progress, logs or saves, against the whole run less its compilation. The limit is 5%. For
checksums alone it is 1%.

`episodes` trains on 64 million episodes of one step each, and compares the peak memory after a
quarter of them with that at the end.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any
from unittest.mock import patch

import psutil

from bench.peers.protocol import peak_rss_mb

MEMORY_LIMIT, OVERHEAD_LIMIT, CHECKSUM_LIMIT, GROWTH_LIMIT = 4e9, 0.05, 0.01, 1.1
OVERHEAD_RUNS = [("ppo", "CartPole-v1", 16), ("sac", "Pendulum-v1", 8)]


def peak_memory(*words: str) -> int:
    """Run an fnrl command, and give the most bytes that its processes held together."""
    peak, began = 0, time.monotonic()
    with psutil.Popen([sys.executable, "-m", "fnrl", *words], stdout=subprocess.DEVNULL) as command:
        while command.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = [command, *command.children(recursive=True)]
                peak = max(peak, sum(process.memory_info().rss for process in family))
            time.sleep(0.1)
    if command.returncode:
        raise SystemExit(f"fnrl {words[0]} failed")
    print(f"fnrl {words[0]}: {peak / 1e9:.2f} GB, {time.monotonic() - began:.0f} s", flush=True)
    return peak


def memory(members: int, steps: int) -> bool:
    with tempfile.TemporaryDirectory() as run:
        size = ["--seeds", str(members), "--steps", str(steps)]
        trained = peak_memory("train", "ppo", "CartPole-v1", *size, "--dir", run)
        return max(trained, peak_memory("report", run)) < MEMORY_LIMIT


class Stopwatch:
    """The total time in the functions that it wraps. None of them may call another."""

    seconds = 0.0

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self.seconds += time.perf_counter() - began

        return timed


def overhead(name: str, env: str, seeds: int) -> bool:
    import fnrl
    from fnrl.algorithms.presets import find_preset
    from fnrl.experiment.running import job
    from fnrl.training.trainer import Trainer

    def make_call(*args: Any, **keywords: Any) -> Any:
        calls.append(original(*args, **keywords))
        return calls[-1]

    preset, storing, whole = find_preset(name, env), Stopwatch(), Stopwatch()
    assert preset
    calls: list[Any] = []
    original, summing = job.make_call, Stopwatch()
    methods = [(job.ShardTraining, "report"), (job.ShardTraining, "save")]
    methods += [(Trainer, "_log")]
    with ExitStack() as stack:
        for owner, method in methods:
            stack.enter_context(patch.object(owner, method, storing.wrap(getattr(owner, method))))
        stack.enter_context(patch.object(job, "make_call", make_call))
        stack.enter_context(patch.object(zlib, "crc32", summing.wrap(zlib.crc32)))
        run = stack.enter_context(tempfile.TemporaryDirectory())
        whole.wrap(fnrl.train)(
            preset.algo, env, steps=preset.steps, seeds=seeds, dir=run, workers=1
        )
    running = whole.seconds - sum(
        record.trace_seconds + record.build_seconds
        for call in calls
        for record in call.compilations
    )
    share = storing.seconds / running
    print(f"{name} {env}, {seeds} seeds: {storing.seconds:.2f} s of {running:.1f} s, {share:.1%}")
    print(f"  checksums: {summing.seconds:.4f} s, {summing.seconds / running:.3%}")
    return share < OVERHEAD_LIMIT and summing.seconds / running < CHECKSUM_LIMIT


def episodes(members: int = 16, steps: int = 4_000_000) -> bool:
    import fnrl
    from bench.speed.one_step import OneStep

    def note(progress: fnrl.Progress) -> None:
        if progress.steps <= steps / 4:
            early.append(peak_rss_mb())

    early: list[float] = []
    algo = fnrl.PPO(hidden=(4,), num_envs=16, epochs=1)
    with tempfile.TemporaryDirectory() as run:
        fnrl.train(algo, OneStep(), seeds=members, steps=steps, dir=run, workers=1, callback=note)
    print(f"peak memory: {early[-1]:.0f} MB after a quarter, {peak_rss_mb():.0f} MB at the end")
    return peak_rss_mb() < GROWTH_LIMIT * early[-1]


def main() -> int:
    parser = argparse.ArgumentParser(description=str(__doc__).splitlines()[0])
    parser.add_argument("measure", choices=["memory", "overhead", "episodes"])
    parser.add_argument("--members", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=2048)
    arguments = parser.parse_args()
    if arguments.measure == "memory":
        return int(not memory(arguments.members, arguments.steps))
    if arguments.measure == "episodes":
        return int(not episodes())
    over = [run for run in OVERHEAD_RUNS if not overhead(*run)]
    return int(bool(over))


if __name__ == "__main__":
    sys.exit(main())
