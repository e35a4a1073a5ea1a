"""The `eval_env` option: where each environment's members are scored."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fnrl.core.errors import FnrlError, unknown
from fnrl.core.spaces import one_line
from fnrl.envs.source import EnvSource
from fnrl.envs.space_json import takes
from fnrl.experiment.plan.sweep import Sweep
from fnrl.training.sources import Sources, by_task, resolve_sources
from fnrl.training.untrained_policy import trial_policy_for


def with_eval_envs(sweep: Sweep, eval_env: Any, max_envs: int | None) -> Sweep:
    """An environment that a dict leaves out scores its own members."""
    if eval_env is None:
        return sweep
    by_env = eval_env if isinstance(eval_env, Mapping) else dict.fromkeys(sweep.envs, eval_env)
    envs, make_policy = dict(sweep.envs), trial_policy_for(c.algo for c in sweep.configurations)
    for name, other in by_env.items():
        if name not in envs:
            raise unknown("environment in eval_env:", str(name), envs)
        envs[name] = scored_in(envs[name], resolve_sources(other, None, make_policy, max_envs))
    return replace(sweep, envs=envs)


def scored_in(env: Sources, other: Sources) -> Sources:
    """`env`, with `other` as its `eval_env`, task by task."""
    trained, scored = by_task(env), by_task(other)
    if list(trained) != list(scored):
        wanted = "one environment" if None in trained else f"Tasks of {list(trained)}"
        raise FnrlError(f"eval_env must be {wanted}, as env is")
    paired = {task: _paired(source, scored[task]) for task, source in trained.items()}
    return paired.get(None) or paired  # type: ignore[return-value]


def _paired(trained: EnvSource, scored: EnvSource) -> EnvSource:
    for name in ("observation_space", "action_space"):
        ours, theirs = getattr(trained, name), getattr(scored, name)
        if not takes(ours, theirs):
            raise FnrlError(
                f"eval_env {scored.name} has the {name} {one_line(theirs):.150}, but "
                f"{trained.name} has {one_line(ours):.150}; one policy needs the same in both"
            )
    if "normalize_obs" in set(scored.normalizes) - set(trained.normalizes):
        raise FnrlError(
            f"eval_env {scored.name} is wrapped in NormalizeObservation and {trained.name} is not; "
            "drop that wrapper, since a policy normalises by its own statistics"
        )
    return replace(trained, eval_env=scored)
