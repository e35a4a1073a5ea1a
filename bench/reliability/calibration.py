"""How often the 95% intervals cover the truth, and how often equal variants get a winner."""

import numpy as np

from fnrl.experiment.analysis import statistics
from fnrl.experiment.analysis.comparison import Comparison

TRIALS = 2000


def main() -> None:
    rng = np.random.default_rng(1)
    print(f"{TRIALS} trials of normal scores in one environment")
    print("seeds  IQM covered  probability covered  false winner")
    for seeds in (5, 7, 10):
        counts = np.zeros(3)
        for _ in range(TRIALS):
            a, b = ([rng.normal(size=seeds)] for _ in "ab")
            iqm_a, iqm_b = statistics.iqm_estimate(a), statistics.iqm_estimate(b)
            difference = statistics.iqm_difference(a, b)
            chance = statistics.probability_of_improvement(a, b)
            result = Comparison("a", "b", ("env",), seeds, iqm_a, iqm_b, difference, chance, ())
            counts += [
                iqm_a.low <= 0 <= iqm_a.high,
                chance.low <= 0.5 <= chance.high,
                result.winner is not None,
            ]
        iqm, probability, false_winner = counts / TRIALS
        print(f"{seeds:5}  {iqm:11.1%}  {probability:19.1%}  {false_winner:12.1%}", flush=True)


if __name__ == "__main__":
    main()
