"""Search for good settings, and confirm the winner on fresh seeds.

  fnrl tune ppo Acrobot-v1 lr=1e-5:1e-2:log lam=0.8:1 epochs=2,4 --trials 64 --steps 100000

low:high is a range, low:high:log a range on a log scale, and a,b a choice. A setting with one value
is held there. The same command with the same --dir resumes the study.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from fnrl.cli import flags, launching, train
from fnrl.cli.config import SWEEP_KEYS, TUNING_KEYS, Config, with_secrets
from fnrl.cli.values import parse_range
from fnrl.core.errors import FnrlError
from fnrl.experiment.plan.options import Options

_OPTIONS = (
    "steps",
    "action_repeat",
    "workers",
    "executor",
    "max_envs",
    "accept_env_edits",
    "allow_flawed_env",
    "eval_env",
    "eval_greedy",
    "eval_max_steps",
    "dir",
    "device",
    "compile",
    "precision",
)
_NOT_REMEMBERED = {"workers", "executor", "accept_env_edits", "progress", "dir"}
_LASTING = [name for name in _OPTIONS if name not in _NOT_REMEMBERED]
_REMEMBERED = *SWEEP_KEYS, *TUNING_KEYS, "seeds", *_LASTING


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_experiment(parser, "key=low:high[:log] is a range, and key=a,b a choice")
    parser.add_argument("--trials", type=int, metavar="N", help="default: 64")
    flags.add_options(parser, "seeds", help="for each trial (default: 4)")
    parser.add_argument("--confirm-seeds", type=int, metavar="N", help="default: 10")
    flags.add_options(parser, *_OPTIONS)
    flags.add_quiet(parser)


def run(arguments: argparse.Namespace) -> int:
    config = train.config_of(arguments, "trials", "confirm_seeds")
    taken = {*_REMEMBERED, *_NOT_REMEMBERED} - {"points"}
    for key in sorted(config.keys() - taken):
        raise FnrlError(f"tune takes no {key}; remove it from {arguments.config}")
    typed = {key: value for key, value in config["settings"].items() if parse_range(value)}
    config["space"] = config.get("space", {}) | config.pop("grid") | typed
    config["settings"] = {k: x for k, x in config["settings"].items() if k not in typed}
    if not config["space"]:
        raise FnrlError("say what to tune, as in: lr=1e-5:1e-2:log epochs=2,4")
    with nullcontext(config["dir"]) if "dir" in config else train.new_directory(config) as place:
        _launch(config, Path(place).expanduser())
    return 0


def resume(directory: Path, arguments: argparse.Namespace) -> int:
    from fnrl.experiment.tools.tuning.journal import read_journal

    if not (command := read_journal(directory).command):
        raise FnrlError(
            "this study began in Python; to resume it, call fnrl.tune with the same dir"
        )
    given = flags.given_options(arguments)
    for key in sorted(given.keys() - _NOT_REMEMBERED - {"allow_flawed_env"}):
        raise FnrlError(f"{flags.flag(key)} does not apply to resuming a study")
    _launch(with_secrets(command, arguments.env_kwarg) | given, directory)
    return 0


def _launch(config: Config, directory: Path) -> None:
    from fnrl.experiment.running.executors.local import StandingWorkers

    if len(config["algo"]) > 1:
        raise FnrlError("tune takes one algorithm; run it once for each")
    with StandingWorkers().lasting() as workers:
        launching.warm_up(workers, Options.among({"seeds": 10**6} | config))
        from fnrl.cli.building import build_sweep, say_tuned_repeats
        from fnrl.cli.loading import loaded
        from fnrl.experiment.tools.tuning import tune

        say = launching.speaker(not config["progress"])
        sweep, preset_steps = build_sweep(config | {"dir": directory}, say)
        if any(c.algo != sweep.configurations[0].algo for c in sweep.configurations):
            raise FnrlError("the environments' presets differ, and tune needs one; use --no-preset")
        if config.setdefault("steps", preset_steps) is None:
            raise FnrlError("no preset says how long to train; give --steps")
        say_tuned_repeats(config, sweep, say)
        space: Any = {key: parse_range(x) or loaded(x) for key, x in config["space"].items()}
        here = {"dir": directory, "eval_env": train.loaded_eval_env(config, sweep)}
        options = Options.among({"seeds": tune.SEEDS} | config | here)
        counts = config.get("trials", tune.TRIALS), config.get("confirm_seeds", tune.CONFIRM_SEEDS)
        command = {key: config[key] for key in _REMEMBERED if key in config}
        with launching.saying_how_to_resume(directory):
            study = tune.tune_sweep(sweep, space, *counts, options, command, workers)
    print(f"{study}\nstudy: {directory}\nreport: {study.report()}")
