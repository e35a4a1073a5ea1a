"""How many instances of its environments a shard has open, which `max_envs` caps."""

from typing import NamedTuple

from fnrl.algorithms.base import Algorithm
from fnrl.algorithms.common.sampled_rows import has_hindsight
from fnrl.core.errors import FnrlError
from fnrl.envs.source import EVALUATED_AT_ONCE
from fnrl.experiment.text import counted
from fnrl.training.sources import Sources, by_task


class Instances(NamedTuple):
    """Tensor environments and batched MuJoCo have none.

    Attributes:
        training, scoring: for each member. Only a `Batched` one must score them all at once.
        judging: for the shard, while it trains: the one that hindsight asks for rewards.
        least_scoring: for the shard.
    """

    training: int = 0
    scoring: int = 0
    judging: int = 0
    least_scoring: int = 0

    def in_training(self, members: int) -> int:
        return members * self.training + self.judging

    def at_most(self, members: int, evaluates: bool) -> int:
        """If it `evaluates` while training, both are open together."""
        both = self.in_training(members), max(members * self.scoring, self.least_scoring)
        return sum(both) if evaluates else max(both)

    def widest(self, most: int, evaluates: bool, widest: int) -> int:
        """The most members, up to `widest`, that fit in `most` instances."""
        return next(n for n in range(widest, -1, -1) if self.at_most(n, evaluates) <= most)

    def check(self, members: int, most: int | None, evaluates: bool) -> None:
        if most is None or (needed := self.at_most(members, evaluates)) <= most:
            return
        who = "one member" if members == 1 else f"a stored shard of {members} members"
        remedy = " or lower num_envs" if self.training > 1 and members == 1 else ""
        if self.at_most(members, False) <= most:
            remedy = " or leave out eval_every, since to share an instance would disturb training"
        raise FnrlError(
            f"max_envs is {most}, but {who} needs {counted(needed, 'environment')} at once; "
            f"raise max_envs{remedy}"
        )


def instances_of(algo: Algorithm, env: Sources) -> Instances:
    sources = by_task(env).values()
    opened = [s for s in sources if s.tensor is None and s.stepping != "mujoco.batch"]
    return Instances(
        training=algo.num_envs * len(opened),
        scoring=EVALUATED_AT_ONCE * any(source.stepping == "batched" for source in opened),
        judging=int(bool(opened and has_hindsight(algo))),
        least_scoring=max((source.vector_size or 1 for source in opened), default=0),
    )
