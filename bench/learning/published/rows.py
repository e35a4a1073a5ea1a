"""What each row trains, and the figure that it is held against."""

from typing import Any, NamedTuple

import fnrl
from bench.learning.model_based import without_model


class Published(NamedTuple):
    """Other people's mean return at the row's last step, with its deviation over their seeds.

    `table` is the file that has their seeds. Where there is none, `curve` may have means by step.
    """

    mean: float
    deviation: float | None
    table: str | None = None
    curve: dict[int, float] | None = None


class Row(NamedTuple):
    """`reach` is for the mean over seeds: of the final greedy return, or of the training return."""

    preset: str
    env: str
    steps: int
    seeds: range
    eval_every: int
    published: Published
    reach: float | None
    by_training_return: bool = False
    without_model: bool = False

    def algorithm(self) -> Any:
        algo = fnrl.preset(self.preset, self.env)
        return without_model(algo) if self.without_model else algo


SAC = Published(6156, 738, "sac.csv")
TD3, DDPG = Published(9583, 126), Published(10374, 157)
XQC, FLASHSAC = Published(661, 19, "xqc.csv"), Published(9815, 173, "flashsac.csv")
MBPO = Published(
    3034, None, curve={20_000: 530, 40_000: 897, 50_000: 1702, 60_000: 2632, 75_000: 3034}
)
CHEETAH, HOPPER = "HalfCheetah-v5", "Hopper-v5"
LATER = range(10, 13)  # the presets for Hopper were chosen on lower seeds
ROWS = {
    "sac-halfcheetah": Row("sac", CHEETAH, 100_000, range(5), 10_000, SAC, 5100),
    "td3-halfcheetah": Row("td3", CHEETAH, 1_000_000, range(2), 50_000, TD3, 8600, True),
    "ddpg-halfcheetah": Row("ddpg", CHEETAH, 1_000_000, range(4), 50_000, DDPG, 9000, True),
    "xqc-walker-run": Row("xqc", "envpool:WalkerRun-v1", 100_000, range(2), 20_000, XQC, 620),
    "flashsac-halfcheetah": Row(
        "flashsac-half", CHEETAH, 100_000, range(2), 10_000, FLASHSAC, 7600
    ),
    "mbpo-hopper": Row("mbpo", HOPPER, 75_000, LATER, 2_500, MBPO, 2300),
    "tom-hopper": Row("tom", HOPPER, 75_000, LATER, 2_500, MBPO, 2300),
    "sac-hopper": Row("mbpo", HOPPER, 75_000, LATER, 2_500, MBPO, None, without_model=True),
}
