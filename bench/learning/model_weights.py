"""Do TOM's weights give a better model of Hopper where the policy goes?

    python -m bench.learning.model_weights

Each seed's rows are those of a SAC agent. One model is fitted with TOM's weights and one with equal
weights, and both predict the agent's last rows, which neither has seen.
"""

import json

import numpy as np
import torch
from scipy.stats import ttest_rel

import fnrl
from bench.learning.model_fit import ROWS, collected
from bench.peers.protocol import ROOT
from fnrl.algorithms.common.dynamics import targets_of
from fnrl.core.tree import take

RESULTS = ROOT / "bench" / "results" / "model_weights.json"
SEEDS, UNSEEN = 10, 1_000
# One fit from fresh weights takes the place of many, so it has the default's longer epochs.
WEIGHTED = fnrl.preset("tom", "Hopper-v5").replace(
    model_nets=2, model_elites=2, model_batches=100, model_patience=6
)
UNIFORM = WEIGHTED.replace(uniform_share=1, discriminator_steps=1, dual_steps=1)


def trial(seed: int) -> dict[str, float]:
    """Each model's mean absolute error, in each output's deviations."""
    rows, policy = collected(seed)
    seen, unseen = take(rows, slice(ROWS - UNSEEN)), take(rows, slice(ROWS - UNSEEN, ROWS))
    starts = seen.obs[1:][(seen.terminated | seen.truncated)[:-1]]
    target, errors = targets_of(unseen).numpy(), {}
    for name, algo in {"TOM": WEIGHTED, "uniform": UNIFORM}.items():
        _, model = fnrl.weigh_transitions(
            *(seen.obs, seen.action, seen.reward, seen.next_obs, seen.terminated),
            starts=starts,
            policy=policy,
            algo=algo,
            seed=seed,
        )
        reward, next_obs = model.predict(unseen.obs, unseen.action)
        predicted = np.column_stack([reward, next_obs - unseen.obs.numpy()])
        errors[name] = round(float((abs(predicted - target) / target.std(0)).mean()), 5)
    print(f"seed {seed}: {errors}", flush=True)
    return errors


def main() -> None:
    torch.set_num_threads(1)
    trials = [trial(seed) for seed in range(SEEDS)]
    results = {name: [errors[name] for errors in trials] for name in trials[0]}
    RESULTS.write_text(json.dumps(results) + "\n")
    tom, uniform = np.array(results["TOM"]), np.array(results["uniform"])
    low, high = ttest_rel(tom, uniform).confidence_interval()
    print(f"Mean error: TOM {tom.mean():.4f}, uniform {uniform.mean():.4f}")
    print(f"TOM less uniform: {(tom - uniform).mean():.4f}, paired 95% [{low:.4f}, {high:.4f}]")
    print(f"TOM has the lower error on {(tom < uniform).sum()} of {SEEDS} seeds")


if __name__ == "__main__":
    main()
