"""`fnrl.train`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fnrl.experiment.plan.sweep import make_sweep
from fnrl.experiment.run import Run
from fnrl.experiment.running.progress import Progress
from fnrl.experiment.running.runner import Launch


def train(
    algo: Any,
    env: Any,
    *,
    steps: int,
    seeds: int | Iterable[int] = 1,
    grid: Mapping[str, Any] | None = None,
    points: Sequence[Mapping[str, Any]] | None = None,
    dir: str | Path | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    device: str | torch.device = "cpu",
    compile: bool | str = True,
    workers: int | None = None,
    executor: str = "local",
    eval_every: int | None = None,
    callback: Callable[[Progress], Any] | None = None,
    progress: bool = True,
    tensorboard: bool = False,
    accept_env_edits: bool = False,
) -> Run:
    """Train one member for each variant, environment, point and seed.

    Args:
        algo: an algorithm, or a dict of named variants.
        env: an id, a factory, a `TensorEnv` or `Tasks`; or a dict of named ones.
        steps: environment steps for each member, rounded up to whole iterations.
        seeds: a count, or a list.
        grid: lists of values by setting. Each key applies to the variants that have it.
        points: the combinations to try, in place of a grid.
        dir: where to store the run. Calling again resumes it, and more steps or seeds extend it.
        env_kwargs: passed to `gymnasium.make` or to the factory.
        device: "cpu"; "cuda" for every GPU; or one such as "cuda:1".
        compile: False runs the same code eagerly; "inductor" always uses `torch.compile`.
        workers: how many shards run at once. 1 stays in this process. The default is one for
            each core or GPU, or 1 for a tiny job.
        executor: "local" or "ray".
        eval_every: steps between greedy evaluations, which become the metric `eval_return`.
        callback: called with a `Progress` as training advances.
        progress: show progress on standard error.
        tensorboard: write TensorBoard logs under `dir`.
        accept_env_edits: resume although the environment's code has changed, as after a crash.
    """
    launch = Launch(
        dir=dir,
        device=device,
        compile=compile,
        workers=workers,
        executor=executor,
        eval_every=eval_every,
        callback=callback,
        progress=progress,
        tensorboard=tensorboard,
        accept_env_edits=accept_env_edits,
    )
    return launch.train(make_sweep(algo, env, grid, points, env_kwargs), steps, seeds)
