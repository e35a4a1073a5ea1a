"""`Run`: the members of an experiment and their results. It reads them from the directory."""

import os
import re
import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fnrl.core.clean_errors import with_clean_errors
from fnrl.core.errors import FnrlError, unknown
from fnrl.core.settings import Rule, count_rule
from fnrl.core.spaces import one_line
from fnrl.engine.calls import make_call
from fnrl.engine.faults import Fault
from fnrl.engine.reproducible import reproducible
from fnrl.envs.source import EnvSource
from fnrl.experiment.analysis.comparison import Comparison, Point, compare
from fnrl.experiment.analysis.curve_tables import Curves, as_tables
from fnrl.experiment.analysis.env_axes import EnvAxes
from fnrl.experiment.analysis.scoreboard import EVAL_RETURN, RETURN, Scoreboard
from fnrl.experiment.analysis.statistics import Normalize, seed_warnings
from fnrl.experiment.analysis.summary import summary_html
from fnrl.experiment.gathering import gathered
from fnrl.experiment.member import Member, as_candidate
from fnrl.experiment.plan.env_options import checked_keys
from fnrl.experiment.plan.parent_matching import Offer
from fnrl.experiment.plan.sweep import GivenCode
from fnrl.experiment.score_notes import score_notes
from fnrl.experiment.store.checkpoints import PURPOSES
from fnrl.experiment.store.directory import Scratch, as_directory
from fnrl.experiment.store.joining import short_names
from fnrl.experiment.store.logs import info_column
from fnrl.experiment.store.manifest import read_manifest
from fnrl.experiment.text import steps_text
from fnrl.training.evaluation import Evaluator
from fnrl.training.untrained_policy import trial_policy_for

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from fnrl.experiment.analysis.beside import Beside

MAX_EPISODES = 100_000
_WIDTH = Rule("from 2 to 40 inches", lambda x: isinstance(x, int | float) and 2 <= x <= 40)


def load(
    dir: str | Path | Sequence[str | Path],
    *,
    accept_edits: bool = False,
    allow_flawed_env: bool = False,
) -> "Run":
    """A stored run, finished or not, or a list of them as one. No code from a directory is run.

    With `accept_edits`, an `algo` or `env` that is passed later may differ from the trained one.
    With `allow_flawed_env`, members may play in an environment that `train` would refuse.
    """
    given = list(dir) if isinstance(dir, list | tuple) and dir else [dir]
    run = Run(list({path.resolve(): path for path in map(as_directory, given)}.values()))
    for member in run.members:
        member._trained_with.accepts_edits = accept_edits
        member._trained_with.allows_flaws = allow_flawed_env
    return run


class Run:
    """What `train` and `load` return.

    Attributes:
        members: in the order of variant, environment, point and seed.
        dir: where it is stored. None if it lasts only as long as this object, or spans several.
        versions: of what it was first trained with.
    """

    members: list[Member]
    dir: Path | None
    versions: dict[str, str]

    def __init__(
        self,
        directories: list[Path],
        scratch: Scratch | None = None,
        named: GivenCode | None = None,
    ) -> None:
        manifests = {directory: read_manifest(directory) for directory in directories}
        self._directories = [] if scratch else directories
        self.dir = directories[0] if len(self._directories) == 1 else None
        versions = [manifest.versions for manifest in manifests.values()]
        self.versions = {
            key: ", ".join(dict.fromkeys(each[key] for each in versions if key in each))
            for key in versions[0]
        }
        self.members, self._shards, self._notes = gathered(manifests, scratch, named)

    def __repr__(self) -> str:
        return f"<{self._title()}>"

    def _title(self) -> str:
        place = f" in {', '.join(map(str, self._directories))}" if self._directories else ""
        steps = steps_text(member._target for member in self.members)
        return f"Run of {len(self.members):,} members, {steps} steps{place}"

    def _repr_html_(self) -> str:
        return summary_html(scoreboard(self), self._title())

    @with_clean_errors
    def evaluate(
        self,
        episodes: int = 10,
        *,
        task: str | None = None,
        seed: int = 0,
        env: Any = None,
        algo: Any = None,
        greedy: bool | None = None,
        metric: str = RETURN,
    ) -> np.ndarray:
        """Returns `[members, episodes]`, from start states that no other result has used.

        Args:
            task: which task of a multi-task run.
            seed: another one gives other start states.
            env: an environment with the same spaces, in place of the run's own.
            algo: needed after `load`, if the networks or the algorithm's class are your own.
            greedy: False acts as in training, with the policy's own exploration. By default
                it is the run's `eval_greedy`.
            metric: a key of `info`, to give its value at each episode's end in place of the return.

        A member that diverged, or has not trained yet, gets NaN. So does an episode that has not
        ended at `eval_max_steps`.
        """
        episodes = count_rule(1, MAX_EPISODES).check("episodes", episodes)
        purpose = f"fresh {count_rule(0, 2**63 - 1).check('seed', seed)}"
        logged = checked_keys([] if metric == RETURN else [metric])
        results = np.full((len(self.members), episodes), np.nan)
        healthy = np.array([member.status != "diverged" for member in self.members])
        sources: dict[tuple[Path, str], EnvSource] = {}
        for shard, indices in self._shards:
            present, options = indices >= 0, shard.manifest.options
            member, place = self.members[indices[present][0]], (shard.run, shard.env_name)
            with reproducible(options.dtype):
                trained = member._trained_with.algorithm(member._slot, algo)
                if place not in sources:
                    source = member._trained_with.source(task, env, trial_policy_for([trained]))
                    sources[place] = replace(source, logged=logged)
                if not shard.checkpoint:
                    continue
                acting, state = shard.agent(trained, task, shard.tensors("state."), stacked=True)
                wanted = torch.from_numpy(present & healthy[indices])
                evaluator = Evaluator(
                    acting,
                    sources[place],
                    episodes,
                    make_call(False),
                    greedy=options.eval_greedy if greedy is None else greedy,
                    max_steps=options.eval_max_steps,
                )
                with closing(evaluator):
                    evaluator.envs.most = options.max_envs
                    try:
                        played = evaluator.play(state, shard.seeds, purpose, wanted)
                    except Fault as fault:
                        raise Fault.of(fault.problem, indices[fault.slot]) from None
                results[indices[present]] = played[present, :, -1]
        return results

    def episodes(self) -> "pd.DataFrame":
        """Training episodes: `member`, the `step` at their end, `return`, `length`, any `task`,
        and a column for each key of `log_info` and of `env_grid`.
        """
        from fnrl.experiment.store import tables

        return tables.episodes(self._shards)

    def dataframe(self) -> "pd.DataFrame":
        """Metrics: `member`, `variant`, `env`, `seed`, the grids' keys, `step`, then one each."""
        from fnrl.experiment.store import tables

        return tables.metrics(self._shards, _member_table(self.members))

    def scores(self, purpose: str = "final") -> "pd.DataFrame":
        """Each member's mean return over ten episodes, stored when its training ended.

        The "selection" episodes are other ones than the "final" ones. A diverged member's score
        is NaN, and one that was interrupted has no row yet. Each key of `log_info` has a column.
        """
        if purpose not in PURPOSES:
            raise unknown("purpose", str(purpose), PURPOSES)
        from fnrl.experiment.store import tables

        return tables.scores(self._shards, _member_table(self.members), purpose)

    def compare(
        self,
        a: str,
        b: str | Curves,
        *,
        normalize: Normalize = None,
        env: str | None = None,
        at: Point | tuple[Point, Point] | None = None,
        metric: str = RETURN,
    ) -> Comparison:
        """IQMs of two variants with bootstrap intervals, and the probability that `a` is better.

        With a grid, each variant stands at its best point, chosen on the selection episodes.
        Members whose steps differ are compared at the last evaluation that all reached. A contest
        that is still unequal gets no verdict. Returns at several values of `env_grid` are min-max
        scaled at each, unless `normalize` says otherwise.

        Args:
            b: another variant, or other people's results from `load_curves`. Those are compared
                at the last step that both sides have.
            normalize: "minmax", or `{environment: (low, high)}`, to put environments on one scale.
            env: one environment or task; by default all of them.
            at: grid values to hold fixed, such as `{"lr": 1e-3}`, or a pair: one for each side.
                Values of `env_grid` choose the environments, so both sides need the same.
            metric: a key of `log_info`, to compare by in place of the return.
        """
        how: Any = {"normalize": normalize, "env": env, "at": at}
        if isinstance(b, Curves):
            comparison = with_tables(self, [b], metric).compare(a, **how)
        else:
            comparison = compare(scoreboard(self, metric), a, b, **how)
        for message in seed_warnings(comparison.seeds):
            warnings.warn(message, stacklevel=2)
        return comparison

    def best(self, env: str | None = None) -> Member:
        """The member that did best on the "selection" episodes. Its `score` is from the others.

        This picks a policy, however long each has trained. `compare` judges variants.
        """
        return self.members[scoreboard(self).best_member(env)]

    def plot(
        self,
        kind: str = "curves",
        *,
        metric: str = RETURN,
        env: str | None = None,
        variants: Sequence[str] | None = None,
        normalize: Normalize = None,
        width: float = 6.75,
        ax: Any = None,
        beside: Curves | Sequence[Curves] = (),
    ) -> "Figure":
        """A matplotlib figure of IQMs over seeds, with 95% intervals.

        Args:
            kind: "curves", "scores", "sensitivity"; or, over environments, "profiles",
                "aggregate" and "aggregate_curve".
            metric: a key of `log_info`. A curve may also be of "eval_return" or any other metric.
            env, variants: show only these.
            normalize: for the kinds over environments: `{environment: (low, high)}`, or "minmax",
                which is the default for returns.
            width: in inches. A paper's column is about 3.25.
            ax: draw on your own axes: one, or one for each panel.
            beside: other people's results from `load_curves`. Curves are then of evaluations,
                and scores are of the last step that all have.
        """
        from fnrl.experiment.analysis import plots
        from fnrl.experiment.analysis.sheets import Sheet

        if (kind := str(kind).lower()) not in plots.KINDS:
            raise unknown("kind of plot", kind, plots.KINDS)
        if normalize is not None and kind not in plots.OVER_ENVIRONMENTS:
            raise FnrlError(f"normalize applies only to {', '.join(plots.OVER_ENVIRONMENTS)}")
        sheet = Sheet(_WIDTH.check("width", width), ax)
        if tables := as_tables(beside):
            joint = with_tables(self, tables, metric)
            return getattr(joint.plots(kind, env, normalize, variants), kind)().on(sheet)
        board = scoreboard(self, RETURN if kind in plots.CURVE_KINDS else metric)
        return getattr(plots.Plots(board, metric, env, normalize, variants), kind)().on(sheet)

    def report(
        self,
        out_dir: str | Path | None = None,
        *,
        normalize: Normalize = None,
        metric: str = RETURN,
        curves: Sequence[str] = (),
    ) -> Path:
        """Write a page with its figures and tables, by default under `dir`. Gives the page's path.

        Args:
            normalize, metric: as in `compare`.
            curves: further metrics to draw against steps.
        """
        from fnrl.experiment.analysis.report import write_report

        if out_dir is None:
            if not self._directories:
                raise FnrlError("this run has no directory; say where the report should go")
            out_dir = self._directories[0] / ("report" if self.dir else "joint-report")
        title, board = " + ".join(short_names(self._directories)) or "run", scoreboard(self, metric)
        directory = Path(out_dir).expanduser()
        return write_report(board, directory, title, self.versions, normalize, curves)


Init = Member | Run | Sequence[Member] | str | os.PathLike


def offered(init: Init) -> Offer:
    """The members that the `init` of `train` stands for."""
    if isinstance(init, str | os.PathLike) and os.fspath(init):
        init = members_named(os.fspath(init))
    if isinstance(init, Member):
        return Offer([as_candidate(init)], by_seed=False)
    members = init.members if isinstance(init, Run) else init
    if isinstance(members, list | tuple) and {type(member) for member in members} == {Member}:
        return Offer([as_candidate(member) for member in members], by_seed=True)
    raise FnrlError(
        "init must be a Member, a Run, a list of members or a run's directory; "
        f"got {one_line(init):.80}"
    )


def members_named(text: str) -> Member | list[Member]:
    """`DIR`, `DIR:best`, `DIR:3` or `DIR:4-7`."""
    directory, _, choice = text.rpartition(":")
    if not directory or as_directory(text).is_dir() or not as_directory(directory).is_dir():
        return load(text).members
    run = load(directory)
    if choice == "best":
        return run.best()
    if numbers := re.fullmatch(r"(\d{1,7})(?:-(\d{1,7}))?", choice):
        first, last = int(numbers[1]), int(numbers[2] or numbers[1])
        if first <= last < len(run.members):
            return run.members[first : last + 1] if numbers[2] else run.members[first]
    raise FnrlError(
        f"{directory} has no member {choice!r:.80}; write best, a number from 0 to "
        f"{len(run.members) - 1}, or a range of them such as 0-{len(run.members) - 1}"
    )


def scoreboard(run: Run, metric: str = RETURN) -> Scoreboard:
    """Its tables, as the analysis takes them."""
    from fnrl.experiment.plan.conditions import conditions
    from fnrl.experiment.store.tables import evaluations

    logged = {info_column(key): None for shard, _ in run._shards for key in shard.logged_keys}
    members = _member_table(run.members).join(conditions(run._shards), on="member")
    scores = run.scores("final"), run.scores("selection")
    readers = run.episodes, run.dataframe, partial(evaluations, run._shards)
    notes = [*run._notes, *score_notes(run._shards)]
    return Scoreboard(members, *scores, *readers, notes, [*logged], metric, env_axes(run))


def with_tables(run: Run, tables: Sequence[Curves], metric: str = RETURN) -> "Beside":
    """Its members, and the seeds that the tables have in its environments."""
    from fnrl.experiment.analysis.beside import Beside
    from fnrl.experiment.analysis.task_names import Task

    if metric not in (RETURN, EVAL_RETURN):
        raise FnrlError(f"a table of curves has returns alone, and no {metric}; leave out metric")
    tasks = {}
    for shard, _ in run._shards:
        for name, env in shard.envs.items():
            if name:
                raise FnrlError("a multi-task run does not compare with a table of curves")
            has_id = isinstance(env.source, str) and not shard.env_point
            tasks[shard.env_name] = Task(str(env.source) if has_id else "", [*env.kwargs])
    return Beside.of(scoreboard(run), tasks, tables)


def env_axes(run: Run) -> EnvAxes:
    swept = {shard.env_name: shard for shard, _ in run._shards if shard.env_point}
    families = {name: shard.family for name, shard in swept.items()}
    plain = {shard.env_name for shard, _ in run._shards} - swept.keys()
    return EnvAxes(families, {name: shard.env_point for name, shard in swept.items()}, plain)


def _member_table(members: list[Member]) -> "pd.DataFrame":
    import pandas as pd

    names = ("variant", "env", "seed", "status", "steps", "point", "settings")
    columns = {name: [getattr(member, name) for member in members] for name in names}
    return pd.DataFrame({"member": [member.index for member in members], **columns})
