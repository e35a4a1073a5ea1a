"""What `train` and `resume` share: their flags, and what is printed around a run."""

import argparse
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fnrl.cli.config import Config
from fnrl.cli.values import parse_seeds, parse_value

if TYPE_CHECKING:
    from fnrl.experiment.plan.sweep import Sweep
    from fnrl.experiment.running.executors.local import LocalWorkers

CURVES = "learning_curves.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=parse_value, metavar="N", help="environment steps for each member")
    add("--seeds", type=parse_seeds, metavar="N", help="a count, or a list such as 3,5,7")
    add("--workers", type=int, metavar="N", help="shards at once (default: one for each core)")
    add("--executor", help="local (the default) or ray")
    add("--tensorboard", action="store_true", default=None, help="write TensorBoard logs")
    add(
        "--accept-env-edits", action="store_true", default=None, help="resume after fixing its code"
    )
    add("--quiet", action="store_true", help="show no progress")


def given_flags(arguments: argparse.Namespace, *names: str) -> Config:
    """The shared flags and the named ones, as far as they were given."""
    names = ("steps", "seeds", "workers", "executor", "tensorboard", "accept_env_edits", *names)
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def speaker(quiet: bool) -> Callable[[str], None]:
    return lambda message: None if quiet else print(message, file=sys.stderr, flush=True)


@contextmanager
def early_workers(config: Config) -> Iterator["LocalWorkers"]:
    """Start the workers that the run will probably want, so they load torch when we do."""
    from fnrl.experiment.running.executors.local import LocalWorkers

    with closing(LocalWorkers()) as local:
        seeds = config.get("seeds", 1)
        count = len(seeds) if isinstance(seeds, list) else seeds if isinstance(seeds, int) else 0
        count = min(count, config.get("workers") or count, local.capacity())
        here = config.get("executor", "local") == "local" and config.get("device", "cpu") == "cpu"
        if here and count > 1:
            local.warm_up(count)
        yield local


def launch(
    sweep: "Sweep", config: Config, command: Any, local: "LocalWorkers", quiet: bool
) -> None:
    """Train, then print the scores and draw the learning curves."""
    from fnrl.experiment.running.runner import Launch

    directory = Path(config["dir"]).expanduser()
    how = Launch(
        dir=config["dir"],
        device=config.get("device", "cpu"),
        compile=config.get("compile", True),
        workers=config.get("workers"),
        executor=config.get("executor", "local"),
        eval_every=config.get("eval_every"),
        tensorboard=config.get("tensorboard", False),
        accept_env_edits=config.get("accept_env_edits", False),
        progress=not quiet,
        command=command,
        local=local,
    )
    try:
        run = how.train(sweep, config["steps"], config.get("seeds", 1))
    except (KeyboardInterrupt, SystemExit):
        print(f"stopped; to go on: fnrl resume {shlex.quote(str(directory))}", file=sys.stderr)
        raise

    from fnrl.experiment.analysis.figures import save_learning_curves
    from fnrl.experiment.analysis.summary import summary
    from fnrl.experiment.store.files import writing

    print(summary(run))
    with writing(directory / CURVES):
        save_learning_curves(run, directory / CURVES)
    print(f"run: {directory}\nlearning curves: {directory / CURVES}")
