"""Change one random byte of a stored run, and see whether a wrong result comes in silence.

    python -m bench.reliability.changed_bytes [--trials 1000] [--seed 0]

Each trial takes a fresh copy of a small SAC run with two checkpoints, priorities and kept policies.
It picks a file, a byte and a new value, each uniformly. It then reads all that the run holds, and
resumes it. The exit status is 1 unless every trial gives the true results or names the file.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import fnrl

ALGO = fnrl.SAC(
    hidden=(4,), train_freq=8, batch_size=4, learning_starts=8, prioritized=True, schedule_steps=99
)
SAVED_AT, RESUMED_TO = (16, 32), 40


def train(directory: Path, steps: int) -> fnrl.Run:
    options = {"compile": False, "workers": 1, "progress": False, "keep_every": 16}
    short = {"max_episode_steps": 5}
    return fnrl.train(
        ALGO, "Pendulum-v1", env_kwargs=short, steps=steps, seeds=2, dir=directory, **options
    )


def contents(run: fnrl.Run) -> list[object]:
    members = [*run.members, *(member.at(step) for member in run.members for step in SAVED_AT)]
    weights = [x.numpy().tobytes() for member in members for x in member.params.values()]
    tables = [table.to_csv() for table in (run.scores(), run.episodes(), run.dataframe())]
    return [*weights, *tables, run.best().seed, [repr(member.settings) for member in members]]


def results(directory: Path) -> Iterator[list[object]]:
    yield contents(fnrl.load(directory))
    yield contents(train(directory, RESUMED_TO))


def outcome(directory: Path, changed: Path, truth: list[list[object]]) -> str:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            for found, expected in zip(results(directory), truth, strict=True):
                if any(changed.name in str(each.message) for each in caught):
                    return "warning"
                if found != expected:
                    return "WRONG"
        except Exception as error:
            is_clear = isinstance(error, fnrl.FnrlError) and changed.name in str(error)
            if any(changed.name in str(each.message) for each in caught):
                return "warning"
            return "error" if is_clear else f"UNNAMED {error!r:.200}"
    return "true"


def main() -> int:
    parser = argparse.ArgumentParser(description=str(__doc__).splitlines()[0])
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    generator, counts = random.Random(arguments.seed), Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        whole, copy = Path(scratch, "whole"), Path(scratch, "run")
        for steps in SAVED_AT:
            train(whole, steps)
        truth = list(results(shutil.copytree(whole, copy)))
        names = sorted(p.relative_to(whole) for p in whole.rglob("*.*") if p.stat().st_size)
        for _ in range(arguments.trials):
            shutil.rmtree(copy)
            path = shutil.copytree(whole, copy) / generator.choice(names)
            data = bytearray(path.read_bytes())
            data[place := generator.randrange(len(data))] ^= generator.randrange(1, 256)
            path.write_bytes(data)
            counts[found := outcome(copy, path, truth)] += 1
            if found[0].isupper():
                print(f"{path.name}, byte {place}: {found}", flush=True)
    print(json.dumps({"files": len(names), **counts}))
    return int(not counts.keys() <= {"true", "warning", "error"})


if __name__ == "__main__":
    sys.exit(main())
