"""Times `fnrl tune` from a cold cache, and gives Optuna with Stable-Baselines3 as long.

    python -m bench.speed.tuning      run nothing else beside it

Both start from PPO's preset for Acrobot, and use every core. fnrl's time includes its confirmation
and report. The peer gets all of that time to search, and its winner is confirmed afterwards.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import fnrl
from bench.machine import describe_machine
from bench.peers.environments import python_for
from bench.peers.protocol import ROOT, cores
from fnrl.experiment.analysis.statistics import iqm_estimate
from fnrl.experiment.tools.tuning.study import load_study

RESULTS = ROOT / "bench" / "results" / "tuning.json"
ENV, STEPS, TRIALS, SEEDS, FRESH_SEEDS = "Acrobot-v1", 100_000, 64, 4, 10
SPACE = ["lr=1e-5:1e-2:log", "entropy_coef=1e-4:1e-1:log", "lam=0.8:1", "epochs=2,4"]
SHARED = ["hidden", "activation", "num_envs", "rollout_steps", "batch_size", "gamma", "lr_schedule"]
SHARED += ["normalize_obs", "normalize_reward"]


def with_fnrl(scratch: Path) -> dict[str, object]:
    counts = {"--trials": TRIALS, "--seeds": SEEDS, "--steps": STEPS, "--dir": scratch / "study"}
    command = [sys.executable, "-m", "fnrl", "tune", "ppo", ENV, *SPACE]
    command += [str(word) for pair in counts.items() for word in pair]
    began = time.perf_counter()
    subprocess.run(command, env=os.environ | {"FNRL_CACHE": str(scratch / "cache")}, check=True)
    seconds, study = time.perf_counter() - began, load_study(scratch / "study")
    spent = [sum(m.steps for m in run.members) for run in (study.search, study.confirmation)]
    scores = study.confirmation.scores().groupby("variant")["score"]
    return {
        "seconds": round(seconds, 1),
        "share_of_a_full_search": round(spent[0] / (TRIALS * SEEDS * STEPS), 3),
        "share_with_confirmation": round(sum(spent) / (TRIALS * SEEDS * STEPS), 3),
        "winner": json.loads(study.trials.iloc[:1, 4:].to_json(orient="records"))[0],
        "scores": {name: np.round(own, 1).tolist() for name, own in scores},
    }


def with_sb3(scratch: Path, seconds: float) -> dict[str, object]:
    settings = {name: fnrl.preset("ppo", ENV).settings()[name] for name in SHARED}
    task = {"env": ENV, "steps": STEPS, "settings": settings, "storage": str(scratch / "optuna")}

    def on_each_core(shares: list[dict[str, object]]) -> list[dict[str, object]]:
        command = [python_for("sb3"), "-m", "bench.peers.sb3_tuning"]
        workers = [
            subprocess.Popen([*command, json.dumps(task | share)], cwd=ROOT, stdout=subprocess.PIPE)
            for share in shares
        ]
        return [json.loads(worker.communicate()[0]) for worker in workers]

    count = len(cores())
    on_each_core([{"seconds": seconds, "seed": core} for core in range(count)])
    found = on_each_core(
        [{"seeds": list(range(FRESH_SEEDS))[core::count]} for core in range(count)]
    )
    return found[0] | {"scores": [score for own in found for score in own["scores"]]}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        ours = with_fnrl(Path(scratch))
        theirs = with_sb3(Path(scratch), ours["seconds"])
    results = {"machine": describe_machine(), "fnrl": ours, "sb3": theirs}
    RESULTS.write_text(json.dumps(results) + "\n")
    print(json.dumps(results))
    for name, scores in (*ours["scores"].items(), ("Stable-Baselines3's winner", theirs["scores"])):
        print(f"{name}: IQM {iqm_estimate([scores])}")


if __name__ == "__main__":
    main()
