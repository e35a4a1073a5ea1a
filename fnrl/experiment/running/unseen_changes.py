"""A callback runs in the caller's process, so workers never see what it changes in Python."""

from collections.abc import Callable
from typing import Any

from fnrl.core.errors import FnrlError
from fnrl.core.holders import Change
from fnrl.core.reachable import Reachable, leaving_no_mark
from fnrl.core.user_code import user_line
from fnrl.engine.purity import AS_A_SETTING
from fnrl.engine.stand_ins import WasRead, hide
from fnrl.experiment.plan.ignored_settings import usage_of
from fnrl.experiment.plan.sweep import Sweep
from fnrl.experiment.running.progress import Progress
from fnrl.experiment.store.evidence.walk import Walk
from fnrl.training.sources import by_task


class CallbackBesideWorkers:
    """Calls `callback`, and raises if that changed something which the workers' code reads."""

    def __init__(self, callback: Callable[[Progress], Any], sweep: Sweep) -> None:
        self._callback, self._sweep = callback, sweep
        sources = [source for env in sweep.envs.values() for source in by_task(env).values()]
        sources += [source.eval_env for source in sources if source.eval_env]
        self._envs = [(source.origin, source.kwargs) for source in sources]
        self._walk = Walk([self._envs])
        self._forms = {
            (c.env, type(c.algo), *map(id, filter(callable, c.algo.settings().values()))): c
            for c in sweep.configurations
        }
        self._unread: list[Change] = []
        self._of_envs, self._of_algos = self._reachable_by_envs(), self._reachable_by_algos()

    def __call__(self, progress: Progress) -> None:
        self._callback(progress)
        of_envs, of_algos = self._of_envs.changes(), self._of_algos.changes()
        try:
            if of_envs:
                self._check_envs(of_envs)
            if of_algos:
                self._check_algos(of_algos)
        except FnrlError:  # so that the same call is no other experiment
            self._of_envs.restore()
            self._of_algos.restore()
            raise

    def _reachable_by_envs(self) -> Reachable:
        return Reachable((self._envs, *self._walk.functions), data=[x for _, x in self._envs])

    def _reachable_by_algos(self) -> Reachable:
        algos = [c.algo for c in self._forms.values()]
        return Reachable(algos, {change.place for change in self._unread})

    def _check_envs(self, changes: list[Change]) -> None:
        """An environment may read a value only late in an episode, so its source is asked."""
        (before,), (now,) = self._walk.labelled, (walk := Walk([self._envs])).labelled
        if sorted(walk.pieces[0]) != sorted(self._walk.pieces[0]):
            names = [name for name in before if before[name] != now.get(name)]
            raise _unseen(
                f"the callback changed {(names or [changes[0].name])[0]}, which the environment",
                "let the environment change it as its episodes go by",
            )
        self._of_envs = self._reachable_by_envs()

    def _check_algos(self, changes: list[Change]) -> None:
        """An algorithm is given a dry run, with something unreadable in those places."""
        try:
            with leaving_no_mark([c.algo for c in self._forms.values()]) as reachable:
                for change in changes:
                    if not hide(reachable, change):
                        raise WasRead(change.name)
                for c in self._forms.values():
                    usage_of(c.algo, self._sweep.envs[c.env])
        except Exception as error:
            name = error.name if isinstance(error, WasRead) else changes[0].name
            line = user_line(error)
            raise _unseen(
                f"{line}the callback changed {name}, which training", AS_A_SETTING
            ) from None
        self._unread += changes
        self._of_algos = self._reachable_by_algos()


def _unseen(start: str, remedy: str) -> FnrlError:
    return FnrlError(
        f"{start} reads, but that runs in worker processes, which have their own copy. The change "
        f"is undone and the run is saved; resume it with workers=1, or {remedy}"
    )
