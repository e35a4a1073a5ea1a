"""What `train`, `tune` and `resume` share: early workers, and what is printed around a run."""

import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fnrl.core.errors import FnrlError
from fnrl.experiment.plan.options import Options

if TYPE_CHECKING:
    from fnrl.experiment.plan.sweep import Sweep
    from fnrl.experiment.running.executors.local import LocalWorkers

CURVES = "learning_curves.png"


def speaker(quiet: bool) -> Callable[[str], None]:
    return lambda message: None if quiet else print(message, file=sys.stderr, flush=True)


@contextmanager
def early_workers(options: Options) -> Iterator["LocalWorkers"]:
    """Start the workers that the run will probably want, so they load torch when we do."""
    from fnrl.experiment.running.executors.local import LocalWorkers

    with closing(LocalWorkers()) as local:
        warm_up(local, options)
        yield local


def warm_up(local: "LocalWorkers", options: Options) -> None:
    seeds = options.seeds
    count = len(seeds) if isinstance(seeds, list) else seeds if isinstance(seeds, int) else 0
    count = min(count, options.workers or count, local.capacity())
    if options.executor == "local" and options.device == "cpu" and count > 1:
        local.warm_up(count)


@contextmanager
def saying_how_to_resume(directory: Path) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        print(_standing(directory), file=sys.stderr)
        raise
    except Exception:
        if any(directory.glob("**/checkpoint-*")):
            print(f"what has trained is kept in {directory}", file=sys.stderr)
        raise


def _standing(directory: Path) -> str:
    from fnrl.experiment.run import load

    state = "stopped; to go on"
    with suppress(FnrlError):
        if not (left := [m for m in load(directory).members if m.status == "stopped"]):
            return f"the run in {directory} is finished"
        if all(member.steps >= member._target for member in left):
            state = "training is finished, but not the final evaluation; to score the run"
    return f"{state}: fnrl resume {shlex.quote(str(directory))}"


def launch(
    sweep: "Sweep", options: Options, command: Any, started: "LocalWorkers | None" = None
) -> None:
    """Train, then print the scores and draw the learning curves."""
    from fnrl.experiment.train import train_sweep

    assert options.dir is not None
    directory = Path(options.dir).expanduser()
    with saying_how_to_resume(directory):
        run = train_sweep(sweep, options, command, started)

    from fnrl.experiment.analysis.plots import Plots
    from fnrl.experiment.analysis.sheets import Sheet, rendered
    from fnrl.experiment.analysis.summary import summary
    from fnrl.experiment.run import scoreboard
    from fnrl.experiment.store.files import writing

    board = scoreboard(run)
    print(summary(board))
    with writing(directory / CURVES):
        (directory / CURVES).write_bytes(rendered(Plots(board).curves().on(Sheet()), "png"))
    print(f"run: {directory}\nlearning curves: {directory / CURVES}")
