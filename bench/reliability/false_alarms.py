"""Runs the check of an environment on real ones, and prints what it finds.

    python -m bench.reliability.false_alarms [PACKAGE ...]

It tries every id of each package, through the bridge. Each finding is then to be judged by reading
that environment's source. The two trading packages pin old versions of others that they need only
to draw and download, so install them with `pip install --no-deps gym-anytrading gym-trading-env`.
"""

import argparse
import importlib
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import gymnasium as gym
import numpy as np
import pandas as pd

import fnrl
from bench.peers.pixels import registered
from fnrl.envs.source import resolve

PACKAGES = ("gymnasium", "minigrid", "minatar", "highway_env", "gym_anytrading", "gym_trading_env")
Makers = dict[str, Callable[[], gym.Env]]


def made(name: str) -> gym.Env:
    """MiniGrid's mission is text, which no algorithm takes."""
    env = gym.make(name)
    if "mission" in getattr(env.observation_space, "keys", tuple)():
        return gym.wrappers.FilterObservation(env, ["image", "direction"])
    return env


def trading_envs(scratch: Path) -> Makers:
    """gym-trading-env brings no prices, so these are two random walks."""
    for seed in (0, 1):
        close = 100 * np.exp(np.random.default_rng(seed).normal(0, 0.01, 2000).cumsum())
        prices = pd.DataFrame({"close": close}, pd.date_range("2020", periods=len(close)))
        prices["feature_change"] = prices["close"].pct_change().fillna(0)
        prices.to_pickle(scratch / f"{seed}.pkl")
    one = partial(gym.make, "TradingEnv", df=prices, verbose=0)
    many = partial(gym.make, "MultiDatasetTradingEnv", dataset_dir=f"{scratch}/*.pkl", verbose=0)
    return {
        "TradingEnv": one,
        "TradingEnv with short episodes": partial(one, max_episode_duration=50),
        "TradingEnv with a window": partial(one, max_episode_duration=50, windows=5),
        "MultiDatasetTradingEnv": many,
    }


def envs_of(package: str, scratch: Path) -> Makers:
    importlib.import_module(package)
    if package == "gym_trading_env":
        importlib.import_module("gym_trading_env.environments")  # it makes every warning an error
        return trading_envs(scratch)
    registered("MinAtar/Breakout-v1")
    ids = [n for n, spec in gym.registry.items() if str(spec.entry_point).startswith(f"{package}.")]
    return {name: partial(made, name) for name in ids}


def check(package: str, envs: Makers) -> None:
    seconds, harms = [], Counter[str | None]()
    warnings.simplefilter("ignore")
    for name, make in envs.items():
        began = time.perf_counter()
        try:
            findings = resolve(make).findings.worst_first()
        except fnrl.FnrlError as error:
            print(f"unusable {name}: {error!s:.150}", flush=True)
            continue
        seconds.append(time.perf_counter() - began)
        harmful = [finding for finding in findings if finding.harm]
        harms.update(finding.harm for finding in harmful[:1])
        for finding in harmful:
            kind = "REFUSED" if finding.harm == "results" else "WARNED"
            print(f"{kind} {name}: {finding.reason}", flush=True)
    print(
        f"{package}: {len(seconds)} of {len(envs)} checked, {harms['results']} refused, "
        f"{harms['resume']} warned of; "
        f"{median(seconds):.2f} s each (median), {max(seconds):.1f} s at most",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=str(__doc__).splitlines()[0])
    parser.add_argument("packages", nargs="*", default=PACKAGES)
    for package in parser.parse_args().packages:
        with tempfile.TemporaryDirectory() as scratch:
            check(package, envs_of(package, Path(scratch)))


if __name__ == "__main__":
    main()
