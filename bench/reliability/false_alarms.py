"""Runs the check of an environment on real ones, and prints what it finds.

    python -m bench.reliability.false_alarms [gymnasium] [minigrid] [minatar] [highway_env]

It tries every id of each package, through the bridge. Each finding is then to be judged by reading
that environment's source.
"""

import argparse
import importlib
import time
import warnings
from functools import partial
from statistics import median

import gymnasium as gym

import fnrl
from bench.peers.pixels import registered
from fnrl.envs.source import resolve

PACKAGES = ("gymnasium", "minigrid", "minatar", "highway_env")


def made(name: str) -> gym.Env:
    """MiniGrid's mission is text, which no algorithm takes."""
    env = gym.make(name)
    if "mission" in getattr(env.observation_space, "keys", tuple)():
        return gym.wrappers.FilterObservation(env, ["image", "direction"])
    return env


def ids_of(package: str) -> list[str]:
    importlib.import_module(package)
    registered("MinAtar/Breakout-v1")
    return [
        n for n, spec in gym.registry.items() if str(spec.entry_point).startswith(f"{package}.")
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=str(__doc__).splitlines()[0])
    parser.add_argument("packages", nargs="*", default=PACKAGES)
    for package in parser.parse_args().packages:
        seconds, flawed, names = [], 0, ids_of(package)
        warnings.simplefilter("ignore")
        for name in names:
            began = time.perf_counter()
            try:
                findings = resolve(partial(made, name)).findings
            except fnrl.FnrlError as error:
                print(f"refused {name}: {error!s:.150}", flush=True)
                continue
            seconds.append(time.perf_counter() - began)
            reasons = [finding.reason for finding in findings[:4] if finding.ok is False]
            flawed += bool(reasons)
            for reason in reasons:
                print(f"FOUND {name}: {reason}", flush=True)
        print(
            f"{package}: {len(seconds)} of {len(names)} checked, {flawed} with a finding; "
            f"{median(seconds):.2f} s each (median), {max(seconds):.1f} s at most",
            flush=True,
        )


if __name__ == "__main__":
    main()
